"""The collectives that cross between nodes, and the count of what they send."""

from collections import Counter
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor

import zpp_quant
from zpp_comm._groups import Groups
from zpp_quant import Handle, QuantizedTensor

Kind = Literal["gradient_bytes", "weight_bytes", "control_bytes"]
Pending = Handle | dist.Work | None
# Enough to keep the link busy. The step's scratch memory is that of so many buckets.
BUCKETS_IN_FLIGHT = 4


class Link:
    """Every `rows` has a row for each node. The collectives are asynchronous.

    They do not compare the ranks' arguments, which all follow from the same partition.
    """

    def __init__(self, groups: Groups) -> None:
        self._group = groups.cross
        self._topology = groups.topology
        self._sent: Counter[Kind] = Counter()

    def reduce(self, kind: Kind, rows: Tensor, format: str, block_size: int, seed: int) -> Pending:
        """Add the other nodes' versions of this node's row to it. That happens only in `wait`."""
        if self._topology.nodes == 1:
            return None
        mine, group = rows[self._topology.node], self._group
        options: dict[str, Any] = {}
        if format != "exact":
            options = {"block_size": block_size, "rotate": True, "seed": seed}
        handle = zpp_quant.reduce_scatter(
            mine, rows, format, group=group, async_op=True, check=False, **options
        )
        return self._counted(kind, handle)

    def gather(self, kind: Kind, rows: Tensor | QuantizedTensor) -> Pending:
        """Send this node's row to every other node, and fill in theirs."""
        node, nodes = self._topology.node, self._topology.nodes
        if nodes == 1:
            return None
        if isinstance(rows, QuantizedTensor):
            handle = zpp_quant.all_gather(
                rows, rows[node], group=self._group, async_op=True, check=False
            )
            return self._counted(kind, handle)
        self._count(kind, rows[node].nbytes * (nodes - 1))
        work: dist.Work = dist.all_gather(list(rows), rows[node], group=self._group, async_op=True)
        return work

    def take_count(self) -> Counter[Kind]:
        """The bytes that have left this node since the last call."""
        sent, self._sent = self._sent, Counter()
        return sent

    def _counted(self, kind: Kind, handle: Handle | None) -> Pending:
        self._count(kind, 0 if handle is None else handle.sent_bytes)
        return handle

    def _count(self, kind: Kind, nbytes: int) -> None:
        # The ranks of a node have the same buckets, so each sends what this one does.
        self._sent[kind] += nbytes * self._topology.ranks_per_node


def wait(pending: Pending) -> None:
    if pending is not None:
        pending.wait()
