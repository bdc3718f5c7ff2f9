"""The messages that bring one bucket of every node's copy up to date with its owners' masters."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zpp_comm._differences import Differences, RotatedDifferences
from zpp_comm._groups import Groups
from zpp_comm._messages import (
    Encoding,
    always_rotates,
    block_bytes,
    matrix_columns,
    new_messages,
)
from zpp_comm._transfer import Meter, Transfer, share
from zpp_core import Bucket, Partition, Piece


class Sent(NamedTuple):
    """A bucket on its way: the pieces that have changed, and a message from each node."""

    bucket: Bucket
    pieces: Sequence[Piece]
    step: int
    messages: Sequence[Tensor]
    transfer: Transfer


class WeightMessages:
    """Messages are on the groups' device. `masters` and `copies` may be there or on the host.

    `masters` is this node's row, and `copies` are flat shards of `dtype`, by tensor.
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
        self._dtype, self._longest_row = dtype, max(partition.row_sizes)
        self._node, self._nodes = partition.topology.node, partition.topology.nodes
        self._places = {
            piece: place
            for bucket in partition.buckets
            if not self._is_exact(bucket)
            for piece, place in self._lay_out(bucket, partition.shapes)
        }

    def send(self, bucket: Bucket, changed: Sequence[bool], step: int) -> Sent:
        """`changed` has a flag for each tensor. `step` seeds the rotations."""
        pieces = [piece for piece in bucket.pieces if changed[piece.tensor]]
        if not self._is_exact(bucket):
            messages = self._differences(bucket, pieces, step)
        elif self._nodes == 1:
            messages = [self._masters[bucket.in_row]]
        else:
            # Small tensors travel in fp32, and other exact ones in the dtype of the copy.
            dtype, sizes = torch.float32 if bucket.exact else self._dtype, bucket.chunks
            nbytes = [chunk.size * dtype.itemsize for chunk in sizes]
            messages = [each.view(dtype) for each in new_messages(nbytes, self._groups.empty)]
            messages[self._node].copy_(self._masters[bucket.in_row])
        transfer = share(self._groups.cross, messages, self._meter, "weight")
        return Sent(bucket, pieces, step, messages, transfer)

    def read(self, sent: Sent) -> None:
        """Update the copies, once `sent.transfer` has been waited for."""
        for piece in sent.pieces:
            message, copy = sent.messages[piece.node], self._copy_of(piece)
            if self._is_exact(sent.bucket):
                start = piece.row_start - sent.bucket.chunks[piece.node].row_start
                copy.copy_(message.narrow(0, start, piece.size))
            else:
                differences, place = self._places[piece]
                differences.add(message[place], copy, self._stream(piece, sent.step))

    def _is_exact(self, bucket: Bucket) -> bool:
        return bucket.exact or self._encoding.is_exact

    def _differences(self, bucket: Bucket, pieces: Sequence[Piece], step: int) -> Sequence[Tensor]:
        encoding = self._encoding
        nbytes = [
            block_bytes(encoding, chunk.size) + chunk.weight_extra_bytes
            if encoding.rotates
            else encoding.message_bytes(chunk.size, torch.float32)
            for chunk in bucket.chunks
        ]
        messages = new_messages(nbytes, self._groups.empty)
        messages[self._node].zero_()  # The gaps are sent too.
        for piece in pieces:
            if piece.node == self._node:
                (differences, place), masters = self._places[piece], self._masters[piece.in_row]
                message = messages[piece.node][place]
                differences.write(message, masters, self._copy_of(piece), self._stream(piece, step))
        return messages

    def _copy_of(self, piece: Piece) -> Tensor:
        return self._copies[piece.tensor][piece.in_shard]

    def _stream(self, piece: Piece, step: int) -> int:
        return (step * self._longest_row + piece.row_start) * self._nodes + piece.node

    def _lay_out(
        self, bucket: Bucket, shapes: Sequence[Sequence[int]]
    ) -> Iterator[tuple[Piece, tuple[Differences, slice]]]:
        """Each piece has its own part of a message, so it is decoded straight into its copy."""
        encoding, allocate, ends = self._encoding, self._groups.empty, [0] * self._nodes
        for piece in bucket.pieces:
            differences: Differences
            if encoding.rotates:
                matrix = matrix_columns(shapes[piece.tensor]), piece.shard_start
                differences = RotatedDifferences(encoding, piece.size, allocate, *matrix)
            else:
                differences = Differences(encoding, piece.size, allocate)
            start, ends[piece.node] = ends[piece.node], ends[piece.node] + differences.message_bytes
            yield piece, (differences, slice(start, ends[piece.node]))
