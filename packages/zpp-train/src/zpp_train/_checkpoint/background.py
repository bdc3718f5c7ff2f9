"""What the saves and loads of one prepared model share."""

import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist

from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import ModelGroups
from zpp_train._runtime.interface import Prepared

_logger = logging.getLogger("zpp")
Write = Callable[[dist.ProcessGroup], Path]


class Saves:
    """Runs one save at a time on a thread, for which Python waits before it exits.

    Attributes:
        damaged: the checkpoints that `resume` has passed over.
    """

    def __init__(self, groups: ModelGroups) -> None:
        self.damaged: set[Path] = set()
        self._groups = groups
        self._thread = ThreadPoolExecutor(1, "zpp-save")
        self._group: dist.ProcessGroup | None = None
        self._pending: Future[Path] | None = None

    def start(self, write: Write) -> Future[Path]:
        if self._group is None:
            self._group = self._groups.new_host_group()
        self._pending = self._thread.submit(_run, write, self._group)
        return self._pending

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()


_saves = weakref.WeakKeyDictionary[Prepared, Saves]()


def saves_of(prepared: Prepared) -> Saves:
    if prepared not in _saves:
        _saves[prepared] = Saves(prepared.groups)
    return _saves[prepared]


def _run(write: Write, group: dist.ProcessGroup) -> Path:
    try:
        with waiting_for("a checkpoint to be saved in the background"):
            return write(group)
    except Exception as error:
        too_early = "call result() on what save() returns before destroy_process_group()"
        cause = error if dist.is_initialized() else too_early
        _logger.error("a save in the background failed: %s", cause)
        raise
