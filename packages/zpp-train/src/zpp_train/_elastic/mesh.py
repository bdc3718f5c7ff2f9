"""One rank's links to the ranks of the other nodes of its group."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from zpp_core import Topology
from zpp_train._elastic import door as doors
from zpp_train._elastic.link import Broken, Link
from zpp_train._elastic.pulse import Pulse
from zpp_train._elastic.roster import Roster

# The labels of messages. Those from `CROSSINGS` up are the exchange's.
SYNCHRONIZE, CHECKSUMS, HANDOVER, CROSSINGS = range(4)


class Work(NamedTuple):
    wait: Callable[[], object]


class Mesh:
    """Acts as a gloo group of all ranks for `Transfer`. Messages carry the current `label`.

    Attributes:
        links: by rank. Those that could not be connected are closed.
        steps: this rank's step count. A wait fails if another node has synchronized at an earlier
            step.
    """

    def __init__(
        self, roster: Roster, node: int, local_rank: int, door: doors.Door, pulse: Pulse
    ) -> None:
        sizes = [len(each.ports) for each in roster.nodes]
        rank, name = sum(sizes[:node]) + local_rank, roster.name
        self.roster, self.topology = roster, Topology.of(sizes, rank)
        self.label, self.steps = CROSSINGS, 0
        addresses = [address for each in roster.nodes for address in each.addresses]
        deadline, self._unreached = time.monotonic() + doors.CONNECT_SECONDS, set[int]()

        def connect(peer: int) -> Link:
            if peer < rank:
                connection = doors.visit(addresses[peer], name, rank)
            else:
                connection = door.admit(name, peer, deadline - time.monotonic())
            if connection is None:
                self._unreached.add(peer)
            return Link(connection, pulse)

        peers = [peer for peer in range(sum(sizes)) if self.topology.node_of(peer) != node]
        with ThreadPoolExecutor(len(addresses)) as threads:
            self.links = dict(zip(peers, threads.map(connect, peers), strict=True))
        for peer, link in self.links.items():
            fellows = self.topology.ranks_of(self.topology.node_of(peer))
            link.fellows = [self.links[each] for each in fellows]

    @property
    def has_gaps(self) -> bool:
        return bool(self._unreached)

    def is_broken(self) -> bool:
        return self._is_out_of_step() or any(link.is_closed for link in self.links.values())

    def meet_to_synchronize(self) -> None:
        """Raise unless all nodes call this after the same step."""
        for link in self.links.values():
            link.send(SYNCHRONIZE, str(self.steps).encode())
        if any(int(link.receive(SYNCHRONIZE)) != self.steps for link in self.links.values()):
            raise Broken("the nodes synchronize at different steps")

    def stop_sending(self, *, for_good: bool = False) -> None:
        for link in self.links.values():
            link.stop_sending(for_good=for_good)

    def close(self) -> tuple[set[str], set[str]]:
        """Wait for the links to close, after `stop_sending`.

        Returns the names of the nodes that left for the meeting too, and of those never reached.
        """
        for link in self.links.values():
            link.wait_until_closed()
        left = {peer for peer, link in self.links.items() if link.has_left}
        gone = self._names(set(self.links) - left)
        return self._names(left) - gone, self._names(self._unreached)

    def cut(self) -> None:
        for link in self.links.values():
            link.cut()

    def rank(self) -> int:
        return self.topology.rank

    def size(self) -> int:
        return self.topology.world_size

    def name(self) -> str:
        return "gloo"

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int) -> Work:
        self.links[peer].send(self.label, bytes_of(*tensors))
        return Work(bool)

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int) -> Work:
        link, label, (out,) = self.links[peer], self.label, tensors
        return Work(lambda: fill(out, link.receive(label, self._is_out_of_step)))

    def _is_out_of_step(self) -> bool:
        marks = (link.peek(SYNCHRONIZE) for link in self.links.values())
        return any(mark is not None and int(mark) < self.steps for mark in marks)

    def _names(self, ranks: set[int]) -> set[str]:
        return {self.roster.nodes[self.topology.node_of(rank)].name for rank in ranks}


def bytes_of(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes()


def fill(out: Tensor, data: bytearray) -> None:
    if len(data) != out.nbytes:
        raise ValueError(f"another node has sent {len(data)} bytes in the place of {out.nbytes}")
    if data:
        out.copy_(torch.frombuffer(data, dtype=out.dtype).view(out.shape))
