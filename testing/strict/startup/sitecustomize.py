"""Python runs this as each process under `strict.processes.with_gpus` starts."""

import atexit
import os
import pickle
from pathlib import Path


def _leave_a_record() -> None:
    launcher = os.getppid() if "RANK" in os.environ else f"{os.getpid()} alone"
    job = os.environ.get("MASTER_PORT", launcher), os.environ.get("TORCHELASTIC_RESTART_COUNT")
    entry = job, int(os.environ.get("RANK", 0)), strict.take_record()
    partial = Path(os.environ["ZPP_STRICT_RECORDS"], str(os.getpid()))
    partial.write_bytes(pickle.dumps(entry))
    partial.rename(partial.with_suffix(".record"))  # A rank may be killed at any moment.


if "ZPP_STRICT_RECORDS" not in os.environ:
    if "RANK" in os.environ:  # NCCL lets ranks share a GPU if it takes them for different hosts.
        os.environ.setdefault("NCCL_HOSTID", f"rank{os.environ['RANK']}")
elif os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    import strict

    strict.install()
    atexit.register(_leave_a_record)
