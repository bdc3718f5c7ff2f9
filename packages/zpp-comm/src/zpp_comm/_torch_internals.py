"""The private torch names that this package relies on."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def world_timeout(device: torch.device) -> timedelta | None:
    """The default group's timeout. New groups do not inherit it."""
    world: Any = dist.group.WORLD
    options = getattr(world._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)
