"""The ranks that share shards tell each other what they want next, in one integer on the host.

Note [Last backward]
In a step's last backward, gradients leave the node between its own collectives. NCCL needs that
order to be the same on all of the node's ranks. So a vote also says whether a rank has announced
its last backward, and the overlap begins, and ends, at a vote.
"""

import time
from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import torch
from torch.profiler import record_function

from zpp_optim._interruptions import Refusal
from zpp_train._job.failures import waiting_for
from zpp_train._layouts.layout import Layout

_BYTES = 8


class Kind(IntEnum):
    """Up to `STEP`, the points at which a rank waits, in a step's order. Then the work it asks."""

    END_FORWARD = auto()
    END_GENERATE = auto()
    END_BACKWARD = auto()
    PAUSE = auto()
    STEP = auto()
    DROP_COPIES = auto()  # It comes before any gather of the same vote.
    GATHER = auto()
    REDUCE = auto()


_WAITS = {
    Kind.END_FORWARD: "end their forward",
    Kind.END_GENERATE: "end generate()",
    Kind.END_BACKWARD: "end their backward",
    Kind.PAUSE: "call save(), load() or zero_grad() too, as every rank must",
    Kind.STEP: "call step()",
}


class Request(NamedTuple):
    kind: Kind
    unit: int = 0


class Votes:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._is_alone = layout.sharers.topology.ranks_per_node == 1
        self._has_announced = False

    def announce_last_backward(self) -> None:
        """See Note [Last backward]."""
        if self._is_alone:
            self._layout.exchange.begin_last_backward()
        else:
            self._has_announced = True

    def cast(self, request: Request) -> list[Request]:
        """What the ranks want, in the order in which all of them will do it."""
        if self._is_alone:
            return [request]
        started = time.perf_counter()
        with torch.inference_mode(False), record_function("zpp::lockstep"):
            mine = (request.kind << 32 | request.unit) << 1 | self._has_announced
            numbers = set(self._layout.sharers.from_node(mine))
        self._layout.count_vote(_BYTES, time.perf_counter() - started)
        wishes = sorted({number >> 1 for number in numbers})
        requests = [Request(Kind(wish >> 32), wish & 0xFFFFFFFF) for wish in wishes]
        if all_wait(requests) and requests[0].kind >= Kind.PAUSE:
            self._has_announced = False
        elif all(number & 1 for number in numbers):
            self._has_announced = False
            self._layout.exchange.begin_last_backward()
        if requests == [Request(Kind.PAUSE), Request(Kind.STEP)]:
            raise Refusal(
                "some ranks called step() while others called zero_grad(), save(), load(), "
                "gathered(), full_state_dict() or the like; all ranks must call these in the same "
                "order, so none belongs under `if rank == 0`"
            )
        return requests

    def meet(self, point: Kind, serve: Callable[[list[Request]], None]) -> None:
        """`serve` the result of each vote, until all ranks have reached `point` or a later one."""
        with waiting_for(f"the ranks that share its shards to {_WAITS[point]}"):
            while True:
                serve(requests := self.cast(Request(point)))
                if all_wait(requests) and point <= requests[0].kind:
                    return


def all_wait(requests: Sequence[Request]) -> bool:
    return requests[-1].kind in _WAITS
