"""The `world` layout, as the network sees it: ZeRO++'s qwZ, hpZ and qgZ.

Note [The hpZ copy]
A gather hands every rank the messages of all. With hpZ, the ranks of a group share out those
messages and keep them, still encoded. Later gathers of that chunk stay inside the group, and decode
to the same bits. `end_step` drops the copies of trainable weights, so none outlives an update.
Frozen weights have chunks of their own, whose copies stay.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from zpp_comm._chunks import Chunk, Encoding, always_rotates, cut
from zpp_comm._groups import Groups
from zpp_comm._route import pipeline
from zpp_core import Traffic, travels_exact

_Copies = WeakKeyDictionary[Chunk, Tensor]


class WorldExchange:
    """Gathers weights from, and reduces gradients to, shards on all ranks.

    `weights` and `gradients` are formats of zpp-quant, or "exact". Gradients are rotated. `hpz` is
    the number of consecutive ranks that share a copy of the weights, or None for no copy. All ranks
    need the same settings, and make the same calls in the same order.

    `applied_steps` seeds the rotations, so a resumed run sets it.
    """

    def __init__(
        self,
        groups: Groups,
        *,
        weights: str = "int8",
        gradients: str = "int4",
        hpz: int | None = None,
    ) -> None:
        always_rotates("weights", weights)
        always_rotates("gradients", gradients)
        topology = groups.topology
        if hpz is not None:
            topology.check_group_size("hpz", hpz)
        self._weights = Encoding(weights)
        self._gradients = (
            Encoding() if gradients == "exact" else Encoding(gradients, rotate=True, seed=0)
        )
        self._rank = topology.rank
        self._gathers, self._reductions = groups._route(), groups._route()
        self._in_group = None if hpz in (None, topology.world_size) else groups._route(hpz)
        # Weak, so that a unit's copies go with it.
        self._copies: _Copies = WeakKeyDictionary()
        self._frozen_copies: _Copies = WeakKeyDictionary()
        self.applied_steps = self._reduced_chunks = 0

    def unit(self, parameters: Sequence[Tensor]) -> "UnitExchange":
        """The collectives for parameters with these shapes, dtypes and `requires_grad`."""
        return UnitExchange(self, parameters)

    def end_step(self, *, applied: bool) -> None:
        """Call when gradients are used up or discarded. `applied` says that weights changed."""
        self._reduced_chunks = 0
        if applied:
            self._copies.clear()
            self.applied_steps += 1

    def drop_copies(self) -> None:
        """Call after any other change to the weights, frozen ones included."""
        self._copies.clear()
        self._frozen_copies.clear()

    def take_traffic(self) -> Traffic:
        """The bytes that have left this node since the last call."""
        in_group = 0 if self._in_group is None else self._in_group.take_count()
        return Traffic(self._reductions.take_count(), self._gathers.take_count() + in_group)

    def _gather(self, chunk: Chunk, rows: Tensor, row: Tensor, frozen: bool) -> Iterator[None]:
        group, copies = self._in_group, self._frozen_copies if frozen else self._copies
        if group is not None and chunk in copies:
            shares = yield from group.spread(copies[chunk].view(-1))
            messages = shares.view(group.size, len(copies[chunk]), -1).transpose(0, 1).flatten(0, 1)
        else:
            messages = yield from self._gathers.spread(chunk.encode(row))
            if group is not None:
                share = messages[self._rank % group.size :: group.size]
                copies[chunk] = share.clone(memory_format=torch.contiguous_format)
        chunk.decode(messages, rows)

    def _reduce(self, chunk: Chunk, row: Tensor, rows: Tensor, factor: float) -> Iterator[None]:
        # A different rotation every time, so that rounding errors do not add up.
        self._reduced_chunks += 1
        stream = (self.applied_steps << 32) + self._reduced_chunks
        return self._reductions.reduce(chunk, row, rows, factor, stream)


class UnitExchange:
    """Its buffers are FSDP2's: a rank's shards end to end, each padded to rank 0's rows."""

    def __init__(self, exchange: WorldExchange, parameters: Sequence[Tensor]) -> None:
        self._exchange = exchange
        self._ranks = exchange._gathers.size
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        self._weights, self._weight_bytes = self._cut(parameters, exchange._weights, raw=True)
        self._gradients, self._gradient_bytes = self._cut(trainable, exchange._gradients, raw=False)

    def gather(self, whole: Tensor, shards: Tensor) -> None:
        """Fill `whole` with every rank's `shards`, which may be its own part of it."""
        rows, row = self._as_rows(whole, shards, self._weight_bytes)
        pipeline(
            self._exchange._gather(chunk, rows, row, frozen) for chunk, frozen in self._weights
        )

    def reduce(self, shards: Tensor, whole: Tensor, factor: float | None = None) -> None:
        """The mean over ranks, or `factor` times the sum, of trainable parameters' gradients."""
        rows, row = self._as_rows(whole, shards, self._gradient_bytes)
        factor = 1 / self._ranks if factor is None else factor
        pipeline(self._exchange._reduce(chunk, row, rows, factor) for chunk, _ in self._gradients)

    def _cut(
        self, parameters: Sequence[Tensor], encoding: Encoding, *, raw: bool
    ) -> tuple[list[tuple[Chunk, bool]], int]:
        """Chunks, each with whether it is frozen, and the bytes of a row.

        With `raw`, exact tensors of all dtypes share chunks of bytes.
        """
        kinds: defaultdict[tuple[Encoding, torch.dtype, bool], list[tuple[int, int]]]
        kinds, row_bytes = defaultdict(list), 0
        for parameter in parameters:
            size = -(-len(parameter) // self._ranks) * math.prod(parameter.shape[1:])
            dtype, nbytes = parameter.dtype, size * parameter.dtype.itemsize
            is_exact = travels_exact(parameter.shape) or not dtype.is_floating_point
            own = Encoding() if is_exact else encoding
            if own.is_exact and raw:
                dtype, size = torch.uint8, nbytes
            kinds[own, dtype, not parameter.requires_grad].append((row_bytes, size))
            row_bytes += nbytes
        chunks = [
            (chunk, frozen)
            for (own, dtype, frozen), shards in kinds.items()
            for chunk in cut(shards, dtype, own, pad=True)
        ]
        return chunks, row_bytes

    def _as_rows(self, whole: Tensor, shards: Tensor, row_bytes: int) -> tuple[Tensor, Tensor]:
        if (whole.nbytes, shards.nbytes) != (self._ranks * row_bytes, row_bytes):
            raise ValueError(
                f"the buffers have {whole.nbytes} and {shards.nbytes} bytes, but these parameters "
                f"need {self._ranks * row_bytes} and {row_bytes}"
            )
        return whole.view(torch.uint8).view(self._ranks, row_bytes), shards.view(torch.uint8)
