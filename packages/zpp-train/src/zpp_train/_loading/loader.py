"""Where each tensor's values come from: files, an init function, or rank 0's model."""

import logging
import zlib
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from typing import Protocol

import torch
from torch import Tensor, nn

from zpp_train._base.fingerprints import checksums
from zpp_train._hf.pretrained import Pretrained
from zpp_train._hf.tensor_files import Location, TensorRef
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.groups import ModelGroups
from zpp_train._loading.initialization import Init, Initialization, Seeded

_logger = logging.getLogger("zpp")
NEW_ADAPTERS = (
    "LoRA adapters on the meta device have no values, so they start anew; to continue a trained "
    "one, add its folder to pretrained="
)
_NAMES_SHOWN = 10

# The first row of each piece, and its values.
Pieces = Iterator[tuple[int, Tensor]]


class Sink(Protocol):
    def rows(self, tensor: Tensor) -> range | None:
        """The rows that this rank keeps, or None if the tensor is not sharded."""

    def sampled_rows(self, tensor: Tensor) -> range:
        """The rows that every rank needs as a sample, to quantize its own rows alike."""

    def add_rows(self, tensor: Tensor, pieces: Pieces, sample: Iterator[Tensor]) -> None: ...

    def add_whole(self, tensor: Tensor, values: Tensor) -> None: ...

    def release(self, tensor: Tensor) -> None:
        """Free the model's original `tensor`, whose values have been taken."""


class WeightLoader:
    """Building it checks everything that can be checked without reading the values.

    Values are read and sent in pieces, so that no rank needs room for a whole tensor.
    """

    def __init__(
        self,
        model: nn.Module,
        units: Collection[nn.Module],
        pretrained: Location | Sequence[Location] | None,
        init: Init | None,
        piece_elements: int,
    ) -> None:
        self._units, self._piece_elements = units, piece_elements
        self._is_seeded = isinstance(init, Seeded)
        self._tensors = [*model.parameters(), *model.buffers()]
        for name, given in (("pretrained", pretrained), ("init", init)):
            if given is not None and not any(tensor.is_meta for tensor in self._tensors):
                raise ValueError(
                    f"{name}= fills a model on the meta device, but this one has its values; "
                    f"build it under `with torch.device('meta')`"
                )
        self._files = None if pretrained is None else Pretrained(model, pretrained)
        self._stored = {} if self._files is None else self._files.stored
        self._missing = {t for t in self._tensors if t.is_meta and t not in self._stored}
        self._initialization = Initialization(model, units, self._missing, init)
        if init is None and (unfilled := self._initialization.unfilled):
            if pretrained is None:
                raise ValueError(
                    f"{unfilled[0]} has no values yet; give prepare() pretrained= or init="
                )
            raise ValueError(
                f"{pretrained} lacks {unfilled[0]} ({len(unfilled)} tensor(s) in all); give files "
                f"that belong to this model. New layers, and adapters other than plain LoRA, need "
                f"init= or a model with its values"
            )
        if self._files is not None and not self._stored:
            raise ValueError(f"no tensor of {pretrained} has a name that the model has")

    def facts(self) -> Iterator[tuple[str, object]]:
        yield "the number of tensors that init fills", len(self._missing)
        yield from () if self._files is None else self._files.facts()

    def load(self, sink: Sink, groups: ModelGroups, shards: int) -> None:
        """Feed all values to `sink`. No tensor is released until all that can fail has passed.

        Errors raise on all ranks. `shards` consecutive ranks, this one among them, hold one copy of
        the model.
        """
        if self._files is not None:
            self._read_files(sink, groups, shards)
            self._files.warn_of_unused()
            if (new := self._initialization.unfilled) and groups.topology.rank == 0:
                _logger.warning(
                    "init fills %d tensor(s) that the files lack: %s",
                    *(len(new), ", ".join(new[:_NAMES_SHOWN])),
                )
        # PEFT drops an adapter that it loads onto the meta device, and may not say so.
        if self._initialization.has_adapters and groups.topology.rank == 0:
            _logger.warning(NEW_ADAPTERS)
        if self._missing:
            self._initialize(sink, groups)
        for tensor in self._tensors:
            if tensor not in self._stored and tensor not in self._missing:
                self._from_rank_zero(tensor, tensor, sink, groups)
            sink.release(tensor)

    def _initialize(self, sink: Sink, groups: ModelGroups) -> None:
        """Run `init` on rank 0, or if it is seeded on each node, and broadcast the values.

        Seeded values stay inside each node only if the nodes' checksums agree, which they may not
        on different kinds of GPU.
        """
        makers = groups.own_node() if self._is_seeded else groups
        for unit in self._units:
            values: dict[Tensor, Tensor] = {}
            with agreement(groups.everyone):
                if makers.topology.rank == 0:
                    values = self._initialization.run(unit, groups.device)
            source = groups
            if self._is_seeded:
                own = tuple(checksums(value.contiguous() for value in values.values()))
                if len(set(filter(None, from_all_ranks(own, groups.everyone)))) == 1:
                    source = makers
            for tensor in self._initialization.tensors(unit):
                self._from_rank_zero(tensor, values.pop(tensor, tensor), sink, source)

    def _read_files(self, sink: Sink, groups: ModelGroups, shards: int) -> None:
        checksum = 0

        def read(number: int, stored: TensorRef, rows: range) -> Pieces:
            nonlocal checksum
            for piece in self._cut(rows, stored.shape):
                values = stored.read(piece).contiguous()
                data = values.view(-1).view(torch.uint8).view(len(values), -1).numpy()
                # Row by row, so that the sum does not depend on how the rows are shared out.
                checksum += sum(map(zlib.crc32, data, count((number << 20) + piece.start)))
                yield piece.start, values

        wholes = {}
        with agreement(groups.everyone):
            for number, (tensor, stored) in enumerate(self._stored.items()):
                if (rows := sink.rows(tensor)) is None:
                    wholes[tensor] = stored.read().to(tensor.dtype)
                else:
                    sample = map(stored.read, self._cut(sink.sampled_rows(tensor), stored.shape))
                    sink.add_rows(tensor, read(number, stored, rows), sample)
        _compare_copies(*zip(*from_all_ranks((checksum, shards), groups.everyone), strict=True))
        for tensor, values in wholes.items():
            sink.add_whole(tensor, groups.broadcast(values))

    def _from_rank_zero(
        self, tensor: Tensor, values: Tensor, sink: Sink, groups: ModelGroups
    ) -> None:
        def broadcast(part: Tensor) -> Tensor:
            # Reading values that are about to be replaced would bring a mapped file into memory.
            is_unread = part.is_meta or (part.is_cpu and groups.topology.rank != 0)
            return groups.broadcast(torch.empty_like(part, device="cpu") if is_unread else part)

        def mine(rows: range) -> Pieces:
            for piece in self._cut(range(len(tensor)), tensor.shape):
                received = broadcast(values.detach()[piece])
                start, stop = max(rows.start, piece.start), min(rows.stop, piece.stop)
                if start < stop:
                    yield start, received[start - piece.start : stop - piece.start]

        if (rows := sink.rows(tensor)) is None:
            sink.add_whole(tensor, broadcast(values))
        else:
            parts = self._cut(sink.sampled_rows(tensor), tensor.shape)
            sample = (broadcast(values.detach()[part]) for part in parts)
            sink.add_rows(tensor, mine(rows), sample)

    def _cut(self, rows: range, shape: tuple[int, ...]) -> Iterator[slice]:
        step = max(1, self._piece_elements // torch.Size(shape[1:]).numel())
        span = step * rows.step
        return (slice(start, min(start + span, rows.stop), rows.step) for start in rows[::step])


def _compare_copies(sums: Sequence[int], shards: Sequence[int]) -> None:
    """Raise unless every copy of the model was read from the same weights.

    For each rank, `sums` has the checksum of its rows, and `shards` how many ranks share its copy.
    """
    first = 0
    while (first := first + shards[first]) < len(shards):
        if sum(sums[first : first + shards[first]]) != sum(sums[: shards[0]]):
            raise ValueError(
                f"rank(s) {[*range(shards[0])]} and {[*range(first, first + shards[first])]} read "
                f"different weights from their files; give all nodes the same ones"
            )
