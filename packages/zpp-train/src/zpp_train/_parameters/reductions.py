"""Bundles' gradients on their way to the exchange, while backward goes on.

Note [One launch order]
Messages are matched only by their order, so all ranks must start them in the same order. Every
stage of a reduction therefore starts right after a vote, or at a fixed place in a forecast or a
round, and depends only on what all ranks know. Starting just before a vote would also be slower,
since the vote's small message would queue behind the large one.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from zpp_comm import Groups
from zpp_train._parameters.bundles import Bundle

# The reductions that may be unfinished at once. Each keeps one bundle's gradients in fp32, spread
# over the ranks of a node.
_IN_FLIGHT = 2


@dataclass
class _Reduction:
    bundle: Bundle
    used: set[int]
    mean: Tensor
    stages: Iterator[None]
    age: int = 0
    is_done: bool = False

    def advance(self) -> None:
        self.is_done = next(self.stages, self) is self

    def finish(self) -> None:
        while not self.is_done:
            self.advance()


class Reductions:
    """The queue of bundles that are being reduced. See Note [One launch order].

    Without `overlaps`, each reduction finishes in `start`, with the same result. The work runs on a
    side stream, which on a CPU is a no-op.
    """

    def __init__(self, groups: Groups, overlaps: bool) -> None:
        self._groups, self._overlaps = groups, overlaps
        self._device: Any = torch.get_device_module(groups.device)
        self._stream = self._device.Stream()
        self._queue: deque[_Reduction] = deque()
        self._input: Tensor | None = None

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Run the block on the side stream, after all that the current stream has queued so far."""
        self._stream.wait_stream(self._device.current_stream())
        with self._device.stream(self._stream):
            yield

    def start(self, bundle: Bundle) -> None:
        """All ranks of the node call this together."""
        if self._groups.topology.ranks_per_node == 1:
            return  # The bundle has passed on each gradient as it came.
        with record_function("zpp::reduce_unit"):
            self._join()
            self._input, used = bundle.pack()
            with self._aside():
                mean = self._groups.empty((bundle.row_size,), self._input.dtype)
                stages = bundle.link.reduce_in_stages(mean, self._input)
                self._queue.append(reduction := _Reduction(bundle, used, mean, stages))
                reduction.advance() if self._overlaps else reduction.finish()
                self._deliver_done()

    def advance(self, *, at_once: bool = False) -> None:
        """Call it after each vote. A reduction is sent between nodes one vote after its start.

        With `at_once` it is sent now. That suits a forecast, in which no vote follows that could
        queue behind the gradients.
        """
        if not self._queue:
            return
        with self._aside():
            for reduction in self._queue:
                reduction.age += at_once and reduction.age == 0
                if reduction.age == 1:
                    reduction.advance()
                reduction.age += 1
            while len(self._queue) > _IN_FLIGHT and self._queue[0].age > 1:
                self._queue[0].finish()
                self._deliver_done()

    def finish(self) -> None:
        """Deliver every gradient to the exchange, and make the current stream wait for that."""
        self.advance()
        with self._aside():
            while self._queue:
                self._queue[0].finish()
                self._deliver_done()
        self._join()

    def _deliver_done(self) -> None:
        while self._queue and self._queue[0].is_done:
            reduction = self._queue.popleft()
            reduction.bundle.deliver(reduction.mean, reduction.used)

    def _join(self) -> None:
        """Make the current stream wait for ours, and only then let it reuse the packed input."""
        self._device.current_stream().wait_stream(self._stream)
        self._input = None
