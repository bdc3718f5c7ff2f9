"""torch's schedulers, where a front end decides when they step."""

from torch.optim import Optimizer


def silence_order_warning(optimizer: Optimizer) -> None:
    """A scheduler warns if it steps before this object's `step` has run.

    That of several optimizers seen as one never does, and with local steps a schedule also
    advances over an overflow.
    """
    vars(optimizer)["_opt_called"] = True
