"""The `world` layout, as the network sees it: ZeRO++'s qwZ, hpZ and qgZ.

Note [The hpZ copy]
A gather hands every rank the messages of all. With hpZ, the ranks of a group share out those
messages and keep them, still encoded. Later gathers of that chunk stay inside the group, and decode
to the same bits. `end_step` drops the copies of trainable weights, so none outlives an update.
Frozen weights have chunks of their own, whose copies stay.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from zpp_comm._chunks import Chunk, Shard, join
from zpp_comm._groups import Groups
from zpp_comm._messages import Encoding, always_rotates, matrix_columns, unbiased
from zpp_comm._route import Gather, advance, pipeline
from zpp_comm._spans import copy_bytes
from zpp_comm._torch_internals import untracked
from zpp_core import Traffic, travels_exact

_Copies = WeakKeyDictionary[Chunk, Tensor]


class WorldExchange:
    """Gathers weights from, and reduces gradients to, shards on all ranks.

    Weights and gradients are balanced by rows and columns, and gradients are rotated. All ranks
    need the same settings, and make the same calls in the same order.

    Args:
        groups: the job's process groups.
        weights: the format in which weights are sent, or "exact".
        gradients: the format in which gradients are sent, or "exact".
        hpz: the number of consecutive ranks that share a copy of the gathered weights, True for a
            copy on each node, or None for no copy.

    Attributes:
        applied_steps (int): seeds the rotations, so a resumed run sets it.

    Raises:
        ValueError: a format is unknown, or the ranks cannot form groups of `hpz`.
    """

    def __init__(
        self,
        groups: Groups,
        *,
        weights: str = "int8",
        gradients: str = "int4",
        hpz: int | bool | None = None,
    ) -> None:
        always_rotates("weights", weights)
        always_rotates("gradients", gradients)
        topology = groups.topology
        if hpz is not None and hpz is not True:
            topology.check_group_size("hpz", hpz)
        self._weights = Encoding(weights)
        self._gradients = Encoding() if gradients == "exact" else unbiased(gradients)
        self._local_rank, self._rank = topology.local_rank, topology.rank
        # This rank's weight in the mean of the gradients. It is the same on all ranks of a node.
        self._share = 1 / topology.world_size
        self._gathers, self._reductions = (groups._route(reuses_memory=True) for _ in range(2))
        is_whole = topology.nodes == 1 if hpz is True else hpz in (None, topology.world_size)
        self._in_group = None if is_whole else groups._route(hpz, reuses_memory=True)
        # Weak, so that a unit's copies go with it.
        self._copies: _Copies = WeakKeyDictionary()
        self._frozen_copies: _Copies = WeakKeyDictionary()
        self._is_one_node = topology.nodes == 1
        self._ahead: dict[Chunk, Gather] = {}
        self.applied_steps = self._reduced_chunks = 0

    def unit(self, parameters: Sequence[Tensor]) -> "UnitExchange":
        """Make the collectives of parameters that are gathered together.

        Args:
            parameters: the whole parameters. Only their shapes, dtypes and `requires_grad` are
                read.

        Returns:
            An object whose `gather` and `reduce` work on FSDP2's buffers for those parameters.
        """
        return UnitExchange(self, parameters)

    def end_step(self, *, applied: bool) -> None:
        """End a step. Call this when its gradients are used up or discarded.

        Args:
            applied: whether the weights changed, which drops the hpZ copies of the trained ones.
        """
        self._reduced_chunks = 0
        self.drop_prefetched()
        if applied:
            self._copies.clear()
            self.applied_steps += 1

    def drop_copies(self) -> None:
        """Forget all hpZ copies. Call this when any weight changes outside a step."""
        self.drop_prefetched()
        self._copies.clear()
        self._frozen_copies.clear()

    def drop_prefetched(self) -> None:
        """Forget what `prefetch` has sent and no gather has used."""
        # Finish them one by one, since each allocates a whole grid of messages at its end.
        for job in self._ahead.values():
            pipeline([job])
        self._ahead.clear()

    def take_traffic(self) -> Traffic:
        """Read the counters, and set them back to zero.

        Returns:
            The bytes that have left this node, and this rank's waits, since the last call.
        """
        fields: Any = Counter()
        for route in filter(None, (self._reductions, self._gathers, self._in_group)):
            fields.update(route.take_traffic())
        return Traffic(**fields)

    def _prefetch(self, chunks: Sequence[Chunk], shards: Callable[[], Tensor]) -> None:
        wanted = [c for c in chunks if c not in self._ahead and c not in self._copies]
        if wanted and not self._is_one_node:
            row = shards().view(torch.uint8)
            with untracked():
                for chunk in wanted:
                    self._ahead[chunk] = self._gathers.spread_ahead(chunk, row)
                    next(self._ahead[chunk])

    def _gather(self, chunk: Chunk, rows: Tensor, row: Tensor, frozen: bool) -> Iterator[None]:
        group, copies = self._in_group, self._frozen_copies if frozen else self._copies
        if group is not None and chunk in copies:
            room, mine = group.messages(copies[chunk].numel())
            mine.copy_(copies[chunk].view(-1))
            shares = yield from group.spread(room, mine.numel())
            messages = shares.unflatten(2, copies[chunk].shape).movedim(2, 0)
        else:
            job = self._ahead.pop(chunk, None) or self._gathers.spread_chunk(chunk, row)
            messages = yield from job
            if group is not None:
                copies[chunk] = self._share_of(messages, group.size)
        self._gathers.decode(chunk, messages, rows)

    def _share_of(self, messages: Tensor, size: int) -> Tensor:
        """Copy this rank's share of the hpZ copy: every `size`-th cell of the grid `messages`."""
        in_node = messages.shape[1]
        if size <= in_node:
            share = messages[:, self._local_rank % size :: size]
        else:
            share = messages[self._rank % size // in_node :: size // in_node, self._local_rank]
        kept = copy_bytes(self._gathers.allocate(share.shape, torch.uint8), share)
        return kept.view(-1, messages.shape[2])

    def _reduce(self, chunk: Chunk, row: Tensor, rows: Tensor, factor: float) -> Iterator[None]:
        # A different rotation every time, so that rounding errors do not add up.
        self._reduced_chunks += 1
        stream = (self.applied_steps << 32) + self._reduced_chunks
        return self._reductions.reduce(chunk, row, rows, factor, stream)


class UnitExchange:
    """One unit's collectives, on FSDP2's buffers: shards end to end, each padded to rank 0's rows.

    A unit is one chunk, or two if it has frozen weights too, because every message costs the host
    time that a GPU would spend idle. The hops of neighbouring units overlap instead.
    """

    def __init__(self, exchange: WorldExchange, parameters: Sequence[Tensor]) -> None:
        self._exchange = exchange
        self._ranks = exchange._gathers.size
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        self._weights, self._weight_bytes = self._cut(parameters, exchange._weights, raw=True)
        self._gradients, self._gradient_bytes = self._cut(trainable, exchange._gradients, raw=False)

    def gather(self, whole: Tensor, shards: Tensor) -> None:
        """Fill `whole` with every rank's `shards`, which may be its own part of it."""
        with untracked():
            rows, row = self._as_rows(whole, shards, self._weight_bytes)
            pipeline(self._exchange._gather(c, rows, row, frozen) for c, frozen in self._weights)
        increment_version(whole)

    def reduce(self, shards: Tensor, whole: Tensor, factor: float | None = None) -> None:
        """The mean over ranks, or `factor` times the sum, of trainable parameters' gradients."""
        factor = self._exchange._share if factor is None else factor
        with untracked():
            pipeline(self._reductions(shards, whole, factor))
        increment_version(shards)

    def prefetch(self, shards: Callable[[], Tensor]) -> None:
        """Start the trainable weights of a later `gather` on their way between nodes."""
        # Frozen weights may be edited at any time, so a prefetched message could go stale.
        trainable = [chunk for chunk, frozen in self._weights if not frozen]
        self._exchange._prefetch(trainable, shards)

    def reduce_in_stages(self, shards: Tensor, whole: Tensor) -> Iterator[None]:
        """`reduce`, which yields once it is done with `whole`, and again while data crosses."""
        with untracked():
            jobs = advance(advance(self._reductions(shards, whole, self._exchange._share)))
        del whole
        yield
        with untracked():
            jobs = advance(jobs)
        yield
        with untracked():
            pipeline(jobs)
        increment_version(shards)

    def _reductions(self, shards: Tensor, whole: Tensor, factor: float) -> list[Iterator[None]]:
        rows, row = self._as_rows(whole, shards, self._gradient_bytes)
        return [self._exchange._reduce(chunk, row, rows, factor) for chunk, _ in self._gradients]

    def _cut(
        self, parameters: Sequence[Tensor], encoding: Encoding, *, raw: bool
    ) -> tuple[list[tuple[Chunk, bool]], int]:
        """Chunks, each with whether it is frozen, and the bytes of a row.

        Each dtype needs a chunk of its own. With `raw`, exact tensors travel as plain bytes, and so
        can join a chunk of any dtype. That suits weights, which are never summed.
        """
        kinds = defaultdict[tuple[bool, torch.dtype | None], list[Shard]](list)
        row_bytes = 0
        for parameter in parameters:
            shape, dtype = parameter.shape, parameter.dtype
            nbytes = -(-shape[0] // self._ranks) * math.prod(shape[1:]) * dtype.itemsize
            is_exact = encoding.is_exact or travels_exact(shape) or not dtype.is_floating_point
            shard = Shard(row_bytes, nbytes, None if is_exact else matrix_columns(shape))
            if nbytes:
                kinds[not parameter.requires_grad, None if is_exact and raw else dtype].append(
                    shard
                )
            row_bytes += nbytes
        chunks = []
        for (frozen, own), shards in kinds.copy().items():
            if own is not None:
                chunks.append((join(shards + kinds.pop((frozen, None), []), own, encoding), frozen))
        for (frozen, own), shards in kinds.items():
            if own is None:
                chunks.append((join(shards, torch.uint8, encoding), frozen))
        return chunks, row_bytes

    def _as_rows(self, whole: Tensor, shards: Tensor, row_bytes: int) -> tuple[Tensor, Tensor]:
        if (whole.nbytes, shards.nbytes) != (self._ranks * row_bytes, row_bytes):
            raise ValueError(
                f"the buffers have {whole.nbytes} and {shards.nbytes} bytes, but these parameters "
                f"need {self._ranks * row_bytes} and {row_bytes}"
            )
        return whole.view(torch.uint8).view(self._ranks, row_bytes), shards.view(torch.uint8)
