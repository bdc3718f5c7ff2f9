"""The two hops of a collective: between nodes, and inside each node.

Only ranks with the same local rank talk across nodes, and each about its own part. So a byte
crosses once to each node that needs it.

Note [Pipeline]
A job is a generator that yields while one hop of one chunk travels. `pipeline` starts a chunk while
the one before it is in its first hop, and the one before that in its second. The order of launches
depends only on the number of jobs, so it is the same on all ranks.
"""

from collections.abc import Generator, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

import zpp_quant
from zpp_comm._chunks import Chunk

_DONE = object()


class Route:
    """Consecutive ranks: `node` within a node, and `cross` between nodes unless there is one."""

    def __init__(self, cross: dist.ProcessGroup | None, node: dist.ProcessGroup) -> None:
        self._cross, self._node = cross, node
        self._nodes = 1 if cross is None else cross.size()
        self.size = self._nodes * node.size()
        self._sent_bytes = 0

    def take_count(self) -> int:
        """The bytes that have left this node since the last call. Its ranks all send as many."""
        sent, self._sent_bytes = self._sent_bytes, 0
        return sent * self._node.size()

    def spread(self, message: Tensor) -> Generator[None, None, Tensor]:
        """Every rank's flat `message`, in rank order."""
        by_node = yield from _gather(message, self._cross)
        self._sent_bytes += message.nbytes * (self._nodes - 1)
        by_local_rank = yield from _gather(by_node, self._node)
        return by_local_rank.transpose(0, 1).reshape(self.size, -1)

    def gather(self, chunk: Chunk, rows: Tensor, row: Tensor) -> Iterator[None]:
        """Fill the chunk in `rows`. Our own is decoded too, so all ranks have the same result."""
        chunk.decode((yield from self.spread(chunk.encode(row))), rows)

    def reduce(
        self, chunk: Chunk, row: Tensor, rows: Tensor, factor: float, stream: int
    ) -> Iterator[None]:
        """Fill the chunk in `row` with `factor` times the sum of all ranks' rows for this one."""
        values = chunk.take(rows.view(self._nodes, self._node.size(), -1).transpose(0, 1))
        sums = values.new_empty(self._nodes, chunk.size, dtype=torch.float32)
        yield from _finish(
            zpp_quant.reduce_scatter(
                sums, values, "exact", group=self._node, async_op=True, check=False
            )
        )
        del values
        total = sums.mul_(factor)[0 if self._cross is None else self._cross.rank()]
        if self._nodes > 1:
            sent = yield from _finish(
                zpp_quant.reduce_scatter(
                    total,
                    sums.to(chunk.dtype) if chunk.encoding.is_exact else sums,
                    **chunk.encoding.options(stream),
                    group=self._cross,
                    async_op=True,
                    check=False,
                )
            )
            self._sent_bytes += sent  # only now: other chunks have added theirs meanwhile
        chunk.put(total.to(chunk.dtype), row)


def pipeline(jobs: Iterable[Iterator[None]]) -> None:
    """See Note [Pipeline]."""
    running: list[Iterator[None]] = []
    for job in jobs:
        running = _advance([job, *running])
    while running:
        running = _advance(running)


def _advance(jobs: list[Iterator[None]]) -> list[Iterator[None]]:
    return [job for job in jobs if next(job, _DONE) is not _DONE]


def _gather(mine: Tensor, group: dist.ProcessGroup | None) -> Generator[None, None, Tensor]:
    if group is None or group.size() == 1:
        return mine[None]
    rows = mine.new_empty(group.size(), *mine.shape)
    work = dist.all_gather(list(rows), mine, group=group, async_op=True)
    yield
    work.wait()
    return rows


def _finish(handle: zpp_quant.Handle | None) -> Generator[None, None, int]:
    assert handle is not None
    yield
    handle.wait()
    return handle.sent_bytes
