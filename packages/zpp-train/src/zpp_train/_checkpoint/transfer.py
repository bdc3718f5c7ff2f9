"""Bytes between the hosts of ranks. None of it is unpickled."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_optim._agreement import gather_bytes
from zpp_train._checkpoint.rank_files import Block
from zpp_train._job.agreement import agreement

# A rank holds this much of each stream in memory at a time.
BLOCK_BYTES = 4 << 20
# All ranks synchronize after so many blocks, so that an idle rank's wait does not time out during a
# long transfer.
_BLOCKS_BETWEEN_MEETINGS = 8


class Stream(NamedTuple):
    size: int
    blocks: Iterable[Block]


def gathered(value: object, group: dist.ProcessGroup | None) -> list[Any]:
    """Each rank's `value`, as JSON."""
    return [json.loads(each) for each in gather_bytes(json.dumps(value).encode(), group)]


def exchange(
    streams: Mapping[int, Stream],
    receive: Callable[[int, bytearray], object],
    group: dist.ProcessGroup,
) -> None:
    """Send each stream to the rank that is its key, which may be this one. `group` is gloo's.

    `receive` gets the sender and its next block. If it raises, or a stream does, all ranks raise,
    and what they have received is worthless.
    """
    rank, sizes = group.rank(), gathered([(to, each.size) for to, each in streams.items()], group)
    coming = {at: size for at, pairs in enumerate(sizes) for to, size in pairs if to == rank}
    longest = max((size for pairs in sizes for _, size in pairs), default=0)
    readers = {to: _Reader(stream.blocks) for to, stream in streams.items()}
    going = {to: stream.size for to, stream in streams.items()}
    starts = range(0, longest, BLOCK_BYTES)
    for first in range(0, len(starts), _BLOCKS_BETWEEN_MEETINGS):
        errors: list[Exception] = []
        for start in starts[first : first + _BLOCKS_BETWEEN_MEETINGS]:
            sent, received = _buffers(going, start), _buffers(coming, start)
            for to, block in sent.items():
                _unless_failed(errors, readers[to].fill, block)
            _swap(sent, received, group)
            for sender, block in received.items():
                _unless_failed(errors, receive, sender, sent[rank] if sender == rank else block)
        with agreement(group):
            if errors:
                raise errors[0]


def passed_on(data: bytes, targets: Iterable[int], group: dist.ProcessGroup) -> bytes:
    """Send `data` from the one rank that has `targets`, and return what arrives. All call this."""
    received = bytearray()
    streams = {rank: Stream(len(data), [data]) for rank in targets}
    exchange(streams, lambda _, block: received.extend(block), group)
    return bytes(received)


def _swap(
    sent: Mapping[int, bytearray], received: Mapping[int, bytearray], group: dist.ProcessGroup
) -> None:
    works = []
    for other in received.keys() - {group.rank()}:
        works.append(dist.irecv(_as_tensor(received[other]), group=group, group_src=other))
    for other in sent.keys() - {group.rank()}:
        works.append(dist.isend(_as_tensor(sent[other]), group=group, group_dst=other))
    for work in filter(None, works):
        work.wait()


def _buffers(sizes: Mapping[int, int], start: int) -> dict[int, bytearray]:
    left = {rank: size - start for rank, size in sizes.items()}
    return {rank: bytearray(min(size, BLOCK_BYTES)) for rank, size in left.items() if size > 0}


def _as_tensor(block: bytearray) -> Tensor:
    return torch.frombuffer(block, dtype=torch.uint8)


def _unless_failed(errors: list[Exception], function: Callable[..., object], *args: Any) -> None:
    """Collect an error instead of raising it: the rank must go on communicating until all agree."""
    try:
        if not errors:
            function(*args)
    except Exception as error:
        errors.append(error)


class _Reader:
    """Reads a stream of blocks of any sizes into buffers of other sizes."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks, self._rest = iter(blocks), memoryview(b"")

    def fill(self, out: bytearray) -> None:
        at = 0
        while at < len(out):
            self._rest = self._rest or memoryview(next(self._blocks))
            size = min(len(self._rest), len(out) - at)
            out[at : at + size], self._rest = self._rest[:size], self._rest[size:]
            at += size
