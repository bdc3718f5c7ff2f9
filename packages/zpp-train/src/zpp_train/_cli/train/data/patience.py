"""Work that takes far longer on some ranks than on others, such as tokenizing.

Each rank works in a second thread, while its main thread tells the others how far it is. So no
collective waits for the work, and the job's timeout still ends it if a rank is lost.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import TypeVar

from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.failures import waiting_for

T = TypeVar("T")
_POLL_SECONDS = 0.25
_SECONDS_TO_STOP = 3.0
_is_needless: ContextVar[threading.Event] = ContextVar("is_needless")


class _Abandoned(BaseException):
    """Not an `Exception`, so that no handler takes it for a fault in the data."""


def stop_if_needless() -> None:
    """Raise if another rank's work has failed. Long work calls this often, to end soon after."""
    if (event := _is_needless.get(None)) is not None and event.is_set():
        raise _Abandoned


def patiently(work: Callable[[], T]) -> T:
    """All ranks call it. If `work`, which must not communicate, raises on any, all raise."""
    result, is_needless = Future[T](), threading.Event()

    def run() -> None:
        _is_needless.set(is_needless)
        try:
            result.set_result(work())
        except _Abandoned:
            result.cancel()
        except BaseException as error:
            result.set_exception(error)

    def has_failed() -> bool:
        return result.done() and not result.cancelled() and result.exception() is not None

    thread = threading.Thread(target=run, name="zpp-data", daemon=True)
    thread.start()
    try:
        ended: tuple[bool, ...] = (False,)
        while not all(ended):
            thread.join(_POLL_SECONDS)
            with waiting_for("the other ranks to read the model and the data"):
                ended, failed = zip(*from_all_ranks((result.done(), has_failed())), strict=True)
            if any(failed):
                is_needless.set()
    finally:
        is_needless.set()
        thread.join(_SECONDS_TO_STOP)
    with agreement():
        if has_failed():
            result.result()
    return result.result()
