"""Cutting the line of all shards into buckets. See Note [Rows and buckets].

This is the same on every rank. `zpp plan` needs it to be quick on thousands of nodes.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate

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
    """A bucket: an equal chunk for each node from `start` in the line, and the slots it touches."""

    start: int
    chunk_size: int
    nodes: int
    exact: bool
    slots: Sequence[Slot]

    def chunk(self, node: int) -> range:
        return range(self.start + node * self.chunk_size, self.start + (node + 1) * self.chunk_size)

    def extra_bytes(self, of_piece: Callable[[int, int], int]) -> list[int]:
        """For each node, those of the chunk that needs the most, so that messages have one size."""
        totals: Counter[int] = Counter()
        for slot in () if self.exact else self.slots:
            low = max(slot.start - self.start, 0)
            high = min(slot.stop - self.start, self.nodes * self.chunk_size)
            first, last = low // self.chunk_size, (high - 1) // self.chunk_size
            # The chunks between the first and the last are alike, and have nothing else.
            for node in {first, min(first + 1, last), last}:
                size = min(high, (node + 1) * self.chunk_size) - max(low, node * self.chunk_size)
                totals[node] += of_piece(size, slot.columns)
        return [max(totals.values(), default=0)] * self.nodes


@dataclass(frozen=True)
class WholeCut:
    """A bucket of whole tensors. It is a line of its own, with one node's slots after another's."""

    bounds: Sequence[int]
    exact: bool
    slots: Sequence[Slot]

    def chunk(self, node: int) -> range:
        return range(self.bounds[node], self.bounds[node + 1])

    def owner(self, slot: Slot) -> int:
        return bisect_right(self.bounds, slot.start) - 1

    def extra_bytes(self, of_piece: Callable[[int, int], int]) -> list[int]:
        totals = [0] * (len(self.bounds) - 1)
        for slot in () if self.exact else self.slots:
            totals[self.owner(slot)] += of_piece(slot.stop - slot.start, slot.columns)
        return totals


def cuts(
    shapes: Sequence[Sequence[int]],
    topology: Topology,
    block_size: int,
    bucket_elements: int | None,
    whole: Set[int] = frozenset(),
    unsplit: Set[int] = frozenset(),
) -> Iterator[Cut | WholeCut]:
    """In the order in which they lie in the rows.

    A tensor in `whole` has one owner. One in `unsplit` may have several, but lies in one bucket.
    """
    if bucket_elements is None:
        share = sum(map(math.prod, shapes)) // topology.ranks_per_node // _BUCKET_COUNT
        bucket_elements = min(max(share, _MIN_BUCKET_ELEMENTS), _MAX_BUCKET_ELEMENTS)
    elif bucket_elements < 1:
        raise ValueError(f"bucket_elements is {bucket_elements}; it must be at least 1")
    nodes = topology.nodes
    for exact, alignment in ((False, block_size), (True, 1)):
        flat, owned, joined = (dict[int, int]() for _ in range(3))
        for tensor, shape in enumerate(shapes):
            room = _round_up(largest_shard(shape, topology.ranks_per_node), alignment)
            if room and travels_exact(shape) == exact:
                (owned if tensor in whole else joined if tensor in unsplit else flat)[tensor] = room
        multiple, owners = nodes * alignment, deal(owned, nodes)
        yield from _flat_cuts(_line(flat, shapes), nodes, multiple, bucket_elements, exact)
        for batch in _batches(joined, bucket_elements):
            yield from _flat_cuts(_line(batch, shapes), nodes, multiple, sum(batch.values()), exact)
        for batch in _batches(owned, bucket_elements):
            sizes = [0] * nodes
            for tensor, room in batch.items():
                sizes[owners[tensor]] += room
            by_owner = {tensor: batch[tensor] for tensor in sorted(batch, key=owners.__getitem__)}
            yield WholeCut([0, *accumulate(sizes)], exact, _line(by_owner, shapes))


def deal(sizes: Mapping[int, int], hands: int) -> dict[int, int]:
    """A hand for each key, so that the hands' sums of `sizes` are about equal."""
    loads, dealt = [(0, hand) for hand in range(hands)], {}
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        load, dealt[key] = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], dealt[key]))
    return dealt


def _line(rooms: Mapping[int, int], shapes: Sequence[Sequence[int]]) -> list[Slot]:
    return [
        Slot(tensor, matrix_columns(shapes[tensor]), stop - rooms[tensor], stop)
        for tensor, stop in zip(rooms, accumulate(rooms.values()), strict=True)
    ]


def _flat_cuts(
    slots: Sequence[Slot], nodes: int, multiple: int, bucket_elements: int, exact: bool
) -> Iterator[Cut]:
    length = _round_up(slots[-1].stop if slots else 0, multiple)
    step = _round_up(bucket_elements, multiple)
    for start in range(0, length, step):
        stop = min(start + step, length)
        first = bisect_right(slots, start, key=lambda slot: slot.stop)
        last = bisect_left(slots, stop, key=lambda slot: slot.start)
        yield Cut(start, (stop - start) // nodes, nodes, exact, slots[first:last])


def _batches(rooms: Mapping[int, int], most: int) -> list[dict[int, int]]:
    """Runs of tensors that have at most so much room together, or else one tensor."""
    batches, length = list[dict[int, int]](), most
    for tensor, room in rooms.items():
        if length + room > most:
            batches.append({})
            length = 0
        batches[-1][tensor] = room
        length += room
    return batches


def largest_shard(shape: Sequence[int], shards: int) -> int:
    return -(-(shape[0] if shape else 1) // shards) * math.prod(shape[1:])


def travels_exact(shape: Sequence[int]) -> bool:
    """Vectors, such as norm weights and biases, and other small tensors are never quantized."""
    is_vector = sum(size > 1 for size in shape) < 2
    return is_vector or math.prod(shape) < SMALL_ELEMENTS


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
