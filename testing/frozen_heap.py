"""The fork server imports this last, so that no rank's garbage collector visits, and so copies,
the million objects that it inherits."""

import gc

gc.freeze()
