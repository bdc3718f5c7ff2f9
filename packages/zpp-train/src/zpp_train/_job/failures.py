"""Saying what a rank was waiting for, when another one has died, stalled or become unreachable."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch.distributed as dist

from zpp_train._base.torch_internals import default_timeout

_FROM_GLOO = re.compile(r"/gloo/|Gloo .*failed|Application timeout|Connection (closed|reset) by")


class LostRankError(RuntimeError):
    """The job cannot go on, because its process groups are broken."""


class Wait(NamedTuple):
    what: str
    since: float
    thread: int


# The `waiting_for` blocks that this rank is in, outermost first. See Note [Long waits].
open_waits: dict[object, Wait] = {}
latest_wait: Wait | None = None


def is_lost_rank(error: BaseException) -> bool:
    """Whether `error` says that a message to or from another rank did not get through."""
    is_gloos = isinstance(error, RuntimeError) and _FROM_GLOO.search(str(error)) is not None
    return is_gloos or isinstance(error, LostRankError | dist.DistError)


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Turn a communication error in the block into a `LostRankError` that names `what`.

    Of nested blocks, the innermost gives the name. Other errors pass through.
    """
    global latest_wait
    key = object()
    open_waits[key] = latest_wait = Wait(what, time.monotonic(), threading.get_ident())
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, LostRankError) or not is_lost_rank(error) or not dist.is_initialized():
            raise
        cause = "another rank has ended, or its link is down"
        if re.search("time ?out|timed out", str(error), re.IGNORECASE):
            timeout = default_timeout()
            limit = "the timeout" if timeout is None else f"{timeout.total_seconds():g} s"
            cause = f"another rank has stalled or is cut off, or needs more than {limit}"
            cause += " (Config.timeout)"
        raise LostRankError(
            f"rank {dist.get_rank()} was waiting for {what}, but {cause}"
        ) from error
    finally:
        del open_waits[key]
