"""Cutting the line of all shards into buckets. See Note [Rows and buckets].

Every rank finds the same cuts. `zpp plan` needs the search to be quick on thousands of nodes.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from zpp_core._gains import matrix_columns
from zpp_core._topology import Topology

# Below this size a tensor is mostly padding and scales, so it travels exact.
SMALL_ELEMENTS = 1024
# Enough buckets to keep the link busy during backward, each large enough to repay its latency.
_BUCKET_COUNT = 16
_MIN_BUCKET_ELEMENTS = 1 << 19
_MAX_BUCKET_ELEMENTS = 1 << 24
# The host encodes and posts a message for each node's chunk of each bucket. On many nodes the limit
# above therefore gives way to this one, so that the count of messages does not grow with the nodes.
_MAX_CHUNK_ELEMENTS = 1 << 20


class Load(NamedTuple):
    """Elements that travel, with their padding. The extra bytes are as in `Chunk`."""

    size: int = 0
    gradient_extra_bytes: int = 0
    weight_extra_bytes: int = 0

    @classmethod
    def total(cls, loads: Iterable["Load"]) -> "Load":
        return cls(*map(sum, zip(*loads, strict=True)))


@dataclass(frozen=True)
class Slot:
    """The range that a tensor's shard takes in the line, padding included."""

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
        """The extra bytes of each node's chunk: all get the largest, so messages have one size."""
        totals: Counter[int] = Counter()
        for slot in () if self.exact else self.slots:
            low = max(slot.start - self.start, 0)
            high = min(slot.stop - self.start, self.nodes * self.chunk_size)
            first, last = low // self.chunk_size, (high - 1) // self.chunk_size
            # Chunks between the first and the last hold only this slot and are equal, so one of
            # them stands for all.
            for node in {first, min(first + 1, last), last}:
                size = min(high, (node + 1) * self.chunk_size) - max(low, node * self.chunk_size)
                totals[node] += of_piece(size, slot.columns)
        return [max(totals.values(), default=0)] * self.nodes


@dataclass(frozen=True)
class UnevenCut:
    """A bucket whose chunks differ in size, because the nodes do or because its tensors are whole.

    A bucket of whole tensors has a line of its own, in which the slots are sorted by owner.
    """

    bounds: Sequence[int]
    exact: bool
    slots: Sequence[Slot]

    def chunk(self, node: int) -> range:
        return range(self.bounds[node], self.bounds[node + 1])

    def owners(self, slot: Slot) -> range:
        """The nodes whose chunks may overlap `slot`."""
        first = max(bisect_right(self.bounds, slot.start) - 1, 0)
        return range(first, min(bisect_left(self.bounds, slot.stop), len(self.bounds) - 1))

    def extra_bytes(self, of_piece: Callable[[int, int], int]) -> list[int]:
        """The extra bytes of each node's chunk. Only for whole tensors on equal nodes."""
        totals = [0] * (len(self.bounds) - 1)
        for slot in () if self.exact else self.slots:
            totals[self.owners(slot)[0]] += of_piece(slot.stop - slot.start, slot.columns)
        return totals


def cuts(
    shapes: Sequence[Sequence[int]],
    topology: Topology,
    block_size: int,
    bucket_elements: int | None,
    whole: Set[int] = frozenset(),
    unsplit: Set[int] = frozenset(),
) -> Iterator[Cut | UnevenCut]:
    """Yield the buckets, in the order in which their chunks lie in the rows.

    A tensor in `whole` has one owner. One in `unsplit` may have several, but lies in one bucket.
    """
    sizes, fewest = topology.sizes, min(topology.sizes)
    if bucket_elements is None:
        share = sum(map(math.prod, shapes)) // fewest // _BUCKET_COUNT
        most = max(_MAX_BUCKET_ELEMENTS, topology.nodes * _MAX_CHUNK_ELEMENTS)
        bucket_elements = min(max(share, _MIN_BUCKET_ELEMENTS), most)
    elif bucket_elements < 1:
        raise ValueError(f"bucket_elements is {bucket_elements}; it must be at least 1")
    for exact, alignment in ((False, block_size), (True, 1)):
        flat, owned, joined = (dict[int, int]() for _ in range(3))
        for tensor, shape in enumerate(shapes):
            room = _round_up(largest_shard(shape, fewest), alignment)
            if room and travels_exact(shape) == exact:
                (owned if tensor in whole else joined if tensor in unsplit else flat)[tensor] = room
        yield from _flat_cuts(_line(flat, shapes), topology, alignment, bucket_elements, exact)
        for batch in _batches(joined, bucket_elements):
            line = _line(batch, shapes)
            yield from _flat_cuts(line, topology, alignment, sum(batch.values()), exact)
        owners = deal(owned, sizes)
        for batch in _batches(owned, bucket_elements):
            rooms = [0] * topology.nodes
            for tensor, room in batch.items():
                rooms[owners[tensor]] += room
            by_owner = {tensor: batch[tensor] for tensor in sorted(batch, key=owners.__getitem__)}
            yield UnevenCut([0, *accumulate(rooms)], exact, _line(by_owner, shapes))


def deal(sizes: Mapping[int, int], hands: Sequence[int]) -> dict[int, int]:
    """Deal the keys out like cards, largest first, and return the index of each key's hand.

    Each hand's sum of `sizes` ends up about in proportion to its entry in `hands`.
    """
    loads, dealt = [0] * len(hands), {}
    turns = sorted((0.0, -room, hand) for hand, room in enumerate(hands))
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        dealt[key] = hand = turns[0][2]
        loads[hand] += sizes[key]
        heapq.heapreplace(turns, (loads[hand] / hands[hand], -hands[hand], hand))
    return dealt


def _line(rooms: Mapping[int, int], shapes: Sequence[Sequence[int]]) -> list[Slot]:
    return [
        Slot(tensor, matrix_columns(shapes[tensor]), stop - rooms[tensor], stop)
        for tensor, stop in zip(rooms, accumulate(rooms.values()), strict=True)
    ]


def _flat_cuts(
    slots: Sequence[Slot], topology: Topology, alignment: int, bucket_elements: int, exact: bool
) -> Iterator[Cut | UnevenCut]:
    nodes, ranks = topology.nodes, topology.world_size
    multiple = alignment if topology.unequal else nodes * alignment
    length = _round_up(slots[-1].stop if slots else 0, multiple)
    step = _round_up(bucket_elements, multiple)
    for start in range(0, length, step):
        stop = min(start + step, length)
        first = bisect_right(slots, start, key=lambda slot: slot.stop)
        last = bisect_left(slots, stop, key=lambda slot: slot.start)
        if topology.unequal:
            firsts = accumulate(topology.sizes, initial=0)
            bounds = [start + (stop - start) * rank // ranks for rank in firsts]
            yield UnevenCut(bounds, exact, slots[first:last])
        else:
            yield Cut(start, (stop - start) // nodes, nodes, exact, slots[first:last])


def _batches(rooms: Mapping[int, int], most: int) -> list[dict[int, int]]:
    """Group consecutive tensors up to `most` elements. A larger tensor is a batch alone."""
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
    """Say whether a tensor is always sent without quantization.

    Args:
        shape: the shape of the whole tensor.

    Returns:
        True for vectors, such as norm weights and biases, and for fewer than 1,024 elements.
    """
    is_vector = sum(size > 1 for size in shape) < 2
    return is_vector or math.prod(shape) < SMALL_ELEMENTS


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
