"""Python runs this as each process of `python -m strict COMMAND` starts."""

import atexit
import os
import pickle
from pathlib import Path

import strict


@atexit.register
def _leave_a_record() -> None:
    job = os.environ.get("MASTER_PORT", os.getpid()), os.environ.get("TORCHELASTIC_RESTART_COUNT")
    entry = job, int(os.environ.get("RANK", 0)), strict.take_record()
    Path(os.environ["ZPP_STRICT_RECORDS"], str(os.getpid())).write_bytes(pickle.dumps(entry))


strict.install()
