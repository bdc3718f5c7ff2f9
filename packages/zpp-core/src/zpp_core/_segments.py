"""Tensors on nodes of different sizes, which each shard them in their own way.

Note [Unequal nodes]
Each tensor is cut wherever a shard of any node begins. Each such *segment* lies on one rank of
every node::

    node of 3  | rank 0    | rank 1    | rank 2    |
    node of 2  | rank 3          | rank 4          |
    segments   | 0, 3      | 1, 3| 1, 4| 2, 4      |

The line and its buckets are those of the smallest node, and so the same on all ranks. A bucket's
chunks are in proportion to the nodes' sizes, so every rank owns about as much. A chunk that covers
some fraction of a tensor's slot has that fraction of each of its segments, in whole blocks.

Rows then have no padding, since what a rank owns of one tensor must be contiguous. The padding is
added to each message instead.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from zpp_core._buckets import largest_shard


def segments(shape: Sequence[int], sizes: Collection[int]) -> list[range]:
    """Cut the flattened tensor wherever a shard begins on a node of any of these `sizes`."""
    total = math.prod(shape)
    rooms = {largest_shard(shape, size) for size in sizes if total}
    starts = sorted({start for room in rooms for start in range(0, total, room)})
    return [range(start, stop) for start, stop in pairwise([*starts, total])]


def fractions(
    each: Sequence[range], low: int, high: int, room: int, alignment: int
) -> Iterator[range]:
    """The part of each segment from fraction `low / room` to `high / room`, unless it is empty."""
    for segment in each:
        blocks = -(-len(segment) // alignment)
        if part := segment[low * blocks // room * alignment : high * blocks // room * alignment]:
            yield part
