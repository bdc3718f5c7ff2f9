"""What the saves and loads of one prepared model share."""

import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch.distributed as dist

from zpp_train._checkpoint import exit_status
from zpp_train._checkpoint.claims import Claims
from zpp_train._checkpoint.disks import Disks, claim_disks
from zpp_train._checkpoint.storage import Place
from zpp_train._job.agreement import from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import ModelGroups
from zpp_train._runtime.interface import Prepared

_logger = logging.getLogger("zpp")
Write = Callable[[dist.ProcessGroup], Place]


class Saves:
    """Runs one save at a time on a thread, for which Python waits before it exits.

    Attributes:
        damaged: the checkpoints that `resume` has passed over.
        claims: the folders that the model saves in.
    """

    def __init__(self, groups: ModelGroups) -> None:
        self.damaged: set[Place] = set()
        self.claims = Claims()
        self._groups = groups
        self._thread = ThreadPoolExecutor(1, "zpp-save")
        self._last: _Outcome | None = None
        self._has_failed = self._lacks_state = False
        self._disks: Disks | None = None
        self._warnings: set[str] = set()

    def claim(self, folder: Place) -> Disks:
        """Claim `folder`, and find out which nodes share it. All ranks call this."""
        topology, group = self._groups.topology, self._groups.everyone
        self._disks = claim_disks(folder, self.claims, topology, group, self._disks)
        return self._disks

    def warn_once(self, text: str) -> None:
        if text not in self._warnings and self._groups.topology.rank == 0:
            _logger.warning(text)
        self._warnings.add(text)

    def start(self, write: Write, folder: Place, *, weights_only: bool) -> Future[Place]:
        self._last = outcome = _Outcome(folder)
        self._lacks_state = weights_only
        exit_status.watch(self._thread.submit(outcome.run, write, self._groups.for_saves))
        return outcome

    def last_has_failed(self) -> bool:
        """Wait for the background save, and say whether it failed.

        All ranks get the same answer.
        """
        return self._has_failed or (self._last is not None and self._last.wait() is not None)

    def note_foreground_save(self, *, weights_only: bool) -> None:
        """Forget an earlier failure, unless only the failed save had the optimizer's state."""
        if weights_only and not self._lacks_state and self.last_has_failed():
            return
        if self._last is not None:
            exit_status.unnoticed.pop(self._last.key, None)
        self._last, self._has_failed = None, False

    def finish(self) -> None:
        """Wait for the background save. If it failed and no rank has noticed, raise on all."""
        if (last := self._last) is None or (error := last.wait()) is None:
            return
        self._last, self._has_failed = None, True  # The error would keep the model alive.
        is_unnoticed = exit_status.unnoticed.pop(last.key, None) is not None
        if all(from_all_ranks(is_unnoticed, self._groups.everyone)):
            raise error


class _Outcome(Future[Place]):
    """The future of a background save. Reading its result or exception marks a failure as seen."""

    def __init__(self, folder: Place) -> None:
        super().__init__()
        # A separate key for `unnoticed`: the future would keep the model alive through its error.
        self.key, self.folder = object(), folder
        self.set_running_or_notify_cancel()  # One rank cannot cancel what the others go on with.

    def run(self, write: Write, group: dist.ProcessGroup) -> None:
        try:
            with waiting_for("a checkpoint to be saved in the background"):
                path = write(group)
        except BaseException as error:
            too_early = "call result() on what save() returns before destroy_process_group()"
            cause = error if dist.is_initialized() else too_early
            _logger.error("a save in the background failed: %s", cause)
            exit_status.unnoticed[self.key] = self.folder
            self.set_exception(error)
        else:
            self.set_result(path)

    def wait(self) -> BaseException | None:
        return super().exception()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        exit_status.unnoticed.pop(self.key, None)
        return error

    def result(self, timeout: float | None = None) -> Place:
        self.exception(timeout)
        return super().result()


_saves = weakref.WeakKeyDictionary[Prepared, Saves]()


def saves_of(prepared: Prepared) -> Saves:
    if prepared not in _saves:
        _saves[prepared] = Saves(prepared.groups)
    return _saves[prepared]


def wait_for_folder(folder: Place) -> None:
    """Wait for any model's background save in `folder`, whose draft a new save would delete."""
    for saves in list(_saves.values()):
        if saves._last is not None and saves._last.folder.resolve() == folder.resolve():
            saves._last.wait()
