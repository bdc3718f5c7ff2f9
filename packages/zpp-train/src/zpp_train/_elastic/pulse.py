"""Telling a rank that is slow from one that has stalled.

Note [Stalls]
A rank is *working* while its training thread computes or waits inside zpp, and for a little while
after. So a long step, an evaluation or a save does not count as a stall, and a thread that is
blocked on a lock or a dead disk soon does. A thread can also spin for ever, as it does behind a
hung GPU, so a rank must end a step now and then too.
"""

import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from zpp_train._job import failures

# A thread that is idle for longer has stalled. Twice a usual step applies if that is more, since
# the thread may sleep through all of a GPU's backward.
IDLE_SECONDS = 2.5
# A thread that ends no step for longer has stalled too. Again, twice a usual step may be more.
BUSY_SECONDS = 600.0
# A thread that uses less CPU time than this within the idle limit is only polling.
_CPU_SECONDS = 0.02


class Pulse:
    """See Note [Stalls]. The training thread makes it, and any thread may ask it."""

    def __init__(self) -> None:
        self._step_seconds: deque[float] = deque(maxlen=5)
        self._idle_seconds, self._is_waiting = BUSY_SECONDS, False
        self._step_began_at = self._progress_at = time.monotonic()
        self._spent = 0.0
        self._note_progress()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Wrap the exchange after a step, whose time does not count as part of the step's."""
        self._step_seconds.append(time.monotonic() - self._step_began_at)
        self._idle_seconds = max(IDLE_SECONDS, 2 * statistics.median_low(self._step_seconds))
        self._note_progress()
        yield
        self._step_began_at = time.monotonic()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for other nodes, which may take any time."""
        self._is_waiting = True
        try:
            yield
        finally:
            self._note_progress()
            self._is_waiting = False

    def is_working(self) -> bool:
        now, waits = time.monotonic(), failures.open_waits.copy().values()
        with suppress(OSError):  # The thread has ended.
            if (spent := time.clock_gettime(self._clock)) > self._spent + _CPU_SECONDS:
                self._spent, self._active_at = spent, now
        if any(wait.thread == self._thread for wait in waits):
            self._active_at = now
        return self._is_waiting or (
            now - self._active_at < self._idle_seconds
            and now - self._progress_at < max(BUSY_SECONDS, self._idle_seconds)
        )

    def _note_progress(self) -> None:
        self._thread = threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self._thread)
        self._spent = time.clock_gettime(self._clock)
        self._active_at = self._progress_at = time.monotonic()
