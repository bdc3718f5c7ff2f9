"""Leaving the job, so that no rank is left waiting for one that has gone.

Note [Leaving]
NCCL does not notice that a peer has ended, and torchrun ends only the ranks of its own node. So a
rank posts a notice as it goes, and a thread on each rank reads the notices.

An uncaught exception is a failure, and ends every rank. Python tells no hook the status of a
`SystemExit`, so on any other exit a rank only posts how many steps and collectives it took part in.
Ranks that have gone further are waiting for it, so they end. The others may merely have work of
their own to finish, so they go on.

`destroy_process_group` waits for NCCL's peers. So zpp aborts the groups that it started instead,
and ends a rank that its script has sent into that call on the way out of an exception.
"""

import atexit
import functools
import math
import os
import queue
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from zpp_train._job import lookout
from zpp_train._job.failures import is_lost_rank, waiting_for
from zpp_train._job.notices import Board, Kind, Notice, has_server, without_prefixes

_POLL_SECONDS = 0.2
# The store may end with the rank that has posted, so that rank stays until the others have read.
_SECONDS_TO_BE_HEARD = 0.6
# torchrun names the first rank that ends as the cause, so the others let that one go first.
_SECONDS_TO_GIVE_WAY = 3.0
_SECONDS_TO_DESTROY = 5.0
_SECONDS_FOR_THE_STORE = 3.0
_LONGEST_REASON = 2000


class _Watch:
    """This rank's part in one default process group. See Note [Leaving].

    Only the watch's own thread uses the store, because a store call blocks while a link is down.
    """

    def __init__(self, device: torch.device, is_ours: bool) -> None:
        world: Any = dist.group.WORLD
        self._world, self._device, self._is_ours = weakref.ref(world), device, is_ours
        self._rank, self._pid = dist.get_rank(), os.getpid()
        self._name = f"rank {self._rank} on {socket.gethostname()}"
        self.steps, self.is_in_step = 0, False
        self.is_over = self._has_failed = False
        self._cause: str | None = None
        self._leaver: Notice | None = None
        self._board: Board | None = None
        self._errands = queue.SimpleQueue[tuple[Callable[[], object], threading.Event]]()
        self._thread = threading.Thread(target=self._run, name="zpp-watch", daemon=True)
        if world.size() > 1 and has_server(store := world.get_group_store()):
            self._board = Board(store, has_new_keys=is_ours)
            self._thread.start()

    @property
    def is_current(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._world()

    def look_out(self) -> None:
        """Start the lookout of Note [Long waits].

        If zpp started the job, the store is used without its prefix, so that a rank which is still
        joining can answer a roll call too.
        """
        world: Any = self._world()
        store = world.get_group_store()
        lookout.start(self._rank, world.size(), without_prefixes(store) if self._is_ours else store)
        lookout.stop_with(world)

    def fail(self, error: BaseException, show: Callable[[], object]) -> None:
        """Name the other rank that caused `error`, if any, then call `show` and tell the job."""
        self._has_failed = True
        lookout.dismiss()
        self._have_done(lambda: self._read(is_waiting=is_lost_rank(error)))
        show()
        self._have_done(lambda: self._post_failure(error))

    def leave(self) -> None:
        if os.getpid() != self._pid:  # A forked child has inherited the hook.
            return
        if self.is_current and not self._has_failed:
            self._have_done(self._post_departure)
            if self._device.type == "cuda":
                with suppress(RuntimeError):  # Finish the queued collectives, which peers may need.
                    torch.cuda.synchronize(self._device)
        # A thread that comes back from torch while Python shuts down aborts the process.
        self._have_done(self._stop_reading)
        if self._is_ours and self.is_current:
            dist.distributed_c10d._abort_process_group()

    def _have_done(self, errand: Callable[[], object]) -> None:
        if self._thread.is_alive():
            self._errands.put((errand, done := threading.Event()))
            done.wait(_SECONDS_FOR_THE_STORE)

    def _run(self) -> None:
        stop_at = give_up_at = math.inf
        while not self.is_over:
            with suppress(queue.Empty):
                errand, done = self._errands.get(timeout=_POLL_SECONDS)
                errand()
                done.set()
            now, (is_destroying, error) = time.monotonic(), _main_thread_state()
            # Let Python exit normally and run the script's hooks, unless it is in
            # `destroy_process_group`, which would hang.
            if self._has_failed:
                if is_destroying:
                    _exit()
                continue
            if self._cause is None and self.is_current:
                self._read()
                if self._cause is not None:
                    stop_at = now + _SECONDS_TO_GIVE_WAY
                    self._post("failed", Notice(self._cause))
            if now > stop_at:
                _exit()
            if not is_destroying or error is None:
                give_up_at = math.inf
            elif now > (give_up_at := min(give_up_at, now + _SECONDS_TO_DESTROY)):
                traceback.print_exception(error)
                self._post_failure(error)
                code = error.code if isinstance(error, SystemExit) else None
                _exit(code if isinstance(code, int) else 1)

    def _read(self, *, is_waiting: bool = False) -> None:
        """Read the notices.

        If another rank's end means that this one must stop, print why, once.
        """
        cause = None
        if self._board is not None:
            try:
                cause = self._board.first("failed")
                self._leaver = self._leaver or (None if cause else self._board.first("left"))
                # Stop reading: the store may be about to end, and torch logs a stack trace for a
                # call to one that has.
                if cause or (self._leaver and self._board.first("closing")):
                    self._board = None
            except dist.DistError:
                self._board = None
        if self._leaver is not None and (is_waiting or self._is_ahead_of(self._leaver)):
            cause = cause or self._leaver
        if cause is not None or self._board is None:  # The store is about to end, or has.
            lookout.dismiss()
        if cause is not None and self._cause is None:
            self._cause = cause.reason
            sys.stderr.write(f"zpp: rank {self._rank} stops, because {cause.reason}\n")
            sys.stderr.flush()

    def _is_ahead_of(self, leaver: Notice) -> bool:
        ours = self.steps + self.is_in_step, self._collectives()
        pairs = zip(ours, (leaver.steps, leaver.collectives), strict=True)
        return any(own is not None and theirs is not None and own > theirs for own, theirs in pairs)

    def _collectives(self) -> int | None:
        """NCCL's count of the default group's collectives.

        None under gloo, whose count includes sends, and which notices a peer's end by itself.
        """
        world = self._world()
        if self._device.type == "cuda" and world is not None:
            with suppress(RuntimeError):
                return int(world._get_backend(self._device)._get_sequence_number_for_group())
        return None

    def _post_failure(self, error: BaseException) -> None:
        text = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_REASON]
        self._post("failed", Notice(self._cause or f"{self._name} failed: {text}"))

    def _post_departure(self) -> None:
        reason = f"{self._name} exited while the others needed it; its log may say why"
        self._post("left", Notice(reason, self.steps, self._collectives()))
        if self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            self._post("closing", Notice(f"{self._name} has the store"))

    def _post(self, kind: Kind, notice: Notice) -> None:
        try:
            if self._board is not None and self._board.post(kind, notice):
                time.sleep(_SECONDS_TO_BE_HEARD)
        except dist.DistError:
            self._board = None

    def _stop_reading(self) -> None:
        self._board = self._leaver = None


_watch: _Watch | None = None


def watch(device: torch.device, *, is_ours: bool) -> None:
    """From now on, tell the other ranks when this one ends, and stop when one of them fails."""
    global _watch
    if _watch is None or not _watch.is_current:
        if _watch is not None:
            _watch.is_over = True
        _watch = _Watch(device, is_ours)
        _install_hooks()
    _watch.look_out()


@contextmanager
def in_step() -> Iterator[None]:
    """Around an optimizer step that needs every rank of the job."""
    if (current := _watch) is None:
        yield
        return
    current.is_in_step = True
    try:
        # On a GPU the host waits wherever it next needs a result, which may be any line of a step.
        with waiting_for("the other ranks to end this step"):
            yield
    finally:
        current.is_in_step = False
    current.steps += 1


def abandon(error: BaseException, line: str) -> NoReturn:
    """Show `line` and end the job now, since a collective in flight may keep Python from ending."""
    _failing(error, lambda: sys.stderr.write(f"{line}\n"))
    _exit()


@functools.cache
def _install_hooks() -> None:
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        if hasattr(sys, "ps1") or sys.flags.inspect:  # An interactive Python goes on.
            earlier(kind, error, stack)
        else:
            _failing(error, lambda: earlier(kind, error, stack))

    sys.excepthook = hook
    atexit.register(_leave)


def _leave() -> None:
    assert _watch is not None
    _watch.leave()


def _failing(error: BaseException, show: Callable[[], object]) -> None:
    if _watch is None:
        show()
    else:
        _watch.fail(error, show)


def _main_thread_state() -> tuple[bool, BaseException | None]:
    """Whether the main thread is in `destroy_process_group`, and the error that it is handling."""
    main = threading.main_thread().ident or 0
    frame = sys._current_frames().get(main)
    while frame is not None and frame.f_code.co_name != "destroy_process_group":
        frame = frame.f_back
    handled: Any = sys._current_exceptions().get(main)
    error = handled[1] if isinstance(handled, tuple) else handled  # A tuple up to Python 3.11.
    return frame is not None, None if isinstance(error, SystemExit) and not error.code else error


def _exit(status: int = 1) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)
