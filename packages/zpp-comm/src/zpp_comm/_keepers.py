"""Whole tensors, brought together on one rank of the node that owns them.

That rank is the tensor's *keeper*. The tensors move in turns, one for each keeper at a time,
straight between the shards and the whole, so nothing is packed.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest

from torch import Tensor

from zpp_comm._groups import Groups
from zpp_comm._transfer import Transfer
from zpp_core import Partition
from zpp_core._buckets import deal, largest_shard


class Keepers:
    """All ranks of a node call `gather` and `scatter` together, with the same keys in `shards`.

    Tensors are flat, and all on the host or all on the groups' device. Keys that are not in
    `keeper_of` are passed over.

    Attributes:
        keeper_of: the local rank that keeps each of `tensors`, which by default are the whole
            tensors that this node owns.
        sizes: the elements of each tensor that this rank keeps.
    """

    def __init__(
        self, partition: Partition, groups: Groups, tensors: Collection[int] | None = None
    ) -> None:
        self._groups, self._shapes, topology = groups, partition.shapes, partition.topology
        self._rank, self._ranks = topology.local_rank, topology.ranks_per_node
        if tensors is None:
            tensors = [t for t, node in partition.owners.items() if node == topology.node]
        sizes = {tensor: math.prod(partition.shapes[tensor]) for tensor in sorted(tensors)}
        self.keeper_of = deal(sizes, [1] * self._ranks)
        self.sizes = {t: size for t, size in sizes.items() if self.keeper_of[t] == self._rank}

    def gather(self, shards: Mapping[int, Tensor], wholes: Mapping[int, Tensor]) -> None:
        """Fill the `wholes` that this rank keeps."""
        for pieces, parts in self._turns(shards, wholes):
            self._trade(pieces, parts)

    def scatter(self, shards: Mapping[int, Tensor], wholes: Mapping[int, Tensor]) -> None:
        """Fill every rank's `shards` from the keepers' `wholes`."""
        for pieces, parts in self._turns(shards, wholes):
            self._trade(parts, pieces)

    def span(self, tensor: int, rank: int) -> slice:
        """The place of that local rank's shard in the whole."""
        shape = self._shapes[tensor]
        room, size = largest_shard(shape, self._ranks), math.prod(shape)
        return slice(min(rank * room, size), min((rank + 1) * room, size))

    def _turns(
        self, shards: Mapping[int, Tensor], wholes: Mapping[int, Tensor]
    ) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """For each turn, yield our shard of each keeper's tensor, and each rank's slice of ours."""
        queues: list[list[int]] = [[] for _ in range(self._ranks)]
        for tensor, rank in self.keeper_of.items():
            if tensor in shards:
                queues[rank].append(tensor)
        for turn in zip_longest(*queues):
            nothing, own = next(shards[t] for t in turn if t is not None)[:0], turn[self._rank]
            yield (
                [nothing if tensor is None else shards[tensor] for tensor in turn],
                [
                    nothing if own is None else wholes[own][self.span(own, rank)]
                    for rank in range(self._ranks)
                ],
            )

    def _trade(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        group, rank = (
            self._groups.node_host if outgoing[0].is_cpu else self._groups.node,
            self._rank,
        )
        incoming[rank].copy_(outgoing[rank])
        outgoing, incoming = ([*side[:rank], *side[rank + 1 :]] for side in (outgoing, incoming))
        Transfer(group, outgoing, incoming).wait()
