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
    """`Groups`, or the same of a part of its ranks."""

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
    """Bytes, by the other end's rank in the topology. All ranks call it, even with no message.

    `node_bytes` is what this node's ranks send together in this call, which `meter` counts. They
    may send different amounts, and each knows the sum without asking.
    """
    link, topology = groups.link, groups.topology
    peers = others(link)
    if link.size() < topology.world_size:  # It has one rank of each node.
        peers = [node * topology.ranks_per_node + topology.local_rank for node in peers]
    nothing = groups.empty((0,), torch.uint8)
    sends, receives = ([side.get(peer, nothing) for peer in peers] for side in (outgoing, incoming))
    return Transfer(link, sends, receives, meter, kind, counted_bytes=node_bytes)


def relays(topology: Topology) -> tuple[list[int], dict[int, int]]:
    """Who passes on what a whole node knows, so that each rank hears it once from every other node.

    The result has the ranks that this one tells, and for each other node the rank that tells it.
    """
    place, size = topology.local_rank, topology.ranks_per_node
    remote = {n: topology.ranks_of(n) for n in range(topology.nodes) if n != topology.node}
    listeners = [rank for ranks in remote.values() for rank in ranks[place::size]]
    return listeners, {node: ranks[place % len(ranks)] for node, ranks in remote.items()}
