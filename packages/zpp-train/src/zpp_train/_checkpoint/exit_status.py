"""Ending the process with status 1 if a background save has failed and nobody has noticed."""

import ctypes
import functools
import logging
import multiprocessing
import os
import sys
import threading
from concurrent.futures import Future, wait

_logger = logging.getLogger("zpp")
_running: set[Future[None]] = set()
# The folder of each failed save that the program has neither seen nor made up for.
unnoticed: dict[object, object] = {}


def watch(task: Future[None]) -> None:
    """Make the check at exit wait for `task`, which may add to `unnoticed`."""
    _register()
    _running.add(task)
    task.add_done_callback(_running.discard)


@functools.cache
def _register() -> None:
    # Unlike atexit's hooks, these also run in a process that multiprocessing has forked.
    threading._register_atexit(_fail_if_unnoticed)  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=_running.clear)
    os.register_at_fork(after_in_child=unnoticed.clear)


def _fail_if_unnoticed() -> None:
    wait(_running.copy())
    if not unnoticed:
        return
    folders = ", ".join(map(str, unnoticed.values()))
    _logger.error("exiting with status 1, because the last save in %s failed", folders)
    # A multiprocessing child may end with os._exit, which skips libc's hooks.
    if multiprocessing.parent_process() is not None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(1)
    # No hook of Python's can set the status, and os._exit would skip the program's other hooks and
    # leave its files unflushed. So libc calls _exit(1), once Python has shut down.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
