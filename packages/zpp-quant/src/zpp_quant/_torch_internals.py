"""The private torch names that this package relies on."""

from typing import Any


def divides_by_active_ranks(ddp: Any) -> bool:
    """Whether a DDP model is under `join(divide_by_initial_world_size=False)`."""
    return bool(ddp._join_config.enable and not getattr(ddp, "_divide_by_initial_world_size", True))
