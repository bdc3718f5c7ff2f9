"""`zpp train --output`: saving as it goes and on SIGTERM, and resuming by itself."""

import signal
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
from zpp_train._checkpoint.storage import Place, storage
from zpp_train._cli.checkpoints import check_output
from zpp_train._cli.train.best import Best
from zpp_train._cli.train.job import Job
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for

CHECKPOINTS, LOGS, SETTINGS = "checkpoints", "logs", "zpp-settings.json"
_BEST = "best"
_KEPT = _COPIES = 2
# A run resumes only with these options unchanged. Its topology, wire formats and length may differ.
_SETTINGS = ("optimizer", "lr", "seed", "lora", "lora_rank", "from_scratch")
# The values to assume for checkpoints that were saved before these options existed.
_UNSAVED = {"--optimizer": "adamw", "--from-scratch": False}


def check_folder(output: Place) -> None:
    """Raise unless `output` is new, empty or an earlier run's, even one that never saved."""
    with suppress(OSError):
        names = storage(output).entries().keys()
        if SETTINGS in names and names <= {CHECKPOINTS, LOGS, SETTINGS, _BEST}:
            return
    check_output(output, own=CHECKPOINTS)


class Progress:
    """All ranks call the methods together, except for those that describe or export.

    Attributes:
        earlier_log: on rank 0, the log of the steps that `resume` has found.
    """

    def __init__(self, job: Job) -> None:
        self._task, self._optimizer, self._scheduler = job.task, job.optimizer, job.scheduler
        self._arguments, self._device = job.arguments, job.device
        task, arguments = job.task, job.arguments
        self.folder: Place = arguments.output / CHECKPOINTS
        self.best, self.earlier_log = Best(job, arguments.output / _BEST), ""
        self._run = {f"--{name.replace('_', '-')}": getattr(arguments, name) for name in _SETTINGS}
        self._run["--context"] = arguments.model and task.corpus.context
        self._run["the text's checksum"] = task.corpus.checksum()
        self._run["the base model's checksum"] = task.base_checksum
        self._is_terminated = self._is_due = False
        self._saved_steps, self._is_saved_agreed = 0, True
        self._disks = self._copies = 1
        # The latest save, which may still run in the background, and the steps saved before it.
        self._behind: tuple[Future[Place], int] | None = None
        self._vote: tuple[torch.Tensor, Any] | None = None

    def resume(self) -> int:
        """Resume if there is a checkpoint, and return the number of steps that are done."""
        self._disks = len(saves_of(self._optimizer._prepared).claim(self.folder).nodes)
        self._copies = self._arguments.copies or min(_COPIES, self._disks)
        try:
            extra = resume(self.folder, self._task.model, self._optimizer)
        except ValueError:
            with agreement():
                # Report a changed option, which is the likely cause.
                if extra := self._newest_extra():
                    self._check_options(extra, self.folder)
            raise
        signal.signal(signal.SIGTERM, self._note_termination)
        for found, folder in ((extra, self.folder), (self.best.recall(), self.best.folder)):
            if found is not None:
                self._check_options(found, folder)
        if extra is None:
            return 0
        if extra["steps"] > self._arguments.steps:
            raise ValueError(f"{self.folder} is at step {extra['steps']}, which is past --steps")
        self._scheduler.load_state_dict(extra["scheduler"])
        self._task.corpus.seek(extra["corpus"])
        self._saved_steps, self.earlier_log = int(extra["steps"]), extra.get("log", "")
        outer = self._optimizer._prepared.outer
        self._is_saved_agreed = outer is None or outer.is_agreed
        return self._saved_steps

    def _newest_extra(self) -> dict[str, Any] | None:
        with suppress(ValueError, OSError):
            saved = Checkpoint(newest_in(self.folder))
            saved.verify([0])
            return dict(saved.rank_state(0)["extra"])
        return None

    def _check_options(self, extra: dict[str, Any], folder: Place) -> None:
        run = _UNSAVED | extra.get("run", {})
        # The first release saved None for the default context.
        if run.get("--context") is self._arguments.context is None:
            run["--context"] = self._run["--context"]
        for name, value in self._run.items():
            if (saved := run.get(name)) != value:
                raise ValueError(
                    f"{name} is {value}, but was {saved} in the run that {folder} holds; "
                    f"repeat that run's options, or give another --output"
                )

    def may_save(self, steps: int) -> bool:
        """Whether a save is due after so many steps, or is still waiting for an applied one."""
        return self._is_due or steps % self._arguments.save_every == 0

    def begin_step(self) -> None:
        """Start a vote on SIGTERM that overlaps the step, since ranks get it at different times."""
        flag = torch.full((), int(self._is_terminated), device=self._device)
        self._vote = flag, dist.all_reduce(flag, async_op=True)

    def end_step(self, steps: int, *, is_applied: bool) -> tuple[bool, bool]:
        """Whether to save, and whether to stop for a signal. `finish` saves the last step.

        `is_applied` says whether every node has applied this step.
        """
        assert self._vote is not None
        with waiting_for("the other ranks to end their step"):
            self._vote[1].wait()
        if steps == self._arguments.steps:
            return False, False
        stops = bool(self._vote[0])
        self._is_due = self.may_save(steps)
        return stops or (self._is_due and is_applied), stops

    def offer(self, steps: int, held_out_loss: float) -> None:
        self.best.offer(steps, held_out_loss, self._run, self._copies)

    def finish(self, log: str) -> None:
        """Save the last step and fetch it for the export. The nodes must have one model by now."""
        if self._saved_steps < self._arguments.steps or not self._is_saved_agreed:
            self.save(self._arguments.steps, log)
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
        places = (self.folder, self._saved_steps), (self.best.folder, self.best.steps)
        kept = " and ".join(f"{folder} keeps step {steps}" for folder, steps in places if steps)
        if not kept:
            return "Nothing was saved or exported. "
        return (
            f"Nothing was exported, and {kept}, so a run with other options needs another "
            f"--output. "
        )

    def what_is_sent(self) -> str | None:
        """A line on the bytes that a save sends, or None with a shared folder.

        Call after `finish`.
        """
        if self._disks == 1:
            return None
        size = sum(file["bytes"] for file in self._final.body["files"])
        copies = self._final.copies
        return (
            f"A checkpoint has {size:,} bytes, and each file is on {copies} of {self._disks} "
            f"disks, so a save sends {size * (copies - 1):,} bytes between nodes"
        )

    def save(self, steps: int, log: str, *, may_lag: bool = False) -> None:
        """With `may_lag`, a save that copies files to other disks runs in the background."""
        extra = {"steps": steps, "run": self._run, "scheduler": self._scheduler.state_dict()}
        saved = save(
            self.folder,
            self._task.model,
            self._optimizer,
            extra=extra | {"corpus": self._task.corpus.position(), "log": log},
            keep=_KEPT,
            include_frozen=not self._arguments.lora,
            background=may_lag and min(self._copies, self._disks) > 1,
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
