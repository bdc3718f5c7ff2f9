"""Messages between the ranks of a group, straight between the callers' buffers.

Note [No names]
The k-th message from rank A to rank B fills the k-th receive that B posts for A. So all ranks start
their transfers in the same order, and each waits for every one that it has started.

Note [Collectives on GPUs]
After NCCL's send or receive, torch cannot reuse the tensor's whole storage until the host has seen
the GPU finish with it, so memory grows with every unit that the host runs ahead. After a collective
that has been waited for, the memory is free at once. So GPUs use only collectives.

A GPU's tensors can also go over a gloo group, through the host's memory. Then nothing waits on the
GPU, so such a message may be on its way for many steps.

Note [Order of posting]
gloo sends a message once the receiver has asked for it, and that request shares a connection with
the data going the other way. So between nodes a rank posts its receives first: queued behind its
own data, the request would keep the link's other direction idle. Inside a node it sends first:
gloo's socket thread spins while data arrives on a connection that is being written to.
"""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._torch_internals import unprofiled


@dataclass
class Meter:
    """The bytes counted by this rank's transfers, and its host's waits, by kind of message.

    `over_link` counts the bytes of the whole node.
    """

    sent_bytes: Counter[str] = field(default_factory=Counter)
    waited_nanoseconds: Counter[str] = field(default_factory=Counter)

    def take(self) -> dict[str, float]:
        """The fields of a `Traffic` since the last call."""
        fields: dict[str, float] = {
            f"{kind}_bytes": count for kind, count in self.sent_bytes.items()
        }
        fields |= {f"{kind}_wait_seconds": t / 1e9 for kind, t in self.waited_nanoseconds.items()}
        self.sent_bytes.clear()
        self.waited_nanoseconds.clear()
        return fields


Start = Callable[[dist.ProcessGroup, Sequence[Tensor], Sequence[Tensor]], list[dist.Work]]


class Transfer:
    """`outgoing` and `incoming` have a contiguous tensor for each other rank, in rank order.

    Unlike gloo's collectives, a transfer takes one hop, and needs no worker thread and, for CPU
    tensors, no staging copy. It owns the tensors until `wait`. See Note [No names]. If `start` is
    given, it launches a collective in the place of the sends and receives. The meter counts
    `counted_bytes`, which by default are those of `outgoing`. For `in_node`, see
    Note [Order of posting].
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        outgoing: Sequence[Tensor],
        incoming: Sequence[Tensor],
        meter: Meter | None = None,
        kind: str = "",
        start: Start | None = None,
        *,
        counted_bytes: int | None = None,
        in_node: bool = False,
    ) -> None:
        self._outgoing, self._incoming, self._meter, self._kind = outgoing, incoming, meter, kind
        self._stream, self._staged = _stream_of(incoming), list[tuple[Tensor, Tensor]]()
        if self._stream is not None and group.name() == "gloo":
            on_host = {message: message.cpu() for message in set(outgoing)}
            rooms = {message: torch.empty_like(message, device="cpu") for message in incoming}
            self._staged = list(rooms.items())
            outgoing, incoming = [on_host[m] for m in outgoing], [rooms[m] for m in incoming]
        is_empty = not incoming or (start is not None and not incoming[0].numel())
        start = start or functools.partial(_start, in_node=in_node)
        self._works = [] if is_empty else start(group, outgoing, incoming)
        if meter is not None:
            if counted_bytes is None:
                counted_bytes = sum(message.nbytes for message in outgoing)
            meter.sent_bytes[kind] += counted_bytes

    def wait(self) -> None:
        """On a GPU this makes the current stream wait, not the host. A second call does nothing."""
        started = time.perf_counter_ns()
        while self._works:
            self._works.pop(0).wait()
        while self._staged:
            Tensor.copy_(*self._staged.pop())
        if self._meter is not None:
            self._meter.waited_nanoseconds[self._kind] += time.perf_counter_ns() - started
        if (stream := _stream_of(self._incoming)) is not None and stream != self._stream:
            for message in (*self._outgoing, *self._incoming):
                # The stream that started the transfer must not reuse the memory too early.
                message.record_stream(stream)
        self._outgoing = self._incoming = ()


class _Travelling(Protocol):
    @property
    def transfer(self) -> Transfer | None: ...


def drain(unread: Iterable[_Travelling | None]) -> None:
    """Wait for the transfers in flight, which other nodes may still need when this job ends."""
    with contextlib.suppress(RuntimeError):  # A node that has ended needs nothing more.
        for each in unread:
            if each is not None and each.transfer is not None:
                each.transfer.wait()


def others(group: dist.ProcessGroup) -> list[int]:
    return [*range(rank := group.rank()), *range(rank + 1, group.size())]


def share(group: dist.ProcessGroup, rows: Tensor) -> Transfer:
    """Send this rank's row to all others of its node, and fill in theirs."""
    incoming = list(rows.unbind())
    mine = incoming.pop(group.rank())
    return Transfer(group, [mine] * len(incoming), incoming, in_node=True)


def _stream_of(tensors: Sequence[Tensor]) -> torch.Stream | None:
    is_on_gpu = tensors and not tensors[0].is_cpu
    return torch.accelerator.current_stream(tensors[0].device) if is_on_gpu else None


def _start(
    group: dist.ProcessGroup, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], in_node: bool
) -> list[dist.Work]:
    if incoming[0].is_cpu:
        sides, peers = ((group.recv, incoming), (group.send, outgoing)), others(group)
        with unprofiled():
            return [
                post([message], peer, 0)
                for post, messages in (reversed(sides) if in_node else sides)
                for message, peer in zip(messages, peers, strict=True)
                if message.numel()
            ]
    # See Note [Collectives on GPUs]. This rank sends itself nothing.
    rank, nothing = group.rank(), incoming[0][:0]
    outputs, inputs = ([*side[:rank], nothing, *side[rank:]] for side in (incoming, outgoing))
    return [dist.all_to_all(outputs, inputs, group, async_op=True)]
