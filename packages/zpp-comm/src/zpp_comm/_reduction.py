"""Gradients, on their way from every node to the node that owns them.

Note [Fixed order]
A collective carries no name: the k-th one on this node meets the k-th one on every other. Nodes may
finish their buckets in different orders, so buckets always leave in the partition's order, and one
that is not ready holds back those behind it.

Note [Late gradients]
To overlap with the last backward, a bucket leaves once each of its tensors has had as many
gradients as in any earlier step's last backward. That is a forecast. If another gradient comes, the
bucket is *stale*: all nodes learn of it before anything is summed, and send it again. So overlap
never changes a result. Its price is that all messages are held until the step. While no rank has a
forecast, nothing can be stale, so a few buckets at a time are sent and summed.

Note [Same place]
NCCL needs one order of launches over all groups, the user's too. So whatever a node has run, it has
sent the same buckets as the others when its last backward ends: all buckets before the first *late*
one. A bucket is late in all later steps once any rank has had a gradient for it between the end of
the last backward and the step.
"""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence, Set

import torch
from torch import Tensor

from zpp_comm._downloads import Downloads
from zpp_comm._gradient_messages import GradientMessages, Incoming
from zpp_comm._groups import Groups
from zpp_comm._transfer import Meter, drain
from zpp_core import Partition

# Enough to keep the link busy. The step's scratch memory is that of this many buckets.
BUCKETS_IN_FLIGHT = 4
# Flags for a bucket. Ranks combine them by taking the maximum, so `_STALE` wins over `_LATE`.
_LATE, _STALE = 1, 2


class Reduction:
    """Sums gradients in fp32, in one row for each node. After `finish`, our row is their mean.

    That mean is weighted by `shares`, which has a number for each node.
    """

    def __init__(
        self, partition: Partition, groups: Groups, meter: Meter, format: str, device: torch.device
    ) -> None:
        self._partition, self.shares = partition, partition.topology.shares
        self._nodes = partition.topology.nodes
        sizes = partition.row_sizes
        self._rows = torch.zeros(sum(sizes), dtype=torch.float32, device=device).split(sizes)
        self.own_row: Tensor = self._rows[partition.topology.node]
        self._places: defaultdict[int, list[tuple[slice, Tensor]]] = defaultdict(list)
        self._buckets_of: defaultdict[int, list[int]] = defaultdict(list)
        for index, bucket in enumerate(partition.buckets):
            for piece in bucket.pieces:
                place = self._rows[piece.node][piece.in_row]
                self._places[piece.tensor].append((piece.in_shard, place))
            for tensor in bucket.tensors:
                self._buckets_of[tensor].append(index)
        self._wires = [
            GradientMessages(partition, bucket, groups, meter, format)
            for bucket in partition.buckets
        ]
        self._left_out: Set[int] = set()
        self.applied_steps = 0
        self._in_flight: list[Incoming | None] = []
        # Not at exit: after an exception, the other nodes may never send the same buckets.
        weakref.finalize(self, drain, self._in_flight).atexit = False
        self._marks = [0] * len(self._wires)
        self._first_late, self._has_ended = len(self._wires), False
        self._downloads = Downloads()
        self._forecast: Counter[int] | None = None
        self._arrivals: Counter[int] | None = None
        # Tensors whose rows have been written in this step. The others keep old values until their
        # first gradient overwrites them or `_send` zeroes them, which saves a pass.
        self._begun: set[int] = set()

    def add(self, tensor: int, gradient: Tensor) -> None:
        is_first = tensor not in self._begun
        self._begun.add(tensor)
        # Only a single node offloads its gradients to the host.
        if self.own_row.is_cpu and not gradient.is_cpu:
            self._downloads.start(tensor, gradient, functools.partial(self._add, tensor, is_first))
        else:
            self._add(tensor, is_first, gradient.to(self.own_row.device))
        for index in self._buckets_of[tensor]:
            self._marks[index] |= _STALE * (index < len(self._in_flight)) | _LATE * self._has_ended
        if self._arrivals is not None and not self._has_ended:
            self._arrivals[tensor] += 1
            while self._next_is_ready():
                self._in_flight.append(self._send(len(self._in_flight)))

    @property
    def has_begun(self) -> bool:
        return bool(self._in_flight)

    @property
    def has_forecast(self) -> bool:
        return self._forecast is not None

    @property
    def is_in_last_backward(self) -> bool:
        return self._arrivals is not None and not self._has_ended

    def leave_out(self, tensors: Set[int]) -> None:
        """Note that `tensors` get no more gradients, so that no bucket waits for them."""
        self._left_out = tensors

    def begin_last_backward(self) -> None:
        self._arrivals, self._has_ended = Counter(), False

    def end_last_backward(self, *, may_be_stale: bool) -> None:
        """See Note [Same place]."""
        if self._arrivals is not None:
            self._has_ended = True
            while may_be_stale and len(self._in_flight) < self._first_late:
                self._in_flight.append(self._send(len(self._in_flight)))

    def flush(self, *, may_be_stale: bool = True) -> list[int]:
        """Send every bucket that has not left, and return this rank's marks for `finish`."""
        if self._arrivals is not None:
            self._forecast = (self._forecast or Counter()) | self._arrivals
            self._arrivals = None
        self._downloads.finish()
        for index in range(len(self._in_flight), len(self._wires)):
            if not may_be_stale and (oldest := index - BUCKETS_IN_FLIGHT) >= 0:
                self._sum(oldest)
            self._in_flight.append(self._send(index))
        return self._marks

    def finish(self, marks: Sequence[int]) -> None:
        """Send stale buckets again, and sum what has come. Each mark is the largest of any rank."""
        for index, mark in enumerate(marks):
            if mark & _LATE:
                self._first_late = min(self._first_late, index)
            if mark & _STALE:
                if (sent := self._in_flight[index]) is not None:
                    sent.transfer.wait()
                self._in_flight[index] = self._send(index)
        for index in range(len(self._in_flight)):
            self._sum(index)
            if self._nodes == 1:
                self._wires[index].round_alone(self._own_chunk(index), self._stream(index))
        self._in_flight.clear()
        self._marks, self._has_ended = [0] * len(self._wires), False

    def clear(self) -> None:
        """Forget all gradients. What has left cannot be called back, so it becomes stale."""
        self._begun.clear()
        self._downloads.clear()
        self._marks = [_STALE * (index < len(self._in_flight)) for index in range(len(self._wires))]
        self._arrivals, self._has_ended = None, False

    def _add(self, tensor: int, is_first: bool, gradient: Tensor) -> None:
        for in_shard, target in self._places[tensor]:
            (target.copy_ if is_first else target.add_)(gradient[in_shard])

    def _sum(self, index: int) -> None:
        if (sent := self._in_flight[index]) is not None:
            self._wires[index].average(sent, self._own_chunk(index), self.shares)
            self._in_flight[index] = None

    def _next_is_ready(self) -> bool:
        index, forecast, arrivals = len(self._in_flight), self._forecast, self._arrivals
        if forecast is None or arrivals is None or index >= self._first_late:
            return False
        tensors = self._partition.buckets[index].tensors
        return all(arrivals[t] >= forecast[t] or t in self._left_out for t in tensors)

    def _send(self, index: int) -> Incoming | None:
        bucket = self._partition.buckets[index]
        if all(tensor in self._left_out for tensor in bucket.tensors):
            return None
        for tensor in set(bucket.tensors) - self._begun:
            self._begun.add(tensor)
            for _, target in self._places[tensor]:
                target.zero_()
        if self._nodes == 1:
            return None
        rows = [row[chunk.in_row] for row, chunk in zip(self._rows, bucket.chunks, strict=True)]
        return self._wires[index].send(rows, self._stream(index))

    def _own_chunk(self, index: int) -> Tensor:
        return self.own_row[self._partition.buckets[index].in_row]

    def _stream(self, index: int) -> int:
        """A distinct seed for every step and bucket, so that rounding errors do not add up."""
        return self.applied_steps * len(self._wires) + index
