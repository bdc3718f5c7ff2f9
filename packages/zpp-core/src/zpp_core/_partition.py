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
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from zpp_core._buckets import Cut, cuts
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


@dataclass(frozen=True)
class Bucket:
    """One chunk of every node's row. `exact` buckets hold small tensors, which stay in fp32.

    The extra bytes are the room that a quantized chunk's message has after its blocks: for the
    gains of a gradient's rows and columns, and for weight differences in the `rot` formats.
    """

    row_start: int
    chunk_size: int
    exact: bool
    tensors: tuple[int, ...]
    pieces: tuple[Piece, ...]
    gradient_extra_bytes: int = 0
    weight_extra_bytes: int = 0

    @property
    def in_row(self) -> slice:
        return slice(self.row_start, self.row_start + self.chunk_size)


class Partition:
    """One rank's view of how tensors of `shapes` are split. See Note [Rows and buckets].

    Buckets follow the order of `shapes`, with the small tensors last.
    """

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        topology: Topology,
        *,
        block_size: int = 128,
        bucket_elements: int | None = None,
    ) -> None:
        if block_size < 1:
            raise ValueError(f"block_size is {block_size}; it must be at least 1")
        self.shapes = tuple(tuple(shape) for shape in shapes)
        if any(size < 0 for shape in self.shapes for size in shape):
            raise ValueError(f"shapes are {self.shapes}; no size may be negative")
        self.topology = topology
        self.block_size = block_size
        self.shards = tuple(self._shard(shape, topology.local_rank) for shape in self.shapes)
        buckets, self.row_size = [], 0
        for cut in cuts(self.shapes, topology, block_size, bucket_elements):
            buckets.append(self._bucket(cut, self.row_size))
            self.row_size += cut.chunk_size
        self.buckets = tuple(buckets)

    def _shard(self, shape: tuple[int, ...], local_rank: int) -> slice:
        rows, row_size = (shape[0] if shape else 1), math.prod(shape[1:])
        step = -(-rows // self.topology.ranks_per_node)
        start, stop = min(rows, step * local_rank), min(rows, step * (local_rank + 1))
        return slice(start * row_size, stop * row_size)

    def _bucket(self, cut: Cut, row_start: int) -> Bucket:
        pieces = []
        for slot in cut.slots:
            shard = self.shards[slot.tensor]
            for node in range(cut.nodes):
                chunk_start = cut.start + node * cut.chunk_size
                low = max(slot.start, chunk_start)
                high = min(slot.start + shard.stop - shard.start, chunk_start + cut.chunk_size)
                if low < high:
                    in_row = row_start + low - chunk_start
                    pieces.append(Piece(slot.tensor, node, low - slot.start, in_row, high - low))
        tensors = tuple(slot.tensor for slot in cut.slots)
        extras = map(cut.extra_bytes, (gradient_extra_bytes, weight_extra_bytes))
        return Bucket(row_start, cut.chunk_size, cut.exact, tensors, tuple(pieces), *extras)
