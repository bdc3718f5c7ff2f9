"""The held-out loss, and what it says of whether `zpp train` has diverged."""

import argparse
import math

import torch
import torch.distributed as dist

from zpp_core import Topology
from zpp_optim._scalers import MinimumScaleError
from zpp_train._cli.train.task import Task
from zpp_train._job.failures import waiting_for
from zpp_train._runtime.optimizer import MOST_SKIPPED, PreparedOptimizer


class DivergedError(Exception):
    """All ranks raise it together."""

    @classmethod
    def at(cls, steps: int, sign: str) -> "DivergedError":
        return cls(f"training has diverged: after step {steps}, {sign}")


class Watch:
    """It decides only by what all ranks know alike, so they all stop in the same step."""

    def __init__(
        self,
        task: Task,
        optimizer: PreparedOptimizer,
        arguments: argparse.Namespace,
        topology: Topology,
        device: torch.device,
    ) -> None:
        self._task, self._optimizer, self._arguments = task, optimizer, arguments
        self._topology, self._device = topology, device

    def step(self, steps: int) -> None:
        """Take the optimizer's step. If that is skipped, find out whether the batch is to blame."""
        try:
            self._optimizer.step()
        except MinimumScaleError:
            raise DivergedError.at(steps, "gradients are not finite at any loss scale") from None
        if self._optimizer.step_applied:
            return
        self.check(steps)
        skipped = self._optimizer._skipped.in_a_row
        is_scaled = self._arguments.precision == "fp16"  # There the scaler has the last word.
        if not is_scaled and skipped == min(MOST_SKIPPED, self._arguments.steps):
            sign = f"the loss or a gradient has not been finite for {skipped} step(s)"
            raise DivergedError.at(steps, sign)

    def check(self, steps: int, *, whole: bool = False) -> float:
        """The loss on the held-out text, or by default on its first batch. It must be finite."""
        size, topology = self._arguments.batch_size, self._topology
        most = None if whole else size * topology.world_size
        loss = evaluate(self._task, self._optimizer, size, topology, self._device, most)
        self._task.model.train()
        if not math.isfinite(loss):
            raise DivergedError.at(steps, f"the held-out loss is {loss}")
        if not math.isfinite(self._optimizer.weight_norm()):
            raise DivergedError.at(steps, "a weight is not finite")
        return loss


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
        batch = mine[first : first + batch_size]
        total += task.loss(batch.to(device)) * len(batch)
    optimizer.zero_grad()  # This serves the ranks that have more batches.
    dist.all_reduce(total)
    return float(total) / len(windows)
