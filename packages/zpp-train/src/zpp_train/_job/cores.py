"""How many of the host's cores are this process's to use."""

import math
import os
from contextlib import suppress
from pathlib import Path

# A container's limit and its period, in cgroups 2 and in cgroups 1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(pid: int = 0) -> int:
    """The cores that process `pid` (0 is this one) may use, by its affinity and the CPU quota."""
    cores = os.cpu_count() or 1
    with suppress(AttributeError, OSError):
        cores = len(os.sched_getaffinity(pid))
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = " ".join((_CGROUPS / name).read_text() for name in names).split()
            if int(quota) > 0:
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def share_under_torchrun() -> int | None:
    """This rank's share of torchrun's cores. None unless under torchrun with OMP_NUM_THREADS=1."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return None
    # A rank that is bound to cores of its own need not divide them again.
    equal_part = usable_cores(os.getppid()) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(usable_cores(), equal_part))
