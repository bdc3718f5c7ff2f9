"""Parameters whose gradients the ranks of a node average together, in one flat buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zpp_train._layouts.layout import Layout, Link


@dataclass(frozen=True)
class _Part:
    """One parameter's columns in a buffer that has a row for each rank.

    `room` is the size of its padded shard, and `own_size` that of this rank's shard without
    padding.
    """

    master_index: int | None
    start: int
    room: int
    own_size: int


class Bundle:
    """Holds this rank's gradients of some parameters until the ranks of the node average them.

    `shapes` say how the parameters are shared out, along dimension 0. Parameters whose master index
    is None are not in the optimizer, so their mean is dropped. A bundle always travels whole, with
    zeros for the gradients that this rank lacks, so its messages do not depend on what a rank ran.
    """

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        master_indices: Sequence[int | None],
        dtype: torch.dtype,
        link: Link,
        layout: Layout,
    ) -> None:
        self.link, self._dtype = link, dtype
        self._groups, self._exchange = layout.sharers, layout.exchange
        topology = self._groups.topology
        self._ranks, self._rank = topology.ranks_per_node, topology.local_rank
        self._parts: list[_Part] = []
        self.row_size = 0
        for shape, index in zip(map(torch.Size, shapes), master_indices, strict=True):
            room = -(-shape[0] // self._ranks) * shape[1:].numel()
            own_size = min(room, max(0, shape.numel() - self._rank * room))
            self._parts.append(_Part(index, self.row_size, room, own_size))
            self.row_size += room
        self._gradients: dict[int, Tensor] = {}

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients)

    def add(self, position: int, gradient: Tensor) -> None:
        """Take ownership of `gradient`. Several gradients of one parameter add up in fp32."""
        gradient = gradient.detach()
        if self._ranks == 1:  # The gradient is the node's mean already.
            self._sink(self._parts[position], gradient, True)
        elif (earlier := self._gradients.get(position)) is None:
            self._gradients[position] = gradient
        else:
            self._gradients[position] = earlier.float().add_(gradient)

    def clear(self) -> None:
        self._gradients.clear()

    def pack(self) -> tuple[Tensor, set[int]]:
        """Move the gradients into a reduction's input. Also return the positions that had one."""
        rows, used = self._groups.empty((self._ranks, self.row_size), self._dtype), set[int]()
        for position, part in enumerate(self._parts):
            columns = rows.narrow(1, part.start, part.room)
            filled = 0
            if (gradient := self._gradients.pop(position, None)) is not None:
                used.add(position)
                filled = gradient.numel() // max(1, part.room)
            if filled < self._ranks:
                columns[filled:].zero_()
            if gradient is not None:
                for in_buffer, in_tensor in _pairs(columns, gradient.reshape(-1)):
                    in_buffer.copy_(in_tensor)
        return rows.view(-1), used

    def deliver(self, mean: Tensor, used: set[int]) -> None:
        """Hand this rank's row of the reduction to the exchange."""
        for position, part in enumerate(self._parts):
            self._sink(part, mean.narrow(0, part.start, part.own_size), position in used)

    def spread(self, wholes: Sequence[Tensor]) -> None:
        """All-gather `wholes` in place, after each rank of the node has updated its own rows."""
        if self._ranks == 1 or not self.row_size:
            return
        rows = self._groups.empty((self._ranks, self.row_size), self._dtype)
        flats = [whole.detach().view(-1) for whole in wholes]
        for part, flat in zip(self._parts, flats, strict=True):
            own = flat[self._rank * part.room :][: part.own_size]
            rows[self._rank].narrow(0, part.start, part.own_size).copy_(own)
        self.link.gather(rows.view(-1), rows[self._rank])
        for part, flat in zip(self._parts, flats, strict=True):
            for in_buffer, in_tensor in _pairs(rows.narrow(1, part.start, part.room), flat):
                in_tensor.copy_(in_buffer)

    def _sink(self, part: _Part, gradient: Tensor, used: bool) -> None:
        if part.master_index is not None:
            self._exchange.add_gradient(part.master_index, gradient, used=used)


def _pairs(columns: Tensor, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair views of `columns` with those of `flat`: the full shards, and then a short last one."""
    if room := columns.shape[1]:
        full, rest = divmod(len(flat), room)
        yield columns[:full], flat[: full * room].view(full, room)
        if rest:
            yield columns[full, :rest], flat[full * room :]
