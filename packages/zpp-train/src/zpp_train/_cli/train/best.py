"""The weights with the lowest held-out loss, in a folder of checkpoints of their own."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from zpp_train import save
from zpp_train._checkpoint.fetching import opened
from zpp_train._checkpoint.finding import listed
from zpp_train._checkpoint.format import DamagedError
from zpp_train._checkpoint.storage import Place
from zpp_train._cli.train.job import Job
from zpp_train._job.failures import waiting_for

_logger = logging.getLogger("zpp")


class Best:
    """All ranks call the methods. `steps` is 0 while nothing is kept.

    The loss to beat is read from the folder itself, which may be ahead of the run's checkpoints.
    """

    def __init__(self, job: Job, folder: Place) -> None:
        self._job, self.folder = job, folder
        self.steps, self.loss = 0, math.inf

    @waiting_for("every rank to find the best checkpoint")
    def recall(self) -> dict[str, Any] | None:
        """Read the kept checkpoint's step and loss, and return its `extra`, if there is one."""
        groups = self._job.optimizer._prepared.groups
        for path in listed(self.folder, groups.everyone):
            try:
                extra: dict[str, Any] = opened(path, groups, may_choose=True).rank_state(0)["extra"]
            except DamagedError as error:
                if groups.topology.rank == 0:
                    _logger.warning("the best checkpoint will be replaced, because %s", error)
            else:
                self.steps, self.loss = extra.get("steps", 0), extra.get("held_out_loss", math.inf)
                return extra
        return None

    def offer(self, steps: int, loss: float, run: Mapping[str, object], copies: int) -> None:
        """`loss` is that of the weights that the model has now."""
        job = self._job
        if loss < self.loss and (self.steps or job.arguments.eval_every):
            save(
                self.folder,
                job.task.model,
                job.optimizer,
                extra={"steps": steps, "held_out_loss": loss, "run": run},
                keep=1,
                include_frozen=not job.arguments.lora,
                weights_only=True,
                copies=copies,
            )
            self.steps, self.loss = steps, loss
