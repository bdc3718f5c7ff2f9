"""Cutting the line of all shards into buckets. See Note [Rows and buckets].

This is the same on every rank, and takes a time that does not grow with the nodes.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from zpp_core._gains import matrix_columns
from zpp_core._topology import Topology

# Below this size a tensor is mostly padding and scales, so it travels exact.
SMALL_ELEMENTS = 1024
# Enough buckets to keep the link busy during backward, each large enough to repay its latency.
_BUCKET_COUNT = 16
_MIN_BUCKET_ELEMENTS = 1 << 19
_MAX_BUCKET_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Slot:
    """The room of a tensor's shard in the line."""

    tensor: int
    columns: int
    start: int
    stop: int


@dataclass(frozen=True)
class Cut:
    """A bucket: a chunk for each node from `start` in the line, and the slots that it touches."""

    start: int
    chunk_size: int
    nodes: int
    exact: bool
    slots: Sequence[Slot]

    def extra_bytes(self, of_piece: Callable[[int, int], int]) -> int:
        """Of the chunk that needs the most. All messages of a bucket have one size."""
        totals: Counter[int] = Counter()
        for slot in () if self.exact else self.slots:
            low = max(slot.start - self.start, 0)
            high = min(slot.stop - self.start, self.nodes * self.chunk_size)
            first, last = low // self.chunk_size, (high - 1) // self.chunk_size
            # The chunks between the first and the last are alike, and have nothing else.
            for node in {first, min(first + 1, last), last}:
                size = min(high, (node + 1) * self.chunk_size) - max(low, node * self.chunk_size)
                totals[node] += of_piece(size, slot.columns)
        return max(totals.values(), default=0)


def cuts(
    shapes: Sequence[Sequence[int]],
    topology: Topology,
    block_size: int,
    bucket_elements: int | None,
) -> Iterator[Cut]:
    """In the order of `shapes`, with the small tensors last."""
    nodes = topology.nodes
    if bucket_elements is None:
        share = sum(map(math.prod, shapes)) // topology.ranks_per_node // _BUCKET_COUNT
        bucket_elements = min(max(share, _MIN_BUCKET_ELEMENTS), _MAX_BUCKET_ELEMENTS)
    elif bucket_elements < 1:
        raise ValueError(f"bucket_elements is {bucket_elements}; it must be at least 1")
    for exact, alignment in ((False, block_size), (True, 1)):
        slots, length = [], 0
        for tensor, shape in enumerate(shapes):
            room = _round_up(largest_shard(shape, topology.ranks_per_node), alignment)
            if room and travels_exact(shape) == exact:
                slots.append(Slot(tensor, matrix_columns(shape), length, length + room))
                length += room
        length = _round_up(length, nodes * alignment)
        step = _round_up(bucket_elements, nodes * alignment)
        for start in range(0, length, step):
            stop = min(start + step, length)
            first = bisect_right(slots, start, key=lambda slot: slot.stop)
            last = bisect_left(slots, stop, key=lambda slot: slot.start)
            yield Cut(start, (stop - start) // nodes, nodes, exact, slots[first:last])


def largest_shard(shape: Sequence[int], shards: int) -> int:
    return -(-(shape[0] if shape else 1) // shards) * math.prod(shape[1:])


def travels_exact(shape: Sequence[int]) -> bool:
    """Vectors, such as norm weights and biases, and other small tensors are never quantized."""
    is_vector = sum(size > 1 for size in shape) < 2
    return is_vector or math.prod(shape) < SMALL_ELEMENTS


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
