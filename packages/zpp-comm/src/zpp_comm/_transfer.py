"""One message to and from each other rank of a group, straight between the callers' buffers.

Note [No names]
The k-th message from one rank to another meets that rank's k-th buffer for it. So all ranks start
their transfers in the same order, and each waits for every one that it has started.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._torch_internals import unprofiled


@dataclass
class Meter:
    """What one rank has sent, and how long its host has waited, for each kind of message."""

    sent_bytes: Counter[str] = field(default_factory=Counter)
    waited_nanoseconds: Counter[str] = field(default_factory=Counter)

    def take(self, ranks_per_node: int) -> dict[str, float]:
        """The fields of a `Traffic`, since the last call. The ranks of a node all send as much."""
        fields: dict[str, float] = {
            f"{kind}_bytes": count * ranks_per_node for kind, count in self.sent_bytes.items()
        }
        fields |= {f"{kind}_wait_seconds": t / 1e9 for kind, t in self.waited_nanoseconds.items()}
        self.sent_bytes.clear()
        self.waited_nanoseconds.clear()
        return fields


class Transfer:
    """`outgoing` and `incoming` have a contiguous tensor for each other rank, in rank order.

    Unlike gloo's collectives, this takes one hop, and needs no worker thread and no staging copy.
    It owns the tensors until `wait`. See Note [No names].
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        outgoing: Sequence[Tensor],
        incoming: Sequence[Tensor],
        meter: Meter | None = None,
        kind: str = "",
    ) -> None:
        self._outgoing, self._incoming, self._meter, self._kind = outgoing, incoming, meter, kind
        self._works = _start(group, outgoing, incoming) if incoming and incoming[0].numel() else []
        if meter is not None:
            meter.sent_bytes[kind] += sum(message.nbytes for message in outgoing)

    def wait(self) -> None:
        """On a GPU this makes the current stream wait, not the host. A second call does nothing."""
        started = time.perf_counter_ns()
        while self._works:
            self._works.pop(0).wait()
        if self._meter is not None:
            self._meter.waited_nanoseconds[self._kind] += time.perf_counter_ns() - started
        for message in self._incoming:
            if message.is_cuda:  # It may have been allocated on another stream.
                message.record_stream(torch.cuda.current_stream(message.device))
        self._outgoing = self._incoming = ()


def others(group: dist.ProcessGroup) -> list[int]:
    return [rank for rank in range(group.size()) if rank != group.rank()]


def share(
    group: dist.ProcessGroup, rows: Tensor, meter: Meter | None = None, kind: str = ""
) -> Transfer:
    """Send this rank's row to all others, and fill in theirs."""
    incoming = list(rows.unbind())
    mine = incoming.pop(group.rank())
    return Transfer(group, [mine] * len(incoming), incoming, meter, kind)


def _start(
    group: dist.ProcessGroup, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
) -> list[dist.Work]:
    receives, sends = (list(zip(side, others(group), strict=True)) for side in (incoming, outgoing))
    if incoming[0].is_cpu:
        with unprofiled():
            works = [group.recv([message], peer, 0) for message, peer in receives]
            return works + [group.send([message], peer, 0) for message, peer in sends]
    # NCCL runs a batch as one operation. One by one, two ranks would each wait for the other.
    batch = [
        dist.P2POp(operation, message, group=group, group_peer=peer)
        for operation, pairs in ((dist.irecv, receives), (dist.isend, sends))
        for message, peer in pairs
    ]
    return list(dist.batch_isend_irecv(batch))
