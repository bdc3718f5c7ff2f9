"""Updated weights, on their way from the owner's masters to every node's copy.

Buckets fill in the order of backward, so they are published in reverse: what a forward needs first
arrives first.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set

import torch
from torch import Tensor

from zpp_comm._differences import Differences, RotatedDifferences
from zpp_comm._groups import Groups
from zpp_comm._messages import Encoding, block_bytes, matrix_columns
from zpp_comm._reduction import BUCKETS_IN_FLIGHT
from zpp_comm._transfer import Meter, Transfer, share
from zpp_core import Bucket, Partition, Piece

# A bucket, a message from each node, and their transfer.
_Sent = tuple[Bucket, Tensor, Transfer]


class Publication:
    """Messages are on the groups' device. `masters` and `copies` may be there or on the host."""

    def __init__(
        self,
        partition: Partition,
        groups: Groups,
        meter: Meter,
        encoding: Encoding,
        dtype: torch.dtype,
        masters: Tensor,
        copies: Mapping[int, Tensor],
    ) -> None:
        self._groups, self._meter, self._masters, self._copies = groups, meter, masters, copies
        self._encoding, self._dtype = encoding, dtype
        self._node, self._nodes = partition.topology.node, partition.topology.nodes
        self.buckets = list(reversed(partition.buckets))
        self._places = {
            piece: place
            for bucket in self.buckets
            if not self._is_exact(bucket)
            for piece, place in self._lay_out(bucket, partition.shapes)
        }
        self._unsent: deque[Bucket] = deque()
        self._unread: deque[_Sent] = deque()
        self._updated: set[int] = set()
        self._changed: Sequence[bool] = ()
        self._step, self._holds_all = 0, False
        # The other nodes may still need our messages when this job, or the process, ends.
        weakref.finalize(self, _drain, self._unread)

    @property
    def is_complete(self) -> bool:
        return not (self._unsent or self._unread)

    def leave_out(self, tensors: Set[int]) -> None:
        """These never change again, and have no copy."""
        self.buckets = [bucket for bucket in self.buckets if not tensors >= set(bucket.tensors)]

    def begin(self, changed: Sequence[bool], step: int, *, holds_all: bool) -> None:
        """Without `holds_all`, the oldest messages are read to make room for new ones."""
        self._unsent, self._changed, self._holds_all = deque(self.buckets), changed, holds_all
        self._updated = {tensor for tensor, is_changed in enumerate(changed) if not is_changed}
        self._step = step

    def send(self, updated: Iterable[int]) -> None:
        """Every bucket whose turn has come and whose masters are all updated."""
        self._updated.update(updated)
        while self._unsent and self._updated.issuperset(self._unsent[0].tensors):
            if not self._holds_all and len(self._unread) == BUCKETS_IN_FLIGHT:
                self._read_oldest()
            bucket = self._unsent.popleft()
            if self._nodes == 1 and self._is_exact(bucket):
                self._copy(bucket, self._masters[None, bucket.in_row])
                continue
            messages = self._write(bucket)
            transfer = share(self._groups.cross, messages, self._meter, "weight")
            self._unread.append((bucket, messages, transfer))

    def receive(self, tensors: Collection[int] | None = None) -> None:
        """Bring the copies of `tensors`, by default all, up to date with what has been sent."""
        count, wanted = len(self._unread), set(tensors or ())
        while (
            tensors is not None and count and wanted.isdisjoint(self._unread[count - 1][0].tensors)
        ):
            count -= 1
        for _ in range(count):
            self._read_oldest()

    def _is_exact(self, bucket: Bucket) -> bool:
        return bucket.exact or self._encoding.is_exact

    def _pieces(self, bucket: Bucket) -> list[Piece]:
        return [piece for piece in bucket.pieces if self._changed[piece.tensor]]

    def _write(self, bucket: Bucket) -> Tensor:
        if self._is_exact(bucket):
            # Small tensors travel in fp32, and other exact ones in the dtype of the copy.
            dtype = torch.float32 if bucket.exact else self._dtype
            rows = self._groups.empty((self._nodes, bucket.chunk_size), dtype)
            rows[self._node].copy_(self._masters[bucket.in_row])
            return rows
        nbytes = self._encoding.message_bytes(bucket.chunk_size, torch.float32)
        if self._encoding.rotates:
            nbytes = block_bytes(self._encoding, bucket.chunk_size) + bucket.weight_extra_bytes
        messages = self._groups.empty((self._nodes, nbytes), torch.uint8)
        messages[self._node].zero_()  # The gaps are sent too.
        for piece in self._pieces(bucket):
            if piece.node == self._node:
                (differences, place), masters = self._places[piece], self._masters[piece.in_row]
                message = messages[piece.node, place]
                differences.write(message, masters, self._copy_of(piece), self._stream(piece))
        return messages

    def _read_oldest(self) -> None:
        bucket, messages, transfer = self._unread[0]
        transfer.wait()
        self._unread.popleft()
        if self._is_exact(bucket):
            self._copy(bucket, messages)
            return
        for piece in self._pieces(bucket):
            differences, place = self._places[piece]
            differences.add(messages[piece.node, place], self._copy_of(piece), self._stream(piece))

    def _copy(self, bucket: Bucket, rows: Tensor) -> None:
        for piece in self._pieces(bucket):
            values = rows[piece.node].narrow(0, piece.row_start - bucket.row_start, piece.size)
            self._copy_of(piece).copy_(values)

    def _copy_of(self, piece: Piece) -> Tensor:
        return self._copies[piece.tensor][piece.in_shard]

    def _stream(self, piece: Piece) -> int:
        return (self._step * len(self._masters) + piece.row_start) * self._nodes + piece.node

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


def _drain(unread: Iterable[_Sent]) -> None:
    with contextlib.suppress(RuntimeError):  # A node that has ended needs nothing more.
        for *_, transfer in unread:
            transfer.wait()
