"""Gradients, on their way from every node to the node that owns them.

Note [Fixed order]
A collective carries no name: the k-th one on this node meets the k-th one on every other. Nodes may
finish their buckets in different orders, so buckets always leave in the partition's order, and one
that is not ready holds back those behind it.

Note [Late gradients]
To overlap with the last backward, a bucket leaves once each of its tensors has had as many
gradients as in any earlier step's last backward. That is a forecast. If another gradient comes, the
bucket is *stale*: all nodes learn of it before anything is summed, and send it again. So overlap
never changes a result.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._link import Link, wait
from zpp_comm._wire import QuantizedWire, wires_for
from zpp_core import Partition, Piece


class Reduction:
    """Sums gradients in fp32, in one row for each node. After `finish`, our row is their mean."""

    def __init__(self, partition: Partition, link: Link, format: str, device: torch.device) -> None:
        self._partition = partition
        self._link = link
        self._nodes, self._node = partition.topology.nodes, partition.topology.node
        self._peers = [node for node in range(self._nodes) if node != self._node]
        self._rows = torch.zeros(
            self._nodes, partition.row_size, dtype=torch.float32, device=device
        )
        self.own_row = self._rows[self._node]
        self._pieces: defaultdict[int, list[Piece]] = defaultdict(list)
        self._buckets_of: defaultdict[int, list[int]] = defaultdict(list)
        for index, bucket in enumerate(partition.buckets):
            for piece in bucket.pieces:
                self._pieces[piece.tensor].append(piece)
            for tensor in bucket.tensors:
                self._buckets_of[tensor].append(index)
        self._wires = wires_for(partition, format, torch.float32, rotate=True)
        self._messages = [
            torch.empty(2, len(self._peers), wire.nbytes, dtype=torch.uint8, device=device)
            for wire in self._wires
        ]
        self._step = 0
        self._in_flight: list[dist.Work | None] = []
        self._stale: set[int] = set()
        self._forecast: Counter[int] | None = None
        self._arrivals: Counter[int] | None = None
        self._is_zero = True

    def add(self, tensor: int, gradient: Tensor) -> None:
        self._is_zero = False
        for piece in self._pieces[tensor]:
            target = self._rows[piece.node, piece.in_row]
            target.add_(gradient[piece.in_shard], alpha=1 / self._nodes)
        self._stale.update(i for i in self._buckets_of[tensor] if i < len(self._in_flight))
        if self._arrivals is not None:
            self._arrivals[tensor] += 1
            while self._next_is_ready():
                self._in_flight.append(self._send(len(self._in_flight)))

    def begin_last_backward(self) -> None:
        self._arrivals = Counter()

    def flush(self) -> list[bool]:
        """Send every bucket that has not left, and say which are stale here."""
        if self._arrivals is not None:
            self._forecast = (self._forecast or Counter()) | self._arrivals
            self._arrivals = None
        while len(self._in_flight) < len(self._wires):
            self._in_flight.append(self._send(len(self._in_flight)))
        return [index in self._stale for index in range(len(self._wires))]

    def finish(self, stale: Sequence[bool]) -> None:
        """Send again the buckets that are `stale` on any node, and sum what has come."""
        for index, is_stale in enumerate(stale):
            if is_stale:
                wait(self._in_flight[index])
                self._in_flight[index] = self._send(index)
        self._is_zero = False
        for index, work in enumerate(self._in_flight):
            wait(work)
            self._receive(index)
        self._in_flight.clear()
        self._stale.clear()

    def count_applied_step(self) -> None:
        self._step += 1

    def clear(self) -> None:
        """Forget all gradients. What has left cannot be called back, so it becomes stale."""
        if not self._is_zero:
            self._rows.zero_()
            self._is_zero = True
        self._stale.update(range(len(self._in_flight)))
        self._arrivals = None

    def _next_is_ready(self) -> bool:
        index, forecast, arrivals = len(self._in_flight), self._forecast, self._arrivals
        if forecast is None or arrivals is None or index == len(self._wires):
            return False
        return all(arrivals[t] >= forecast[t] for t in self._partition.buckets[index].tensors)

    def _send(self, index: int) -> dist.Work | None:
        outgoing, incoming = self._messages[index]
        columns = self._partition.buckets[index].in_row
        for message, peer in zip(outgoing, self._peers, strict=True):
            seed = self._seed(index, self._node, peer)
            self._wires[index].write(message, self._rows[peer, columns], seed)
        return self._link.scatter("gradient_bytes", outgoing, incoming)

    def _receive(self, index: int) -> None:
        wire, total = self._wires[index], self.own_row[self._partition.buckets[index].in_row]
        for message, peer in zip(self._messages[index][1], self._peers, strict=True):
            wire.add_to(total, message, self._seed(index, peer, self._node))
        if not self._peers and isinstance(wire, QuantizedWire):
            # A lone node has nothing to send. Whoever names a format there wants to see its effect.
            message, seed = total.new_empty(wire.nbytes, dtype=torch.uint8), self._seed(index, 0, 0)
            wire.write(message, total, seed)
            wire.add_to(total.zero_(), message, seed)

    def _seed(self, index: int, sender: int, owner: int) -> int:
        """A different rotation for every message, so that rounding errors do not line up."""
        return (
            (self._step * len(self._wires) + index) * self._nodes + sender
        ) * self._nodes + owner
