"""The collectives, on checked arguments. Each is a generator that yields while data travels.

Note [Launch order]
A collective carries no name: the k-th one on this rank meets the k-th one on every other. So none
is launched from a callback, or from a `wait` that ranks may reach in different orders.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_quant._tensor import QuantizedTensor
from zpp_quant._wire import Encoding, Wire, message_bytes, message_parts


@dataclass(frozen=True)
class Hop:
    work: dist.Work
    sent_bytes: int
    incoming: Tensor


class Handle:
    """A collective in flight. It owns its buffers, and writes the result only in `wait`.

    A collective returns one when it is given `async_op=True`. Do not build one yourself.

    Args:
        hops: the collective's rounds of messages.

    Attributes:
        sent_bytes (int): the data that this rank has sent for it, which is all of it after `wait`.
    """

    def __init__(self, hops: Iterator[Hop]) -> None:
        self.sent_bytes = 0
        self._hops = hops
        self._hop: Hop | None = None
        self._advance()

    def wait(self) -> bool:
        """Finish the collective. On a GPU this makes the current stream wait, not the host.

        Returns:
            True, as torch's handles do.
        """
        while self._hop is not None:
            self._advance()
        return True

    def _advance(self) -> None:
        """Finish the hop in flight, and start the next if there is one."""
        if self._hop is not None:
            self._hop.work.wait()
            incoming = self._hop.incoming
            if incoming.is_cuda:  # It may have been allocated on another stream.
                incoming.record_stream(torch.cuda.current_stream(incoming.device))
        self._hop = next(self._hops, None)
        if self._hop is not None:
            self.sent_bytes += self._hop.sent_bytes


def gather(
    outs: Sequence[Tensor],
    mine: Tensor,
    wires: Sequence[Wire],
    dtype: torch.dtype,
    group: dist.ProcessGroup,
) -> Iterator[Hop]:
    """Every rank decodes every message, its own too, so all have the same result.

    `wires` has one for each of `outs`, and exact values travel as `dtype`.
    """
    rank, messages = group.rank(), _messages(mine, len(outs), _room(wires, outs, dtype))
    wires[rank].for_stream(rank).write(messages[rank], mine, dtype)
    yield from _trade_with_all(messages, group)
    for sender, out in enumerate(outs):
        wires[sender].for_stream(sender).read(messages[sender], out, dtype)


def gather_codes(
    out: QuantizedTensor, mine: QuantizedTensor, group: dist.ProcessGroup
) -> Iterator[Hop]:
    scheme, dtype, sizes = mine._scheme, mine.dtype, (mine.codes.numel(), mine.scales.numel())
    messages = _messages(mine.codes, group.size(), message_bytes(*sizes))
    codes, scales = message_parts(messages, *sizes)
    messages[group.rank()].zero_()  # The gap between the two is sent too.
    codes[group.rank()], scales[group.rank()] = mine.codes.view(-1), mine.scales.view(-1)
    yield from _trade_with_all(messages, group)
    out.codes.view(codes.shape).copy_(codes)
    out.scales.view(scales.shape).copy_(scales)
    out._describe(scheme, dtype)


def scatter(
    parts: Sequence[Tensor],
    out: Tensor | None,
    wires: Sequence[Wire],
    average: bool,
    group: dist.ProcessGroup,
) -> Generator[Hop, None, Tensor]:
    """Sum part r of every rank on rank r, in fp32: its own exactly, then the others' in order.

    `wires` has one for each part. The sum is returned, and is `out` if that is given and can hold
    it.
    """
    rank, size, dtype = group.rank(), group.size(), parts[0].dtype
    peers = [peer for peer in range(size) if peer != rank]
    nbytes = _room(wires, parts, dtype)
    outgoing, incoming = (_messages(parts[rank], len(peers), nbytes) for _ in range(2))
    for message, peer in zip(outgoing, peers, strict=True):
        wires[peer].for_stream((1 + rank) * size + peer).write(message, parts[peer], dtype)
    if outgoing.numel():
        rows = [int(peer != rank) for peer in range(size)]
        work = dist.all_to_all_single(incoming, outgoing, rows, rows, group=group, async_op=True)
        yield Hop(work, outgoing.nbytes, incoming)
    if out is None or out.dtype != torch.float32:
        out = parts[rank].new_empty(len(parts[rank]), dtype=torch.float32)
    out.copy_(parts[rank])
    for message, peer in zip(incoming, peers, strict=True):
        wires[rank].for_stream((1 + peer) * size + rank).read(message, out, dtype, add=True)
    return out.div_(size) if average else out


def ranges(size: int, encoding: Encoding, group: dist.ProcessGroup) -> list[slice]:
    """Whole blocks for each rank to sum. The last ranges may be short, or lie past the end."""
    unit = 1 if encoding.is_exact else encoding.block_size
    share = -(-size // (unit * group.size())) * unit
    return [slice(rank * share, (rank + 1) * share) for rank in range(group.size())]


def reduce_all(
    parts: Sequence[Tensor], wires: Sequence[Wire], average: bool, group: dist.ProcessGroup
) -> Iterator[Hop]:
    """Each rank sums one of the parts, and sends it to all."""
    if group.size() > 1:
        total = yield from scatter(parts, None, wires, average, group)
        yield from gather(parts, total, wires, parts[0].dtype, group)


def _room(wires: Sequence[Wire], parts: Sequence[Tensor], dtype: torch.dtype) -> int:
    """The bytes of the longest message, rounded up so that the next is aligned for `dtype`."""
    pairs = zip(wires, parts, strict=True)
    room = max(wire.message_bytes(len(part), dtype) for wire, part in pairs)
    return room + -room % dtype.itemsize


def _messages(like: Tensor, count: int, nbytes: int) -> Tensor:
    # Even empty rows must start at multiples of four bytes, to be viewed as floats.
    return like.new_empty(count, nbytes or 4, dtype=torch.uint8)[:, :nbytes]


def _trade_with_all(messages: Tensor, group: dist.ProcessGroup) -> Iterator[Hop]:
    mine = messages[group.rank()]
    if group.size() > 1 and mine.numel():
        work = dist.all_gather(list(messages), mine, group=group, async_op=True)
        yield Hop(work, mine.nbytes * (group.size() - 1), messages)
