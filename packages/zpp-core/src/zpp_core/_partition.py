"""Who owns which range of which tensor, and the buckets in which ranges travel.

Note [Rows and buckets]
A node splits each tensor along dimension 0 into one *shard* per local rank, as FSDP2 does. The
ranks that hold the same shard, one on each node, then split the duty of updating it. They lay their
shards end to end, cut that line into *buckets*, and cut each bucket into one equal chunk per node.
A node's chunks, end to end, are its *row*::

    line     | tensor 0      | tensor 1                  | tensor 2 |pad|
    buckets  | node 0      | node 1      | node 0        | node 1       |

Each shard starts on a block boundary, so no block spans two tensors. Each takes the room of the
node's largest shard of that tensor, so all ranks have the same buckets. What a node owns of one
shard is contiguous in its row, even where the shard spans buckets.

A *whole* tensor is never cut: one node owns all of its shards, and can bring them together without
the link. Such tensors have buckets of their own, whose chunks differ in size and may be empty.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zpp_core._buckets import Cut, WholeCut, cuts
from zpp_core._gains import gradient_extra_bytes, weight_extra_bytes
from zpp_core._topology import Topology


@dataclass(frozen=True)
class Piece:
    """`size` elements of a flattened shard, and their place in the row of the node owning them."""

    tensor: int
    node: int
    shard_start: int
    row_start: int
    size: int

    @property
    def in_shard(self) -> slice:
        return slice(self.shard_start, self.shard_start + self.size)

    @property
    def in_row(self) -> slice:
        return slice(self.row_start, self.row_start + self.size)


class Chunk(NamedTuple):
    """One node's part of a bucket.

    The extra bytes are the room that a quantized chunk's message has after its blocks: for the
    gains of a gradient's rows and columns, and for weight differences in the `rot` formats.
    """

    row_start: int
    size: int
    gradient_extra_bytes: int
    weight_extra_bytes: int

    @property
    def in_row(self) -> slice:
        return slice(self.row_start, self.row_start + self.size)


@dataclass(frozen=True)
class Bucket:
    """One chunk of every node's row. `exact` buckets hold small tensors, which stay in fp32.

    `chunks` has each node's. The start, the size and the extra bytes are those of this node's.
    """

    row_start: int
    chunk_size: int
    exact: bool
    tensors: tuple[int, ...]
    pieces: tuple[Piece, ...]
    gradient_extra_bytes: int = 0
    weight_extra_bytes: int = 0
    chunks: tuple[Chunk, ...] = ()

    @property
    def in_row(self) -> slice:
        return slice(self.row_start, self.row_start + self.chunk_size)


class Partition:
    """One rank's view of how tensors of `shapes` are split. See Note [Rows and buckets].

    Buckets follow the order of `shapes`, with the small tensors last. `whole` has the indices of
    the tensors that each have one node as their owner, and `owners` then names that node.
    """

    _unsplit: frozenset[int] = frozenset()

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        topology: Topology,
        *,
        block_size: int = 128,
        bucket_elements: int | None = None,
        whole: Collection[int] = (),
    ) -> None:
        if block_size < 1:
            raise ValueError(f"block_size is {block_size}; it must be at least 1")
        self.shapes = tuple(tuple(shape) for shape in shapes)
        if any(size < 0 for shape in self.shapes for size in shape):
            raise ValueError(f"shapes are {self.shapes}; no size may be negative")
        if unknown := set(whole).difference(range(len(self.shapes))):
            raise ValueError(f"whole has {min(unknown)}, but there are {len(self.shapes)} shapes")
        self.topology = topology
        self.block_size = block_size
        self.shards = tuple(self._shard(shape, topology.local_rank) for shape in self.shapes)
        buckets, self.row_sizes = [], (0,) * topology.nodes
        self.owners: dict[int, int] = {}
        for cut in cuts(
            self.shapes, topology, block_size, bucket_elements, set(whole), self._unsplit
        ):
            if isinstance(cut, WholeCut):
                self.owners.update((slot.tensor, cut.owner(slot)) for slot in cut.slots)
            buckets.append(self._bucket(cut, self.row_sizes))
            self.row_sizes = tuple(chunk.in_row.stop for chunk in buckets[-1].chunks)
        self.buckets = tuple(sorted(buckets, key=lambda bucket: (bucket.exact, bucket.tensors[-1])))
        self.row_size = self.row_sizes[topology.node]

    def _shard(self, shape: tuple[int, ...], local_rank: int) -> slice:
        rows, row_size = (shape[0] if shape else 1), math.prod(shape[1:])
        step = -(-rows // self.topology.ranks_per_node)
        start, stop = min(rows, step * local_rank), min(rows, step * (local_rank + 1))
        return slice(start * row_size, stop * row_size)

    def _bucket(self, cut: Cut | WholeCut, row_starts: Sequence[int]) -> Bucket:
        pieces, spans = [], [cut.chunk(node) for node in range(self.topology.nodes)]
        for slot in cut.slots:
            shard = self.shards[slot.tensor]
            for node, span in enumerate(spans):
                low = max(slot.start, span.start)
                high = min(slot.start + shard.stop - shard.start, span.stop)
                if low < high:
                    in_row = row_starts[node] + low - span.start
                    pieces.append(Piece(slot.tensor, node, low - slot.start, in_row, high - low))
        tensors = tuple(sorted(slot.tensor for slot in cut.slots))
        extras = map(cut.extra_bytes, (gradient_extra_bytes, weight_extra_bytes))
        chunks = tuple(map(Chunk, row_starts, map(len, spans), *extras))
        own = chunks[self.topology.node]
        return Bucket(own.row_start, own.size, cut.exact, tensors, tuple(pieces), *own[2:4], chunks)
