"""One integer from every rank of several nodes, in the time that one message takes over the link.

gloo sends a message only after the receiver has posted its receive, which normally costs a round
trip. So each `collect` already posts the receives of the next `collect`.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._link import relays
from zpp_comm._torch_internals import unprofiled
from zpp_core import Topology

# All other messages of the group have the tag 0, and must not meet a receive that is posted early.
_TAG = 1


class Ballots:
    """`group` has all ranks, on the host. `from_node` collects the numbers of this node's ranks."""

    def __init__(
        self, topology: Topology, group: dist.ProcessGroup, from_node: Callable[[int], list[int]]
    ) -> None:
        self._topology, self._group, self._from_node = topology, group, from_node
        self._listeners, self._speakers = relays(topology)
        self._next: tuple[Tensor, list[dist.Work]] | None = None

    def collect(self, number: int) -> list[int]:
        """The `number` of each rank, in rank order. All ranks call it together."""
        with unprofiled():
            numbers, works = self._next or self._ask()
            # Post the next receives before sending: once a peer has our number, it may finish and
            # close its connections, and posting would then fail.
            self._next = self._ask()
            ours = self._part(numbers, self._topology.node)
            ours.copy_(torch.tensor(self._from_node(number), device="cpu"))
            works += [self._group.send([ours], rank, _TAG) for rank in self._listeners]
        for work in works:
            work.wait()
        return numbers.tolist()

    def _ask(self) -> tuple[Tensor, list[dist.Work]]:
        numbers = torch.empty(self._topology.world_size, dtype=torch.int64, device="cpu")
        parts = ((self._part(numbers, node), rank) for node, rank in self._speakers.items())
        return numbers, [self._group.recv([part], rank, _TAG) for part, rank in parts]

    def _part(self, numbers: Tensor, node: int) -> Tensor:
        ranks = self._topology.ranks_of(node)
        return numbers[ranks.start : ranks.stop]
