"""Finding out which nodes share the folder that they save in.

Note [Disks]
A *disk* is a folder that some nodes share, whatever its path is on each. The first rank of each
node makes an empty file of a new name, the probe, and a node that sees an earlier node's probe is
on that node's disk. A disk's first rank, its *clerk*, claims it, and publishes and deletes there.
"""

import contextlib
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from zpp_core import Topology
from zpp_train._checkpoint.claims import Claims, is_local
from zpp_train._checkpoint.folder import Draft, create, new_token, write_file
from zpp_train._checkpoint.storage import Place, checked_path, storage
from zpp_train._checkpoint.transfer import gathered
from zpp_train._job.agreement import agreement

# A network file system may take a moment to show another host's new file.
_VISIBLE_WITHIN_SECONDS = 5


@dataclass(frozen=True)
class Disks:
    """See Note [Disks].

    Attributes:
        nodes: the nodes that share each disk.
        hosts: each node's name.
        token: a new random string that all ranks share, for the draft's name.
    """

    topology: Topology
    nodes: list[list[int]]
    hosts: list[str]
    token: str

    def ranks_of(self, disk: int) -> list[int]:
        return [rank for node in self.nodes[disk] for rank in self.topology.ranks_of(node)]

    def disk_of(self, rank: int) -> int:
        node = self.topology.node_of(rank)
        return next(disk for disk, nodes in enumerate(self.nodes) if node in nodes)

    @property
    def clerks(self) -> list[int]:
        return [self.topology.ranks_of(nodes[0])[0] for nodes in self.nodes]

    @property
    def is_clerk(self) -> bool:
        return self.topology.rank in self.clerks

    def receivers_of(self, rank: int, copies: int) -> list[int]:
        """The ranks that write the further copies of that rank's file, on the next disks."""
        own, count = self.disk_of(rank), len(self.nodes)
        turn = self.ranks_of(own).index(rank)
        others = (self.ranks_of((own + step) % count) for step in range(1, min(copies, count)))
        return [ranks[turn % len(ranks)] for ranks in others]

    def described(self, copies: int) -> dict[str, Any]:
        """For the manifest."""
        return {"nodes": self.nodes, "hosts": self.hosts, "copies": min(copies, len(self.nodes))}


def claim_disks(
    folder: Place,
    claims: Claims,
    topology: Topology,
    group: dist.ProcessGroup | None,
    earlier: Disks | None = None,
    *,
    unshared: str = "give the ranks of one node the same folder",
) -> Disks:
    """Claim `folder` on each disk, and find out which nodes share one. All ranks call this.

    `earlier` is the previous result. With it, a node does not wait for another disk's probe.
    """
    claims.take(folder, group)
    tokens, hosts = zip(*gathered((new_token(), socket.gethostname()), group), strict=True)
    firsts = [topology.ranks_of(node)[0] for node in range(topology.nodes)]
    # Probes are named like drafts, so that the next save removes any that a crash leaves.
    probes = [Draft.numbered(folder, 0, tokens[first]).sign for first in firsts]
    node, is_first, seen = topology.node, topology.local_rank == 0, None
    try:
        with agreement(group):
            if is_first:
                create(folder)
                write_file(probes[node], b"")
        with agreement(group):
            if is_first:
                expected = (
                    0 if earlier is None else earlier.nodes[earlier.disk_of(topology.rank)][0]
                )
                wait_until_visible(probes[expected])
                seen = next((other for other in range(node) if _exists(probes[other])), node)
            elif not wait_until_visible(probes[node]):
                raise ValueError(
                    f"{folder} is not the folder that rank {firsts[node]} writes to; {unshared}"
                )
    finally:
        with contextlib.suppress(OSError):
            if is_first:
                storage(probes[node]).remove()
    by_rank, disks = gathered(seen, group), list[list[int]]()
    for other, first in enumerate(firsts):
        if by_rank[first] == other:
            disks.append([other])
        else:
            next(nodes for nodes in disks if by_rank[first] in nodes).append(other)
    found = Disks(topology, disks, [hosts[first] for first in firsts], tokens[0])
    if len(disks) > 1:
        claims.take(folder, group, by=found.clerks[1:])
    return found


def claim_shared(folder: object, claims: Claims, user: str) -> None:
    """Claim a folder that all ranks must share, since `user` writes its files on rank 0 only.

    All ranks of the job call this.
    """
    as_one_node = Topology(1, dist.get_world_size(), dist.get_rank())
    advice = f"{user} needs the same folder on every rank, on a file system that all nodes share"
    with agreement():
        root = checked_path(folder, user)
    claim_disks(root, claims, as_one_node, None, unshared=advice)


def wait_until_visible(place: Place) -> bool:
    """Whether `place`, made by another rank, exists here. A network disk gets time to show it."""
    may_lag = isinstance(place, Path) and not is_local(place.parent.resolve())
    deadline = time.monotonic() + may_lag * _VISIBLE_WITHIN_SECONDS
    while not (exists := _exists(place)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return exists


def _exists(place: Place) -> bool:
    """A path is asked for directly, since NFS would answer a listing from its cache."""
    return (
        place.exists() if isinstance(place, Path) else place.name in storage(place.parent).entries()
    )
