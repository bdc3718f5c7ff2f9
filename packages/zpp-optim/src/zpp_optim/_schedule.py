"""A scheduler that advances only when the weights do."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from zpp_optim._torch_internals import epoch_of


class TiedScheduler:
    def __init__(self, scheduler: Any, optimizer: Optimizer) -> None:
        name = type(scheduler).__name__
        if isinstance(scheduler, ReduceLROnPlateau):
            raise TypeError(f"{name} needs a metric, so call its step() yourself")
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
        if not groups or not set(map(id, groups)) <= set(map(id, optimizer.param_groups)):
            raise ValueError(f"scheduler is a {name}; it must be a scheduler of this optimizer")
        self.scheduler = scheduler
        self._left_at: int | None = None

    def check(self) -> None:
        """Raise if the user stepped the scheduler. Any move but +1 is taken for a loaded state."""
        left_at, self._left_at = self._left_at, None
        if left_at is not None and epoch_of(self.scheduler) == left_at + 1:
            raise RuntimeError(
                "the scheduler is tied to the optimizer, which steps it; remove scheduler.step()"
            )

    @property
    def is_at_start(self) -> bool:
        return epoch_of(self.scheduler) == 0

    def follow(self, *, applied: bool) -> None:
        if applied:
            self.scheduler.step()
        self._left_at = epoch_of(self.scheduler)
