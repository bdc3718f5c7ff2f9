"""The two hops of a collective: between nodes, and inside each node.

Note [Stand-ins]
On each node, one rank *stands in* for a given rank of the job: the one whose rank is the same
modulo the node's size. Across nodes, a rank's part of a collective travels only between that rank
and its stand-ins. So a byte crosses once to each node that needs it. On equal nodes those ranks
have the same local rank.

A node lays the job's parts out in a *grid*, in rank order, with a column for each of its ranks. If
the nodes are unequal, the grid may begin and end with blank cells.

Note [Pipeline]
A job is a generator that yields while one hop of one chunk travels. `pipeline` starts a chunk while
those before it are in their hops. The order of launches depends only on the number of jobs, so it
is the same on all ranks.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._chunks import Chunk
from zpp_comm._link import over_link
from zpp_comm._messages import Wire, new_messages
from zpp_comm._node import share_rows, sum_in_fp32, trade_parts
from zpp_comm._spans import aligned, copy_bytes
from zpp_comm._transfer import Meter, Transfer
from zpp_core import Topology

_DONE = object()
Gather = Generator[None, None, Tensor]


class Hops(NamedTuple):
    """The groups of a `Route`, over all ranks or some consecutive ones. One node uses no `link`."""

    topology: Topology
    link: dist.ProcessGroup
    node: dist.ProcessGroup
    empty: Allocate


class Route:
    """See Note [Stand-ins]."""

    def __init__(self, hops: Hops, chunk_elements: int) -> None:
        self._hops, self._node, self._topology = hops, hops.node, (topology := hops.topology)
        self.allocate, self.chunk_elements = hops.empty, chunk_elements
        self.size, self._columns = topology.world_size, topology.ranks_per_node
        rank, ours = topology.rank, topology.ranks_of(topology.node)
        self._blanks = -ours.start % self._columns
        self._rows = -(-(self._blanks + self.size) // self._columns)
        self._has_blanks = self._rows * self._columns > self.size
        self._own_row = self._row_of(rank)
        column = range(rank % self._columns, self.size, self._columns)
        self._represented = [peer for peer in column if peer not in ours]
        remote = (
            topology.ranks_of(node) for node in range(topology.nodes) if node != topology.node
        )
        self._stand_ins = [theirs[(rank - theirs.start) % len(theirs)] for theirs in remote]
        self._meter = Meter()

    def take_traffic(self) -> dict[str, float]:
        """The fields of a `Traffic`, since the last call. The bytes are those of the whole node."""
        return self._meter.take()

    def take_bytes(self) -> int:
        return int(sum(n for field, n in self.take_traffic().items() if field.endswith("_bytes")))

    def messages(self, nbytes: int) -> tuple[Tensor, Tensor]:
        """Allocate the grid that `spread` fills. Also return this rank's cell in it."""
        messages = self.allocate((self._columns, self._rows, aligned(nbytes)), torch.uint8)
        return messages, self._own_cell(messages[self._topology.local_rank], nbytes)

    def spread(self, messages: Tensor, nbytes: int) -> Gather:
        """All-gather the messages, between nodes and then inside each, and return their grid."""
        yield from self._cross(messages[self._topology.local_rank], nbytes)
        return (yield from self._share(messages))

    def spread_chunk(self, chunk: Chunk, row: Tensor) -> Gather:
        messages, mine = self.messages(chunk.message_bytes)
        chunk.encode(row, mine, self.allocate)
        return self.spread(messages, chunk.message_bytes)

    def spread_ahead(self, chunk: Chunk, row: Tensor) -> Gather:
        """`spread_chunk` for a prefetch, which may pause for long during the hop between nodes.

        To save memory, it allocates only this rank's column of the grid until that hop has ended.
        """
        column = self.allocate((self._rows, aligned(chunk.message_bytes)), torch.uint8)
        chunk.encode(row, self._own_cell(column, chunk.message_bytes), self.allocate)
        del row
        yield from self._cross(column, chunk.message_bytes)
        messages = self.allocate((self._columns, *column.shape), torch.uint8)
        copy_bytes(messages[self._topology.local_rank], column)
        del column
        return (yield from self._share(messages))

    def _own_cell(self, column: Tensor, nbytes: int) -> Tensor:
        ours, padding = column.tensor_split([nbytes], 1)
        # Blanks and padding are sent to the node's other ranks too, so they must not be garbage.
        if self._has_blanks or nbytes < aligned(nbytes):
            (column if self._has_blanks else padding).zero_()
        return ours[self._own_row]

    def _cross(self, column: Tensor, nbytes: int) -> Iterator[None]:
        if (others := self._topology.nodes - 1) > 0:
            ours = column[:, :nbytes].unbind()
            outgoing = dict.fromkeys(self._stand_ins, ours[self._own_row])
            incoming = {peer: ours[self._row_of(peer)] for peer in self._represented}
            node_bytes = self._columns * others * nbytes
            transfer = over_link(self._hops, outgoing, incoming, self._meter, "weight", node_bytes)
            del ours, outgoing, incoming
            yield
            transfer.wait()

    def _share(self, messages: Tensor) -> Gather:
        if self._columns > 1:
            transfer = share_rows(messages, self._node)
            yield
            transfer.wait()
        return messages.transpose(0, 1)

    def decode(self, chunk: Chunk, grid: Tensor, rows: Tensor) -> None:
        """Decode `grid` into `rows`. Flattened, its leading dimensions give cells in rank order."""
        if self._has_blanks:
            grid = grid.flatten(0, -2).narrow(0, self._blanks, self.size)
        chunk.decode(grid, rows, self.allocate)

    def gather(self, chunk: Chunk, rows: Tensor, row: Tensor) -> Iterator[None]:
        """Fill the chunk in `rows`. Our own is decoded too, so all ranks have the same result."""
        self.decode(chunk, (yield from self.spread_chunk(chunk, row)), rows)

    def reduce(
        self, chunk: Chunk, row: Tensor, rows: Tensor, factor: float, stream: int
    ) -> Iterator[None]:
        """Reduce-scatter the chunk of `rows` into `row`. Each rank's values count `factor` times.

        The ranks of a node must pass the same `factor`. This yields during the hop inside the node,
        and with several nodes also before and during the hop between them.
        """
        transfer, parts = trade_parts(self._by_column(chunk, rows), self._node, self.allocate)
        del rows
        yield
        transfer.wait()
        sums = sum_in_fp32(parts, self.allocate).mul_(factor)
        del parts
        total = sums[self._own_row]
        if self._topology.nodes > 1:
            yield
            wire, rank = chunk.wire.for_stream(stream), self._topology.rank
            transfer, incoming = self._scatter(chunk, wire, sums)
            yield
            transfer.wait()
            for peer, message in incoming.items():
                self._between(wire, peer, rank).read(message, total, chunk.dtype, add=True)
        chunk.put(self.allocate(total.shape, chunk.dtype).copy_(total), row)

    def _by_column(self, chunk: Chunk, rows: Tensor) -> Tensor:
        """The chunk's values as a transposed grid. A blank cell repeats the nearest rank's."""
        shape = self._rows, self._columns
        if not self._has_blanks:
            return chunk.take(rows.view(*shape, -1).transpose(0, 1), self.allocate)
        cells = torch.arange(self._rows * self._columns, device=rows.device).view(shape).t()
        values = chunk.take(rows, self.allocate)
        grid = self.allocate((cells.numel(), values.shape[1]), values.dtype)
        ranks = (cells.flatten() - self._blanks).clamp_(0, self.size - 1)
        return torch.index_select(values, 0, ranks, out=grid).view(*cells.shape, -1)

    def _scatter(
        self, chunk: Chunk, wire: Wire, sums: Tensor
    ) -> tuple[Transfer, dict[int, Tensor]]:
        """Send this node's sums to the ranks for which this one stands in."""

        def room_for(peers: Sequence[int]) -> dict[int, Tensor]:
            messages = new_messages([chunk.message_bytes] * len(peers), self.allocate)
            return dict(zip(peers, messages, strict=True))

        outgoing, incoming = room_for(self._represented), room_for(self._stand_ins)
        for peer, message in outgoing.items():
            own = self._between(wire, self._topology.rank, peer)
            own.write(message, sums[self._row_of(peer)], chunk.dtype)
        node_bytes = (self.size - self._columns) * chunk.message_bytes
        transfer = over_link(self._hops, outgoing, incoming, self._meter, "gradient", node_bytes)
        return transfer, incoming

    def _between(self, wire: Wire, sender: int, owner: int) -> Wire:
        """`wire`, seeded for this pair of nodes, so that their rounding errors are independent."""
        node_of = self._topology.node_of
        return wire.for_stream(node_of(sender) * self._topology.nodes + node_of(owner))

    def _row_of(self, rank: int) -> int:
        return (self._blanks + rank) // self._columns


def pipeline(jobs: Iterable[Iterator[None]]) -> None:
    """See Note [Pipeline]."""
    running: list[Iterator[None]] = []
    for job in jobs:
        running = advance([job, *running])
    while running:
        running = advance(running)


def advance(jobs: list[Iterator[None]]) -> list[Iterator[None]]:
    return [job for job in jobs if next(job, _DONE) is not _DONE]
