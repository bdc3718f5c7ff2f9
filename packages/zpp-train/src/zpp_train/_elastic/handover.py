"""Giving every node of a new group the anchor of its lead.

The nodes compare a checksum of each tensor, and the lead sends those that differ, in fp32. A new
node so gets all of them, and one that started from the same weights none. Survivors of a loss
differ only if the lost node's last message reached some of them, and then only in that fragment.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zpp_core import Partition
from zpp_core._partition import shard_of
from zpp_train._elastic.member import Member
from zpp_train._elastic.mesh import CHECKSUMS, HANDOVER, Mesh, bytes_of
from zpp_train._hf.base_traits import traits_of


class Part(NamedTuple):
    """The lead's values for `out`, which is a slice of an anchor's shard, or a buffer."""

    tensor: int
    in_shard: slice
    out: Tensor
    data: bytearray


class Handover:
    """`anchors` are shards as `partition` has them. Each rank has its own whole `buffers`."""

    def __init__(
        self,
        member: Member,
        partition: Partition,
        anchors: Sequence[Tensor],
        buffers: Sequence[Tensor],
    ) -> None:
        self._member, self._shapes, self._shards = member, partition.shapes, partition.shards
        self._anchors, self._buffers = anchors, buffers

    def checksums(self, tensors: Collection[int]) -> list[int]:
        """The checksums of whole anchors, whatever their sharding.

        All ranks of the node call it.
        """
        own = [
            _checksum(self._anchors[t].view(torch.int32), self._shards[t].start) for t in tensors
        ]
        return list(map(sum, zip(*self._member.from_ranks(own), strict=True)))

    def run(self, mesh: Mesh) -> list[Part]:
        """Compare, send, and return what this rank received.

        The caller applies the parts, so that a failure here cannot leave an anchor half updated.
        """
        topology, nodes = mesh.topology, mesh.roster.nodes
        if topology.nodes == 1:
            return []
        of_buffers = [_checksum(b.detach().reshape(-1).view(torch.uint8), 0) for b in self._buffers]
        own = self.checksums(range(len(self._anchors))) + self._member.from_ranks(of_buffers)[0]
        lead = nodes.index(mesh.roster.lead)
        others = [n for n in range(len(nodes)) if (n == lead) != (topology.node == lead)]
        for node in others if topology.local_rank == 0 else ():
            for peer in topology.ranks_of(node):
                mesh.links[peer].send(CHECKSUMS, json.dumps(own).encode())
        parts = []
        for node in others:
            theirs = json.loads(mesh.links[topology.ranks_of(node)[0]].receive(CHECKSUMS))
            differing = [t for t, (a, b) in enumerate(zip(own, theirs, strict=False)) if a != b]
            # Nodes that come from the same group keep their own buffers.
            if nodes[node].is_mate_of(nodes[topology.node]):
                differing = [t for t in differing if t < len(self._anchors)]
            for peer, tensor, in_shard, values in self._overlaps(mesh, node, differing, lead):
                if topology.node == lead:
                    mesh.links[peer].send(HANDOVER, bytes_of(values))
                else:
                    parts.append(Part(tensor, in_shard, values, mesh.links[peer].receive(HANDOVER)))
        # A buffer that grows with the input, such as a cache, is left alone.
        return [p for p in parts if p.tensor < len(self._anchors) or len(p.data) == p.out.nbytes]

    def _overlaps(
        self, mesh: Mesh, node: int, tensors: Sequence[int], lead: int
    ) -> Iterator[tuple[int, int, slice, Tensor]]:
        """Yield the slices that this rank has in common with each rank of `node`.

        Buffers are whole, and come from the lead's first rank.
        """
        peers = mesh.topology.ranks_of(node)
        for tensor in tensors:
            for local_rank, peer in enumerate(peers):
                if tensor >= len(self._anchors):
                    if (local_rank if node == lead else mesh.topology.local_rank) == 0:
                        yield peer, tensor, slice(None), self._buffers[tensor - len(self._anchors)]
                    continue
                ours, theirs = (
                    self._shards[tensor],
                    shard_of(self._shapes[tensor], len(peers), local_rank),
                )
                low, high = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
                if low < high:
                    in_shard = slice(low - ours.start, high - ours.start)
                    yield peer, tensor, in_shard, self._anchors[tensor][in_shard]


def _checksum(bits: Tensor, start: int) -> int:
    return int(traits_of(bits, start, 0)["checksum"])
