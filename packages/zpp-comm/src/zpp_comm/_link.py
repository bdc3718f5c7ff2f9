"""Messages between this rank and some ranks of other nodes, over `Groups.link`."""

from collections.abc import Mapping
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._transfer import Meter, Transfer, others
from zpp_core import Topology


class Linked(Protocol):
    """What `over_link` needs: a `Groups`, or the `Hops` of some of its ranks."""

    @property
    def topology(self) -> Topology: ...

    @property
    def link(self) -> dist.ProcessGroup: ...

    @property
    def empty(self) -> Allocate: ...


def over_link(
    groups: Linked,
    outgoing: Mapping[int, Tensor],
    incoming: Mapping[int, Tensor],
    meter: Meter,
    kind: str,
    node_bytes: int,
) -> Transfer:
    """Start a transfer between nodes. All ranks call it, even with no message.

    `outgoing` and `incoming` have byte tensors, keyed by the peer's rank in the topology. `meter`
    counts `node_bytes`, the total that this node's ranks send in this call. The caller computes
    that total, since the ranks may send different amounts.
    """
    link, topology = groups.link, groups.topology
    peers = others(link)
    if link.size() < topology.world_size:  # `link` has one rank of each node.
        peers = [node * topology.ranks_per_node + topology.local_rank for node in peers]
    nothing = groups.empty((0,), torch.uint8)
    sends, receives = ([side.get(peer, nothing) for peer in peers] for side in (outgoing, incoming))
    return Transfer(link, sends, receives, meter, kind, counted_bytes=node_bytes)


def relays(topology: Topology) -> tuple[list[int], dict[int, int]]:
    """Pair up ranks so that each gets a node's shared value once from every other node.

    Returns the ranks to which this rank sends, and for each other node the rank that sends to it.
    """
    place, size = topology.local_rank, topology.ranks_per_node
    remote = {n: topology.ranks_of(n) for n in range(topology.nodes) if n != topology.node}
    listeners = [rank for ranks in remote.values() for rank in ranks[place::size]]
    return listeners, {node: ranks[place % len(ranks)] for node, ranks in remote.items()}
