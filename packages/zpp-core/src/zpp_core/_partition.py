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
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from zpp_core._topology import Topology

# Below this size a tensor is mostly padding and scales, so it travels exact.
SMALL_ELEMENTS = 1024
# Enough buckets to keep the link busy during backward, each large enough to repay its latency.
_BUCKET_COUNT = 16
_MIN_BUCKET_ELEMENTS = 1 << 19
_MAX_BUCKET_ELEMENTS = 1 << 24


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
    """One chunk of every node's row. `exact` buckets hold small tensors, which stay in fp32."""

    row_start: int
    chunk_size: int
    exact: bool
    tensors: tuple[int, ...]
    pieces: tuple[Piece, ...]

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
        if bucket_elements is not None and bucket_elements < 1:
            raise ValueError(f"bucket_elements is {bucket_elements}; it must be at least 1")
        self.shapes = tuple(tuple(shape) for shape in shapes)
        if any(size < 0 for shape in self.shapes for size in shape):
            raise ValueError(f"shapes are {self.shapes}; no size may be negative")
        self.topology = topology
        self.block_size = block_size
        self.shards = tuple(self._shard(shape, topology.local_rank) for shape in self.shapes)
        if bucket_elements is None:
            share = sum(map(math.prod, self.shapes)) // topology.ranks_per_node // _BUCKET_COUNT
            bucket_elements = min(max(share, _MIN_BUCKET_ELEMENTS), _MAX_BUCKET_ELEMENTS)
        large = tuple(self._cut(bucket_elements, row_start=0, exact=False))
        row_start = sum(bucket.chunk_size for bucket in large)
        self.buckets = (*large, *self._cut(bucket_elements, row_start, exact=True))
        self.row_size = sum(bucket.chunk_size for bucket in self.buckets)

    def _shard(self, shape: tuple[int, ...], local_rank: int) -> slice:
        rows, row_size = (shape[0] if shape else 1), math.prod(shape[1:])
        step = -(-rows // self.topology.ranks_per_node)
        start, stop = min(rows, step * local_rank), min(rows, step * (local_rank + 1))
        return slice(start * row_size, stop * row_size)

    def _cut(self, bucket_elements: int, row_start: int, *, exact: bool) -> Iterator[Bucket]:
        alignment = 1 if exact else self.block_size
        nodes = self.topology.nodes
        slots: list[tuple[int, int, int]] = []
        length = 0
        for tensor, shape in enumerate(self.shapes):
            if travels_exact(shape) == exact:
                room = _round_up(self._shard(shape, 0).stop, alignment)
                slots.append((tensor, length, length + room))
                length += room
        length = _round_up(length, nodes * alignment)
        step = _round_up(bucket_elements, nodes * alignment)
        for start in range(0, length, step):
            stop = min(start + step, length)
            chunk_size = (stop - start) // nodes
            inside = [
                (tensor, low) for tensor, low, high in slots if max(low, start) < min(high, stop)
            ]
            pieces = []
            for tensor, slot_start in inside:
                data_stop = slot_start + self.shards[tensor].stop - self.shards[tensor].start
                for node in range(nodes):
                    chunk_start = start + node * chunk_size
                    low = max(slot_start, chunk_start)
                    high = min(data_stop, chunk_start + chunk_size)
                    if low < high:
                        in_row = row_start + low - chunk_start
                        pieces.append(Piece(tensor, node, low - slot_start, in_row, high - low))
            tensors = tuple(tensor for tensor, _ in inside)
            yield Bucket(row_start, chunk_size, exact, tensors, tuple(pieces))
            row_start += chunk_size


def travels_exact(shape: Sequence[int]) -> bool:
    """Vectors, such as norm weights and biases, and other small tensors are never quantized."""
    is_vector = sum(size > 1 for size in shape) < 2
    return is_vector or math.prod(shape) < SMALL_ELEMENTS


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
