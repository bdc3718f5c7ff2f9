"""The held-out loss, and what it says of whether `zpp train` has diverged."""

import math
from typing import TypeVar

import torch
import torch.distributed as dist

from zpp_core import Topology
from zpp_optim._scalers import MinimumScaleError
from zpp_train._cli.train.job import Job
from zpp_train._cli.train.task import Task
from zpp_train._job.agreement import from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._runtime.optimizer import MOST_SKIPPED, PreparedOptimizer

T = TypeVar("T")


class DivergedError(Exception):
    """All ranks raise it together."""

    @classmethod
    def at(cls, steps: int, sign: str) -> "DivergedError":
        return cls(f"training has diverged: after step {steps}, {sign}")


class Watch:
    """Detects divergence from values that all ranks share, so they all stop in the same step.

    With local steps each node skips steps by itself, and the others learn of that in `review`.
    """

    def __init__(self, job: Job) -> None:
        self._task, self._optimizer, self._arguments = job.task, job.optimizer, job.arguments
        self._topology, self._device, self._batches = job.topology, job.device, job.batches
        # The first sign of divergence with its step, and whether one was skipped since `review`.
        self._sign: tuple[int, str] | None = None
        self._has_skipped = False

    def step(self, steps: int) -> None:
        """Take the optimizer's step, and note what `review` must know of it."""
        try:
            self._optimizer.step()
        except MinimumScaleError:
            self._sign = self._sign or (steps, "gradients are not finite at any loss scale")
        self._has_skipped |= not self._optimizer.step_applied
        skipped = self._optimizer._skipped.in_a_row
        # In fp16, the loss scaler decides on divergence.
        is_scaled = self._arguments.precision == "fp16"
        if not is_scaled and skipped == min(MOST_SKIPPED, self._arguments.steps):
            sign = f"the loss or a gradient has not been finite for {skipped} step(s)"
            self._sign = self._sign or (steps, sign)

    def review(self, steps: int) -> bool:
        """Whether every node applied the last step. After a skip, see if the weights are sound."""
        own = self._sign, self._has_skipped, self._optimizer.step_applied
        signs, skipped, applied = zip(*self._of_nodes(own), strict=True)
        self._has_skipped = False
        if any(signs):
            raise DivergedError.at(*min(filter(None, signs)))
        if any(skipped):
            self.check(steps)
        return all(applied)

    def check(self, steps: int, *, whole: bool = False) -> float:
        """The loss on the held-out text, or by default on its first batch. It must be finite.

        Each node uses the weights that it has, so that a check changes nothing.
        """
        size, topology = self._batches.own_size, self._topology
        most = None if whole else min(self._batches.sizes) * topology.world_size
        loss = evaluate(self._task, self._optimizer, size, topology, self._device, most)
        self._task.model.train()
        if not math.isfinite(loss):
            raise DivergedError.at(steps, f"the held-out loss is {loss}")
        if not all(map(math.isfinite, self._of_nodes(self._optimizer.weight_norm()))):
            raise DivergedError.at(steps, "a weight is not finite")
        return loss

    @waiting_for("the other nodes to end their step")
    def _of_nodes(self, value: T) -> list[T]:
        """Every rank's `value` with local steps. Otherwise all ranks have the same one already."""
        return from_all_ranks(value) if self._arguments.local_steps else [value]


@waiting_for("the held-out loss")
@torch.no_grad()
def evaluate(
    task: Task,
    optimizer: PreparedOptimizer,
    batch_size: int,
    topology: Topology,
    device: torch.device,
    most_windows: int | None = None,
) -> float:
    task.model.eval()
    windows = task.corpus.held_out(task.held_out_windows)[:most_windows]
    mine, total = windows[topology.rank :: topology.world_size], torch.zeros((), device=device)
    for first in range(0, len(mine), batch_size):
        batch = task.corpus.batch(mine[first : first + batch_size])
        total += task.loss(batch.to(device)) * batch.counted
    optimizer.zero_grad()  # This joins the gathers of ranks that still have batches to run.
    dist.all_reduce(total)
    return float(total) / sum(window.counted for window in windows)
