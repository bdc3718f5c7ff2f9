"""The two collectives that cross between nodes, and the count of what they send."""

from collections import Counter
from typing import Literal

import torch.distributed as dist
from torch import Tensor

from zpp_comm._groups import Groups

Kind = Literal["gradient_bytes", "weight_bytes", "control_bytes"]


class Link:
    """Both collectives are asynchronous, and own their buffers until `wait` returns."""

    def __init__(self, groups: Groups) -> None:
        self._group = groups.cross
        self._topology = groups.topology
        self._sent: Counter[Kind] = Counter()

    def scatter(self, kind: Kind, outgoing: Tensor, incoming: Tensor) -> dist.Work | None:
        """Trade one row with each other node. Both tensors have a row for each, in node order."""
        if self._topology.nodes == 1:
            return None
        self._count(kind, outgoing.nbytes)
        rows = [int(node != self._topology.node) for node in range(self._topology.nodes)]
        work: dist.Work = dist.all_to_all_single(
            incoming, outgoing, rows, rows, group=self._group, async_op=True
        )
        return work

    def gather(self, kind: Kind, rows: Tensor) -> dist.Work | None:
        """Send this node's row of `rows` to every other node, and fill in theirs."""
        if self._topology.nodes == 1:
            return None
        mine = rows[self._topology.node]
        self._count(kind, mine.nbytes * (self._topology.nodes - 1))
        work: dist.Work = dist.all_gather(list(rows), mine, group=self._group, async_op=True)
        return work

    def take_count(self) -> Counter[Kind]:
        """The bytes that have left this node since the last call."""
        sent, self._sent = self._sent, Counter()
        return sent

    def _count(self, kind: Kind, nbytes: int) -> None:
        # The ranks of a node have the same buckets, so each sends what this one does.
        self._sent[kind] += nbytes * self._topology.ranks_per_node


def wait(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()
