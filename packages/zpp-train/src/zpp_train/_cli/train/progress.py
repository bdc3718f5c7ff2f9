"""`zpp train --output`: saving as it goes and on SIGTERM, and resuming by itself."""

import argparse
import signal
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from zpp_train import resume, save
from zpp_train._checkpoint.background import saves_of
from zpp_train._checkpoint.export import export, local_folder, open_model
from zpp_train._checkpoint.fetching import opened
from zpp_train._checkpoint.finding import listed
from zpp_train._checkpoint.format import Checkpoint, newest_in
from zpp_train._checkpoint.storage import Place
from zpp_train._cli.train.task import Task
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._runtime.optimizer import PreparedOptimizer

CHECKPOINTS = "checkpoints"
_KEPT = _COPIES = 2
# A run goes on only with these unchanged. The topology, the wire and the length may differ.
_SETTINGS = ("optimizer", "lr", "seed", "context", "lora", "lora_rank")
# What a run had whose checkpoints are older than the option.
_UNSAVED = {"--optimizer": "adamw"}


class Progress:
    def __init__(
        self,
        task: Task,
        optimizer: PreparedOptimizer,
        scheduler: torch.optim.lr_scheduler.LRScheduler,
        arguments: argparse.Namespace,
        device: torch.device,
    ) -> None:
        self._task, self._optimizer, self._scheduler = task, optimizer, scheduler
        self._arguments, self._device = arguments, device
        self.folder: Place = arguments.output / CHECKPOINTS
        self._run = {f"--{name.replace('_', '-')}": getattr(arguments, name) for name in _SETTINGS}
        self._run["the text's checksum"] = task.corpus.checksum()
        self._run["the base model's checksum"] = task.base_checksum
        self._is_terminated = self._is_due = False
        self._saved_steps, self._is_saved_agreed = 0, True
        self._disks = self._copies = 1
        # A save that runs behind the training, and the steps that were saved before it.
        self._behind: tuple[Future[Place], int] | None = None
        self._vote: tuple[torch.Tensor, Any] | None = None

    def resume(self) -> int:
        """The number of steps that are done."""
        self._disks = len(saves_of(self._optimizer._prepared).claim(self.folder).nodes)
        self._copies = self._arguments.copies or min(_COPIES, self._disks)
        try:
            extra = resume(self.folder, self._task.model, self._optimizer)
        except ValueError:
            with agreement():
                if extra := self._newest_extra():  # If an option differs, that is the cause.
                    self._check_options(extra)
            raise
        signal.signal(signal.SIGTERM, self._note_termination)
        if extra is None:
            return 0
        self._check_options(extra)
        if extra["steps"] > self._arguments.steps:
            raise ValueError(f"{self.folder} is at step {extra['steps']}, which is past --steps")
        self._scheduler.load_state_dict(extra["scheduler"])
        self._task.corpus.seek(extra["corpus"])
        self._saved_steps = int(extra["steps"])
        outer = self._optimizer._prepared.outer
        self._is_saved_agreed = outer is None or outer.is_agreed
        return self._saved_steps

    def _newest_extra(self) -> dict[str, Any] | None:
        with suppress(ValueError, OSError):
            saved = Checkpoint(newest_in(self.folder))
            saved.verify([0])
            return dict(saved.rank_state(0)["extra"])
        return None

    def _check_options(self, extra: dict[str, Any]) -> None:
        for name, value in self._run.items():
            if (saved := (_UNSAVED | extra.get("run", {})).get(name)) != value:
                raise ValueError(
                    f"{name} is {value}, but was {saved} in the run that {self.folder} holds; "
                    f"repeat that run's options, or give another --output"
                )

    def may_save(self, steps: int) -> bool:
        """Whether a save is due after so many steps, or is still waiting for an applied one."""
        return self._is_due or steps % self._arguments.save_every == 0

    def begin_step(self) -> None:
        """The ranks get a signal at different moments, so they vote, beside the step."""
        flag = torch.full((), int(self._is_terminated), device=self._device)
        self._vote = flag, dist.all_reduce(flag, async_op=True)

    def end_step(self, steps: int, check: Callable[[int], object], *, is_applied: bool) -> bool:
        """Save if it is time, and say whether to stop for a signal. `finish` saves the last step.

        `check` raises for weights that must not replace those of an older checkpoint.
        `is_applied` says whether every node has applied this step.
        """
        assert self._vote is not None
        with waiting_for("the other ranks to end their step"):
            self._vote[1].wait()
        if steps == self._arguments.steps:
            return False
        stops = bool(self._vote[0])
        self._is_due = self.may_save(steps)
        if stops or (self._is_due and is_applied):
            check(steps)
            self._save(steps, background=self._sends_copies and not stops)
        return stops

    def finish(self) -> None:
        """After the nodes have agreed on one model."""
        if self._saved_steps < self._arguments.steps or not self._is_saved_agreed:
            self._save(self._arguments.steps)
        groups = self._optimizer._prepared.groups
        with waiting_for("the weights for the export to reach rank 0"):
            passed_over = saves_of(self._optimizer._prepared).damaged
            path = next(p for p in listed(self.folder, groups.everyone) if p not in passed_over)
            self._final = opened(path, groups, may_choose=True)
            with agreement():
                if groups.topology.rank == 0:
                    open_model(self._final)
            self._final.fetch()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def what_is_kept(self) -> str:
        if self._behind is not None and self._behind[0].exception() is not None:
            self._saved_steps = self._behind[1]
        if not self._saved_steps:
            return "Nothing was saved or exported. "
        return (
            f"Nothing was exported, and {self.folder} keeps step {self._saved_steps}, so a run "
            f"with other options needs another --output. "
        )

    @property
    def _sends_copies(self) -> bool:
        return min(self._copies, self._disks) > 1

    def what_is_sent(self) -> str | None:
        """Once the run is finished, and only if the nodes do not share a folder."""
        if self._disks == 1:
            return None
        size = sum(file["bytes"] for file in self._final.body["files"])
        copies = self._final.copies
        return (
            f"A checkpoint has {size:,} bytes, and each file is on {copies} of {self._disks} "
            f"disks, so a save sends {size * (copies - 1):,} bytes between nodes"
        )

    def _save(self, steps: int, *, background: bool = False) -> None:
        extra = {"steps": steps, "run": self._run, "scheduler": self._scheduler.state_dict()}
        saved = save(
            self.folder,
            self._task.model,
            self._optimizer,
            extra=extra | {"corpus": self._task.corpus.position()},
            keep=_KEPT,
            include_frozen=not self._arguments.lora,
            background=background,
            copies=self._copies,
        )
        self._behind = saved, self._saved_steps
        self._saved_steps, self._is_due = steps, False

    def export(self, dtype: torch.dtype) -> str:
        """On rank 0 alone. No rank waits for it, since it may take longer than the timeout."""
        with local_folder(self._arguments.output) as output:
            kind = export(self._final, output, dtype)
            if self._task.save_tokenizer is not None:
                self._task.save_tokenizer(output)
        return kind

    def _note_termination(self, *_: object) -> None:
        self._is_terminated = True
