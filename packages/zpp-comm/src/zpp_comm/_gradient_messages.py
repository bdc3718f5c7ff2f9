"""The messages that bring one bucket of every node's gradients, or changes, to its owners."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zpp_comm._groups import Groups
from zpp_comm._link import over_link
from zpp_comm._messages import (
    Balanced,
    Encoding,
    Pieces,
    Wire,
    block_bytes,
    matrix_columns,
    new_messages,
    unbiased,
)
from zpp_comm._transfer import Meter, Transfer
from zpp_core import Bucket, Partition
from zpp_core._buckets import Load
from zpp_core._parcels import Parcel, parcels


class Incoming(NamedTuple):
    """A bucket in flight. `messages` has, by sender, the gradients of what this rank owns."""

    stream: int
    messages: dict[int, Tensor]
    transfer: Transfer


class GradientMessages:
    """Sends and averages one bucket.

    A *chunk* is the part of the bucket that one node owns, in fp32 and on the groups' device.
    """

    def __init__(
        self, partition: Partition, bucket: Bucket, groups: Groups, meter: Meter, format: str
    ) -> None:
        self._bucket, self._groups, self._meter = bucket, groups, meter
        self._topology = topology = partition.topology
        is_exact = bucket.exact or format == "exact"
        self._encoding = None if is_exact else unbiased(format, partition.block_size)
        self._own, self._ours, self._theirs = parcels(partition, bucket)
        every = {self._own, *self._ours.values(), *self._theirs.values()}
        self._wires = {parcel: self._wire(parcel, partition.shapes) for parcel in every}
        self._node_bytes = sum(
            self._bytes(load) for node, load in enumerate(bucket.loads) if node != topology.node
        )

    def send(self, chunks: Sequence[Tensor], stream: int) -> Incoming:
        """Start sending each other node the chunk that it owns. `stream` seeds the rounding."""
        outgoing, incoming = (
            new_messages([self._bytes(each.load) for each in side.values()], self._groups.empty)
            for side in (self._theirs, self._ours)
        )
        for message, parcel in zip(outgoing, self._theirs.values(), strict=True):
            values = chunk = chunks[parcel.node]
            if not parcel.is_chunk:
                values = self._groups.empty((parcel.load.size,), torch.float32).zero_()
                for in_values, in_chunk in self._pairs(parcel, values, chunk):
                    in_values.copy_(in_chunk)
            self._seeded(parcel, self._topology.node, stream).write(message, values, torch.float32)
        sends = dict(zip(self._theirs, outgoing, strict=True))
        receives = dict(zip(self._ours, incoming, strict=True))
        sent = over_link(self._groups, sends, receives, self._meter, "gradient", self._node_bytes)
        return Incoming(stream, receives, sent)

    def average(self, incoming: Incoming, own: Tensor, shares: Sequence[float]) -> None:
        """Turn this node's `own` chunk into the mean over nodes, weighted by their `shares`."""
        incoming.transfer.wait()
        # With equal shares each factor is 1, and messages are added as they are decoded.
        largest = max(shares)
        factors = [share / largest for share in shares]
        if (factor := factors[self._topology.node]) != 1:
            own.mul_(factor)
        for peer, message in incoming.messages.items():
            parcel, sender = self._ours[peer], self._topology.node_of(peer)
            wire = self._seeded(parcel, sender, incoming.stream)
            if parcel.is_chunk and factors[sender] == 1:
                wire.read(message, own, torch.float32, add=True)
                continue
            values = self._groups.empty((parcel.load.size,), torch.float32)
            wire.read(message, values, torch.float32)
            for in_values, in_chunk in self._pairs(parcel, values, own):
                in_chunk.add_(in_values, alpha=factors[sender])
        incoming.messages.clear()
        own.div_(sum(factors))

    def round_alone(self, own: Tensor, stream: int) -> None:
        """Quantize and decode `own` in place, so that a format has an effect even on one node."""
        if self._encoding is not None:
            wire, nbytes = self._wires[self._own].for_stream(stream), self._bytes(self._own.load)
            wire.write(message := own.new_empty(nbytes, dtype=torch.uint8), own, torch.float32)
            wire.read(message, own, torch.float32)

    def _pairs(self, parcel: Parcel, values: Tensor, chunk: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each piece's place in the parcel's `values`, and in the chunk."""
        first = self._bucket.chunks[parcel.node].row_start
        return [
            (
                values.narrow(0, start, piece.size),
                chunk.narrow(0, piece.row_start - first, piece.size),
            )
            for piece, start in parcel.starts.items()
        ]

    def _seeded(self, parcel: Parcel, sender: int, stream: int) -> Wire:
        pair = sender * self._topology.nodes + parcel.node
        return self._wires[parcel].for_stream(stream).for_stream(pair)

    def _wire(self, parcel: Parcel, shapes: Sequence[Sequence[int]]) -> Wire:
        if self._encoding is None:
            return Encoding()
        places = (
            (start, piece.size, matrix_columns(shapes[piece.tensor]), piece.shard_start)
            for piece, start in parcel.starts.items()
        )
        return Balanced(self._encoding, Pieces(places))

    def _bytes(self, load: Load) -> int:
        if self._encoding is None:
            return load.size * torch.float32.itemsize
        return block_bytes(self._encoding, load.size) + load.gradient_extra_bytes
