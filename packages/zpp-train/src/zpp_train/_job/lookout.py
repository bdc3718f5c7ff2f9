"""Telling the log what a rank has long been waiting for, and which ranks are not there.

Note [Long waits]
`waiting_for` only records when a wait began. One thread polls those records, and after a minute
asks every rank where it is (a *roll call*). A second thread does all that needs the store, which
does not answer while a link is down. A block of `waiting_for` may hold long work as well as waits.
So it is reported only if a rank is not in it, or if the thread has stood at one instruction all the
while.

The threads run while the rank is in such a block or has a prepared model, and at most until the
default process group is destroyed.
"""

import atexit
import functools
import logging
import queue
import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from zpp_train._job import failures, groups
from zpp_train._job.failures import Wait
from zpp_train._job.roll_call import RollCall
from zpp_train._job.whereabouts import (
    Whereabouts,
    absent_ranks,
    by_place,
    main_thread,
    own_whereabouts,
    position_of,
)

_logger = logging.getLogger("zpp")
_PATIENCE_SECONDS = 60.0
_POLL_SECONDS = 0.5
_SECONDS_TO_ANSWER = 3.0
_SECONDS_FOR_THE_STORE = 3.0
_Answers = dict[int, Whereabouts]


class _Lookout:
    """See Note [Long waits]. `store` is None until the ranks have found it."""

    def __init__(self, rank: int, world_size: int, store: Any) -> None:
        self._rank, self._world_size = rank, world_size
        self._is_over, self.has_group = threading.Event(), False
        self._questions = queue.SimpleQueue[Future[_Answers] | None]()
        # For each thread: its current instruction, and since when it has been there.
        self._standing: dict[int, tuple[object, float]] = {}
        # For each long wait: the age at which it is next checked.
        self._due: dict[Wait, float] = {}
        self._threads = [threading.Thread(target=self._look, name="zpp-lookout", daemon=True)]
        if store is not None:
            serve = functools.partial(self._serve, RollCall(store, rank))
            self._threads.append(threading.Thread(target=serve, name="zpp-roll", daemon=True))
        for thread in self._threads:
            thread.start()

    def dismiss(self) -> None:
        self._is_over.set()
        self._questions.put(None)

    def stop(self) -> None:
        self.dismiss()
        for thread in self._threads:
            # The finalizer that calls `stop` can run on any thread.
            if thread is not threading.current_thread():
                thread.join(_SECONDS_FOR_THE_STORE)

    def _look(self) -> None:
        latest = None
        while not self._is_over.wait(_POLL_SECONDS):
            waits = list(failures.open_waits.copy().values())
            if not (waits or groups._leases) or (self.has_group and not dist.is_initialized()):
                self.dismiss()
            elif latest is not failures.latest_wait:  # The rank has moved on.
                latest, self._standing = failures.latest_wait, {}
            else:
                waits += self._sample(waits)
            self._check(waits)

    def _sample(self, waits: list[Wait]) -> list[Wait]:
        """Record each thread's position. Return a wait for any collective called outside zpp."""
        waiting, before, own = {wait.thread for wait in waits}, self._standing, []
        self._standing = {}
        for thread in waiting | {main_thread()}:
            if (position := position_of(thread)) is None:
                continue
            instruction, since = before.get(thread, (None, 0.0))
            since = since if instruction == position.instruction else time.monotonic()
            self._standing[thread] = position.instruction, since
            if thread not in waiting and position.is_collective:
                own.append(Wait(position.function, since, thread))
        return own

    def _check(self, waits: list[Wait]) -> None:
        """Check the innermost long wait of each thread, and again whenever its age has doubled."""
        now = time.monotonic()
        long = {wait.thread: wait for wait in waits if now - wait.since >= _PATIENCE_SECONDS}
        self._due = {wait: self._due.get(wait, 0.0) for wait in long.values()}
        for wait, due in self._due.items():
            if (age := now - wait.since) < due:
                continue
            self._due[wait] = 2 * age
            # The wait may end during the roll call.
            if (cause := self._cause(wait)) and wait.what in own_whereabouts().waits:
                _logger.warning(
                    "rank %d has waited %d s for %s, and goes on waiting. %s",
                    *(self._rank, age, wait.what, cause),
                )

    def _cause(self, wait: Wait) -> str | None:
        answers = self._call_roll()
        if self._is_over.is_set():
            return None
        if answers is None:
            return "The job's store does not answer, so its host is not up, or is cut off"
        if absent := absent_ranks(wait.what, answers, self._world_size):
            return f"Not there: {absent}"
        now = time.monotonic()
        _, since = self._standing.get(wait.thread, (None, now))
        # Stay silent if the thread has moved lately, or if the wait is the script's own collective:
        # sampling cannot tell a loop of those from one long call.
        if now - since < _PATIENCE_SECONDS / 2 or wait not in failures.open_waits.copy().values():
            return None
        places = {rank: f"in {each.zpp_function}" for rank, each in sorted(answers.items())}
        return f"All ranks are there, so one of them or a link is slow or stuck: {by_place(places)}"

    def _call_roll(self) -> _Answers | None:
        self._questions.put(answers := Future[_Answers]())
        deadline = time.monotonic() + _SECONDS_TO_ANSWER + _SECONDS_FOR_THE_STORE
        while not (answers.done() or time.monotonic() > deadline):
            if self._is_over.wait(_POLL_SECONDS):
                break
        return answers.result() if answers.done() else None

    def _serve(self, roll: RollCall) -> None:
        with suppress(RuntimeError):  # The store has ended, which `_cause` then says.
            while not self._is_over.is_set():
                try:
                    question = self._questions.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    roll.answer()
                else:
                    if question is not None:
                        question.set_result(self._ask(roll))

    def _ask(self, roll: RollCall) -> _Answers:
        number = roll.ask(unless_within_seconds=_PATIENCE_SECONDS / 20)
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while len(answers := roll.answers(number)) < self._world_size:
            if time.monotonic() >= deadline or self._is_over.wait(_POLL_SECONDS):
                break
            roll.answer()  # Or a rank that asks meanwhile would report this one as absent.
        return answers


_lookout: _Lookout | None = None


def start(rank: int, world_size: int, store: Any) -> None:
    """Start this rank's lookout, replacing any that is running."""
    global _lookout
    _stop()
    if world_size > 1:
        _stop_at_exit()
        _lookout = _Lookout(rank, world_size, store)


def stop_with(world: dist.ProcessGroup) -> None:
    if _lookout is not None:
        _lookout.has_group = True
        weakref.finalize(world, _lookout.stop).atexit = False


def dismiss() -> None:
    """Have the threads end, and do not wait for them."""
    if (current := _lookout) is not None:
        current.dismiss()


def _stop() -> None:
    global _lookout
    if _lookout is not None:
        _lookout.stop()
    _lookout = None


@functools.cache
def _stop_at_exit() -> None:
    """Stop the threads at exit: one that returns from torch during shutdown aborts the process."""
    atexit.register(_stop)
