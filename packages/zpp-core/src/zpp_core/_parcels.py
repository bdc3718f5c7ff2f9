"""Which pieces of a bucket travel between which two ranks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from zpp_core._buckets import Load, largest_shard
from zpp_core._partition import Bucket, Partition, Piece


@dataclass(frozen=True, eq=False)
class Parcel:
    """The values of one message, which are all or part of the chunk that `node` owns.

    Attributes:
        starts: the place of each piece among the values. Both ends have them in the same order.
        is_chunk: whether the values are the chunk just as it lies in the row.
    """

    node: int
    starts: Mapping[Piece, int]
    load: Load
    is_chunk: bool


class Parcels(NamedTuple):
    """One rank's parcels of a bucket. The mappings' keys are other nodes' ranks, ascending.

    Attributes:
        own: all that this rank owns.
        ours: the part of `own` that each other rank holds.
        theirs: what each other rank owns of this rank's shards.
    """

    own: Parcel
    ours: Mapping[int, Parcel]
    theirs: Mapping[int, Parcel]


def parcels(partition: Partition, bucket: Bucket) -> Parcels:
    topology = partition.topology
    by_node: list[list[Piece]] = [[] for _ in bucket.chunks]
    for piece in bucket.pieces:
        by_node[piece.node].append(piece)
    others = [node for node in range(topology.nodes) if node != topology.node]
    if not topology.unequal:
        own = _chunk(bucket, topology.node, by_node[topology.node])
        peers = {topology.ranks_of(node)[topology.local_rank]: node for node in others}
        theirs = {peer: _chunk(bucket, node, by_node[node]) for peer, node in peers.items()}
        return Parcels(own, dict.fromkeys(peers, own), theirs)

    def packed(owner: int, pieces: Sequence[Piece]) -> Parcel:
        loads = [partition.load_of(piece.tensor, piece.size) for piece in pieces]
        starts = accumulate((load.size for load in loads), initial=0)
        return Parcel(owner, dict(zip(pieces, starts, strict=False)), Load.total(loads), False)

    def by_holder(owner: int, node: int) -> dict[int, Parcel]:
        ranks, held = topology.ranks_of(node), defaultdict[int, list[Piece]](list)
        for piece in by_node[owner]:
            start = partition.shards[piece.tensor].start + piece.shard_start
            room = largest_shard(partition.shapes[piece.tensor], len(ranks))
            held[ranks[start // room]].append(piece)
        return {rank: packed(owner, held[rank]) for rank in sorted(held)}

    return Parcels(
        packed(topology.node, by_node[topology.node]),
        {rank: each for node in others for rank, each in by_holder(topology.node, node).items()},
        {rank: each for node in others for rank, each in by_holder(node, node).items()},
    )


def _chunk(bucket: Bucket, node: int, pieces: Sequence[Piece]) -> Parcel:
    row_start, *load = bucket.chunks[node]
    return Parcel(node, {p: p.row_start - row_start for p in pieces}, Load(*load), True)
