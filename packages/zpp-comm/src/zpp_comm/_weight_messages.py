"""The messages that bring one bucket of every node's copy up to date with its owners' masters."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zpp_comm._differences import Differences, RotatedDifferences
from zpp_comm._groups import Groups
from zpp_comm._link import over_link
from zpp_comm._messages import (
    Encoding,
    always_rotates,
    block_bytes,
    matrix_columns,
    new_messages,
)
from zpp_comm._transfer import Meter, Transfer
from zpp_core import Bucket, Partition, Piece
from zpp_core._buckets import Load
from zpp_core._parcels import Parcel, parcels


class Sent(NamedTuple):
    """A bucket on its way: for each piece that has changed, its part of its owner's message."""

    bucket: Bucket
    parts: Mapping[Piece, Tensor]
    step: int
    transfer: Transfer


class WeightMessages:
    """Messages are on the groups' device. `masters` and `copies` may be there or on the host.

    `masters` is this node's row, and `copies` are flat shards of `dtype`, by tensor. Each piece has
    its own part of a message, so it is decoded straight into its copy, and in the same way by all
    ranks that hold it.
    """

    def __init__(
        self,
        partition: Partition,
        groups: Groups,
        meter: Meter,
        format: str,
        dtype: torch.dtype,
        masters: Tensor,
        copies: Mapping[int, Tensor],
    ) -> None:
        self._groups, self._meter, self._masters, self._copies = groups, meter, masters, copies
        rotates = always_rotates("weights", format, partition.block_size)
        # A seed of its own, so that differences and gradients never share their signs.
        self._encoding = Encoding(format, partition.block_size, seed=1 << 63 if rotates else None)
        self._dtype, self._seeds, self._buckets = dtype, partition.seeds, partition.buckets
        self._node, self._nodes = partition.topology.node, partition.topology.nodes
        self._parcels = [parcels(partition, bucket) for bucket in partition.buckets]
        self._differences = {
            piece: self._coder(piece, partition.shapes[piece.tensor])
            for bucket in partition.buckets
            if not self._is_exact(bucket)
            for piece in bucket.pieces
        }
        self._places = {
            parcel: self._lay_out(bucket, parcel)
            for bucket, (own, ours, theirs) in zip(self._buckets, self._parcels, strict=True)
            for parcel in {own, *ours.values(), *theirs.values()}
        }

    def send(self, index: int, changed: Sequence[bool], step: int) -> Sent:
        """Start sending bucket `index`. `changed` flags each tensor, and `step` seeds rotations."""
        bucket, (own, ours, theirs) = self._buckets[index], self._parcels[index]
        if self._nodes == 1 and self._is_exact(bucket):
            parts = {p: self._masters[p.in_row] for p in bucket.pieces if changed[p.tensor]}
            return Sent(bucket, parts, step, Transfer(self._groups.link, [], []))
        # On equal nodes, every other rank gets the very message that this one reads itself.
        every = list(dict.fromkeys((own, *ours.values(), *theirs.values())))
        nbytes = [self._bytes(bucket, parcel.load) for parcel in every]
        messages = dict(zip(every, new_messages(nbytes, self._groups.empty), strict=True))
        parts = {
            piece: part
            for parcel in (own, *theirs.values())
            for piece, part in self._parts(bucket, parcel, messages[parcel], changed).items()
        }
        self._write(bucket, own, messages[own], parts, step)
        for parcel in (parcel for parcel in ours.values() if parcel is not own):
            message = messages[parcel].zero_()
            for piece, part in self._parts(bucket, parcel, message, changed).items():
                part.copy_(parts[piece])
        sends, receives = ({peer: messages[p] for peer, p in s.items()} for s in (ours, theirs))
        node_bytes = (self._nodes - 1) * self._bytes(bucket, bucket.loads[self._node])
        transfer = over_link(self._groups, sends, receives, self._meter, "weight", node_bytes)
        return Sent(bucket, parts, step, transfer)

    def read(self, sent: Sent) -> None:
        """Update the copies, once `sent.transfer` has been waited for."""
        for piece, part in sent.parts.items():
            copy = self._copy_of(piece)
            if self._is_exact(sent.bucket):
                copy.copy_(part)
            else:
                self._differences[piece].add(part, copy, self._stream(piece, sent.step))

    def _write(
        self, bucket: Bucket, own: Parcel, message: Tensor, parts: Mapping[Piece, Tensor], step: int
    ) -> None:
        if self._is_exact(bucket) and own.is_chunk:
            message.view(self._exact_dtype(bucket)).copy_(self._masters[bucket.in_row])
            return
        message.zero_()  # The gaps are sent too.
        for piece in filter(parts.__contains__, own.starts):
            part, masters = parts[piece], self._masters[piece.in_row]
            if self._is_exact(bucket):
                part.copy_(masters)
            else:
                stream = self._stream(piece, step)
                self._differences[piece].write(part, masters, self._copy_of(piece), stream)

    def _parts(
        self, bucket: Bucket, parcel: Parcel, message: Tensor, changed: Sequence[bool]
    ) -> dict[Piece, Tensor]:
        if self._is_exact(bucket):
            message = message.view(self._exact_dtype(bucket))
        return {piece: message[at] for piece, at in self._places[parcel] if changed[piece.tensor]}

    def _is_exact(self, bucket: Bucket) -> bool:
        return bucket.exact or self._encoding.is_exact

    def _exact_dtype(self, bucket: Bucket) -> torch.dtype:
        """Small tensors travel in fp32, and other exact ones in the dtype of the copy."""
        return torch.float32 if bucket.exact else self._dtype

    def _bytes(self, bucket: Bucket, load: Load) -> int:
        if self._is_exact(bucket):
            return load.size * self._exact_dtype(bucket).itemsize
        if self._encoding.rotates:
            return block_bytes(self._encoding, load.size) + load.weight_extra_bytes
        return self._encoding.message_bytes(load.size, torch.float32)

    def _copy_of(self, piece: Piece) -> Tensor:
        return self._copies[piece.tensor][piece.in_shard]

    def _stream(self, piece: Piece, step: int) -> int:
        return (step * self._seeds + piece.seed) * self._nodes + piece.node

    def _coder(self, piece: Piece, shape: Sequence[int]) -> Differences:
        common = self._encoding, piece.size, self._groups.empty
        if self._encoding.rotates:
            return RotatedDifferences(*common, matrix_columns(shape), piece.shard_start)
        return Differences(*common)

    def _lay_out(self, bucket: Bucket, parcel: Parcel) -> list[tuple[Piece, slice]]:
        """Each piece's slice of a message, counted in values if exact, and otherwise in bytes."""
        if self._is_exact(bucket):
            return [(piece, slice(at, at + piece.size)) for piece, at in parcel.starts.items()]
        places, end = [], 0
        for piece in parcel.starts:
            start, end = end, end + self._differences[piece].message_bytes
            places.append((piece, slice(start, end)))
        return places
