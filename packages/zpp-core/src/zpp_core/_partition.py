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

Note [Unequal nodes] says what changes where nodes have different numbers of ranks.
"""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zpp_core._buckets import Cut, Load, UnevenCut, cuts, largest_shard, travels_exact
from zpp_core._gains import gradient_extra_bytes, matrix_columns, weight_extra_bytes
from zpp_core._segments import fractions, segments
from zpp_core._topology import Topology


@dataclass(frozen=True)
class Piece:
    """A run of elements of a flattened shard, and its place in the row of the node that owns it.

    Attributes:
        tensor: the tensor's index in the partition.
        node: the node that owns these elements.
        shard_start: where they start in the shard.
        row_start: where they start in that node's row.
        size: the number of elements.
        seed: a number that is the same on all ranks that hold these elements, though their places
            may differ.
    """

    tensor: int
    node: int
    shard_start: int
    row_start: int
    size: int
    seed: int = 0

    @property
    def in_shard(self) -> slice:
        """The elements' place in the flattened shard."""
        return slice(self.shard_start, self.shard_start + self.size)

    @property
    def in_row(self) -> slice:
        """The elements' place in their owner's row."""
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
    """Elements that are sent together: one chunk of every node's row.

    Attributes:
        row_start: where this node's chunk starts in its row.
        chunk_size: the number of elements in this node's chunk.
        exact: whether it holds small tensors, which stay in fp32.
        tensors: the indices of the tensors that have elements in it.
        pieces: the parts of this rank's shards that it holds, whichever node owns them.
        gradient_extra_bytes: the room for the gains of rows and columns in a quantized message of
            this node's chunk.
        weight_extra_bytes: the same for weight differences in the `rot` formats.
        chunks: the start, size and extra bytes of each node's chunk.
        loads: what each node owns of the bucket on all its ranks together.
    """

    row_start: int
    chunk_size: int
    exact: bool
    tensors: tuple[int, ...]
    pieces: tuple[Piece, ...]
    gradient_extra_bytes: int = 0
    weight_extra_bytes: int = 0
    chunks: tuple[Chunk, ...] = ()
    loads: tuple[Load, ...] = ()

    @property
    def in_row(self) -> slice:
        """The place of this node's chunk in its row."""
        return slice(self.row_start, self.row_start + self.chunk_size)


_Contents = tuple[tuple[Piece, ...], tuple[Chunk, ...], tuple[Load, ...]]


class Partition:
    """One rank's view of how tensors are split over ranks and nodes.

    A node splits each tensor into one *shard* for each of its ranks. The ranks that hold the same
    shard, one on each node, each own a part of it. All that such a rank owns, end to end, is its
    node's *row*. See Note [Rows and buckets] in the source.

    Args:
        shapes: the shapes of the whole tensors. A tensor is known by its index here.
        topology: the nodes, and this rank's place in them.
        block_size: the size of the quantizer's blocks. No block spans two tensors.
        bucket_elements: about how many elements a bucket has. By default it suits the model's size.
        whole: the indices of the tensors that must each have a single node as their owner.

    Attributes:
        shards (tuple[slice, ...]): this rank's shard of each flattened tensor.
        buckets (tuple[Bucket, ...]): the buckets in the order of `shapes`, with the small tensors
            last.
        row_size (int): the number of elements in this rank's row.
        owners (dict[int, int]): the node that owns each tensor of `whole`.
        seeds (int): a number above every piece's seed.

    Raises:
        ValueError: `block_size` or `bucket_elements` is below 1, a shape has a negative size, or
            `whole` has an index that `shapes` lacks.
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
        place = topology.ranks_per_node, topology.local_rank
        self.shards = tuple(shard_of(shape, *place) for shape in self.shapes)
        buckets, whole = [], set(whole)
        # The elements of the line given to each node so far. On equal nodes this equals the length
        # of its row.
        self.row_sizes = taken = (0,) * topology.nodes
        self.owners: dict[int, int] = {}
        for cut in cuts(self.shapes, topology, block_size, bucket_elements, whole, self._unsplit):
            if isinstance(cut, UnevenCut):
                kept = (slot for slot in cut.slots if slot.tensor in whole)
                self.owners.update((slot.tensor, cut.owners(slot)[0]) for slot in kept)
            if isinstance(cut, UnevenCut) and topology.unequal:
                pieces, chunks, loads = self._in_segments(cut, taken)
            else:
                pieces, chunks, loads = self._in_shards(cut)
            own, tensors = chunks[topology.node], tuple(sorted(slot.tensor for slot in cut.slots))
            buckets.append(Bucket(*own[:2], cut.exact, tensors, pieces, *own[2:], chunks, loads))
            self.row_sizes = tuple(chunk.in_row.stop for chunk in chunks)
            taken = tuple(start + len(cut.chunk(node)) for node, start in enumerate(taken))
        self.seeds = max(taken)
        self.buckets = tuple(sorted(buckets, key=lambda bucket: (bucket.exact, bucket.tensors[-1])))
        self.row_size = self.row_sizes[topology.node]

    def load_of(self, tensor: int, size: int) -> Load:
        """Measure a piece that has its own padding, as on unequal nodes.

        Args:
            tensor: the tensor's index in the partition.
            size: the number of elements in the piece.

        Returns:
            Its size with the padding, and its extra bytes for gradients and for weights.
        """
        if travels_exact(shape := self.shapes[tensor]):
            return Load(size)
        columns = matrix_columns(shape)
        extras = gradient_extra_bytes(size, columns), weight_extra_bytes(size, columns)
        return Load(size + -size % self.block_size, *extras)

    def _in_shards(self, cut: Cut | UnevenCut) -> _Contents:
        pieces, spans = [], [cut.chunk(node) for node in range(self.topology.nodes)]
        for slot in cut.slots:
            shard = self.shards[slot.tensor]
            for node, span in enumerate(spans):
                low = max(slot.start, span.start)
                high = min(slot.start + shard.stop - shard.start, span.stop)
                if low < high:
                    at = self.row_sizes[node] + low - span.start
                    pieces.append(Piece(slot.tensor, node, low - slot.start, at, high - low, at))
        extras = map(cut.extra_bytes, (gradient_extra_bytes, weight_extra_bytes))
        chunks = tuple(map(Chunk, self.row_sizes, map(len, spans), *extras))
        ranks = self.topology.ranks_per_node
        loads = tuple(Load(*(ranks * count for count in chunk[1:])) for chunk in chunks)
        return tuple(pieces), chunks, loads

    def _in_segments(self, cut: UnevenCut, taken: Sequence[int]) -> _Contents:
        """The contents of a bucket on unequal nodes. See Note [Unequal nodes]."""
        pieces, ends, sizes = [], list(self.row_sizes), set(self.topology.sizes)
        loads, own_loads = ([list[Load]() for _ in ends] for _ in range(2))
        load_of = functools.cache(self.load_of)
        alignment = 1 if cut.exact else self.block_size
        for slot in cut.slots:
            shard, room = self.shards[slot.tensor], slot.stop - slot.start
            each = segments(self.shapes[slot.tensor], sizes)
            for node in cut.owners(slot):
                span = cut.chunk(node)
                low, high = max(span.start - slot.start, 0), min(span.stop - slot.start, room)
                seed = taken[node] + slot.start + low - span.start
                for part in fractions(each, low, high, room, alignment):
                    loads[node].append(load := load_of(slot.tensor, len(part)))
                    if shard.start <= part.start < shard.stop:
                        place = part.start - shard.start, ends[node], len(part)
                        pieces.append(Piece(slot.tensor, node, *place, seed))
                        own_loads[node].append(load)
                        ends[node] += len(part)
        rows = zip(self.row_sizes, ends, map(Load.total, own_loads), strict=True)
        chunks = tuple(Chunk(start, end - start, *load[1:]) for start, end, load in rows)
        return tuple(pieces), chunks, tuple(map(Load.total, loads))


def shard_of(shape: Sequence[int], ranks: int, local_rank: int) -> slice:
    """The slice of the flattened tensor that `local_rank` holds, on a node of `ranks` ranks."""
    room, total = largest_shard(shape, ranks), math.prod(shape)
    return slice(min(total, room * local_rank), min(total, room * (local_rank + 1)))
