"""Messages between this rank and some ranks of other nodes, over `Groups.link`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from zpp_comm._groups import Groups
from zpp_comm._transfer import Meter, Transfer, others


def over_link(
    groups: Groups,
    outgoing: Mapping[int, Tensor],
    incoming: Mapping[int, Tensor],
    meter: Meter,
    kind: str,
    node_bytes: int,
) -> Transfer:
    """Bytes, by the other end's rank in the topology. All ranks call it, even with no message.

    `node_bytes` is what this node's ranks send together in this call, which `meter` counts. They
    may send different amounts, and each knows the sum from the partition without asking.
    """
    link, topology = groups.link, groups.topology
    peers = others(link)
    if link.size() < topology.world_size:  # It has one rank of each node.
        peers = [node * topology.ranks_per_node + topology.local_rank for node in peers]
    nothing = groups.empty((0,), torch.uint8)
    sends, receives = ([side.get(peer, nothing) for peer in peers] for side in (outgoing, incoming))
    return Transfer(link, sends, receives, meter, kind, counted_bytes=node_bytes)
