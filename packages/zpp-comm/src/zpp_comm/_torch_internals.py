"""The private torch names that this package relies on."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def world_timeout(device: torch.device) -> timedelta | None:
    """The default group's timeout. New groups do not inherit it."""
    world: Any = dist.group.WORLD
    options = getattr(world._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)


# torch 2.13 renamed `all_gather_into_tensor`.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

copy_each = torch._foreach_copy_
# In this context, autograd does not record views and writes, so they cost the host less.
untracked = torch._C._AutoDispatchBelowADInplaceOrView


def is_held_elsewhere(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor, in Python or inside torch, refers to `storage`."""
    return torch._C._storage_Use_Count(storage._cdata) > 1


@contextmanager
def unprofiled() -> Iterator[None]:
    """Pause profiling: torch crashes if a profiled gloo message outlives the profile."""
    if not torch._C._autograd._profiler_enabled():
        yield
        return
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
