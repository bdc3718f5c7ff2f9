"""One save at a time on a thread, with a process group of its own."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist

from zpp_train._base.torch_internals import default_timeout
from zpp_train._job.failures import waiting_for

_logger = logging.getLogger("zpp")
Write = Callable[[dist.ProcessGroup], Path]


class Background:
    """Python waits for the thread before it exits."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "zpp-save")
        self._group: dist.ProcessGroup | None = None
        self._pending: Future[Path] | None = None

    def start(self, write: Write) -> Future[Path]:
        if self._group is None:
            # The thread's collectives must not mix with the training's.
            self._group = dist.new_group(backend="gloo", timeout=default_timeout())
        self._pending = self._thread.submit(self._run, write)
        return self._pending

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _run(self, write: Write) -> Path:
        assert self._group is not None
        try:
            with waiting_for("a checkpoint to be saved in the background"):
                return write(self._group)
        except Exception as error:
            too_early = "call result() on what save() returns before destroy_process_group()"
            cause = error if dist.is_initialized() else too_early
            _logger.error("a save in the background failed: %s", cause)
            raise
