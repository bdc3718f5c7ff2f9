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


# torch 2.13 renamed it.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

copy_each = torch._foreach_copy_
# Inside it, views and writes are not recorded for autograd, which makes them cheaper for the host.
untracked = torch._C._AutoDispatchBelowADInplaceOrView


def is_held_elsewhere(storage: torch.UntypedStorage) -> bool:
    """Whether a tensor refers to it, in Python or inside torch."""
    return torch._C._storage_Use_Count(storage._cdata) > 1


@contextmanager
def unprofiled() -> Iterator[None]:
    """torch crashes if a gloo message that began in a profile is waited for after its end."""
    if not torch._C._autograd._profiler_enabled():
        yield
        return
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
