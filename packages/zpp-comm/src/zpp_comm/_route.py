"""The two hops of a collective: between nodes, and inside each node.

Only ranks with the same local rank talk across nodes, and each about its own part. So a byte
crosses once to each node that needs it.

Note [Pipeline]
A job is a generator that yields while one hop of one chunk travels. `pipeline` starts a chunk while
those before it are in their hops. The order of launches depends only on the number of jobs, so it
is the same on all ranks.
"""

from collections.abc import Generator, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._chunks import Chunk
from zpp_comm._messages import Scatter
from zpp_comm._node import share_rows, sum_in_fp32, trade_parts
from zpp_comm._spans import aligned
from zpp_comm._transfer import Meter, share

_DONE = object()
Gather = Generator[None, None, Tensor]


class Route:
    """Consecutive ranks: `node` within a node, and `cross` between nodes unless there is one."""

    def __init__(
        self,
        cross: dist.ProcessGroup | None,
        node: dist.ProcessGroup,
        allocate: Allocate,
        chunk_elements: int,
    ) -> None:
        self._cross = cross if cross is not None and cross.size() > 1 else None
        self._node, self.allocate, self.chunk_elements = node, allocate, chunk_elements
        self._nodes, self._index = (1, 0) if cross is None else (cross.size(), cross.rank())
        self.size = self._nodes * node.size()
        self._meter = Meter()

    def take_traffic(self) -> dict[str, float]:
        """The fields of a `Traffic`, since the last call."""
        return self._meter.take(self._node.size())

    def take_bytes(self) -> int:
        return int(sum(n for field, n in self.take_traffic().items() if field.endswith("_bytes")))

    def messages(self, nbytes: int) -> tuple[Tensor, Tensor]:
        """Room for every rank's message, to `spread`, and this rank's place in it."""
        messages = self.allocate((self._node.size(), self._nodes, aligned(nbytes)), torch.uint8)
        ours, padding = messages[self._node.rank()].tensor_split([nbytes], 1)
        if nbytes < aligned(nbytes):  # It goes round the node.
            padding.zero_()
        return messages, ours[self._index]

    def spread(self, messages: Tensor, nbytes: int) -> Gather:
        """Every rank's padded message, by node and local rank. Between nodes first, if any."""
        if self._cross is not None:
            ours = messages[self._node.rank(), :, :nbytes]
            transfer = share(self._cross, ours, self._meter, "weight")
            yield
            transfer.wait()
        if self._node.size() > 1:
            transfer = share_rows(messages, self._node)
            yield
            transfer.wait()
        return messages.transpose(0, 1)

    def spread_chunk(self, chunk: Chunk, row: Tensor) -> Gather:
        messages, mine = self.messages(chunk.message_bytes)
        chunk.encode(row, mine, self.allocate)
        return self.spread(messages, chunk.message_bytes)

    def gather(self, chunk: Chunk, rows: Tensor, row: Tensor) -> Iterator[None]:
        """Fill the chunk in `rows`. Our own is decoded too, so all ranks have the same result."""
        chunk.decode((yield from self.spread_chunk(chunk, row)), rows, self.allocate)

    def reduce(
        self, chunk: Chunk, row: Tensor, rows: Tensor, factor: float, stream: int
    ) -> Iterator[None]:
        """Fill the chunk in `row` with `factor` times the sum of all ranks' rows for this one.

        It yields in the first hop, between the two, and in the second.
        """
        by_local_rank = rows.view(self._nodes, self._node.size(), -1).transpose(0, 1)
        transfer, parts = trade_parts(
            chunk.take(by_local_rank, self.allocate), self._node, self.allocate
        )
        del rows, by_local_rank
        yield
        transfer.wait()
        sums = sum_in_fp32(parts, self.allocate).mul_(factor)
        del parts
        total = sums[self._index]
        if self._cross is not None:
            yield
            wires = [chunk.wire.for_stream(stream)] * self._nodes
            nbytes = [chunk.message_bytes] * self._nodes
            scatter = Scatter(
                self._cross, sums, wires, nbytes, chunk.dtype, self.allocate, self._meter
            )
            yield
            scatter.add_to(total)
        chunk.put(self.allocate(total.shape, chunk.dtype).copy_(total), row)


def pipeline(jobs: Iterable[Iterator[None]]) -> None:
    """See Note [Pipeline]."""
    running: list[Iterator[None]] = []
    for job in jobs:
        running = advance([job, *running])
    while running:
        running = advance(running)


def advance(jobs: list[Iterator[None]]) -> list[Iterator[None]]:
    return [job for job in jobs if next(job, _DONE) is not _DONE]
