"""The parts of a rank's row that travel as one message."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._messages import Balanced, Encoding, Pieces, Wire, WithExactTail
from zpp_comm._spans import Span, Spans, copy_bytes

# Enough chunks for the two hops to overlap, each large enough to repay its launch.
_MAX_CHUNKS = 8
CHUNK_ELEMENTS = 1 << 18
_NOTHING = Spans((), 0)


class Shard(NamedTuple):
    """Where one tensor's shard lies in a row. `columns` is None unless the shard is quantized."""

    row_start: int
    nbytes: int
    columns: int | None


@dataclass(frozen=True, eq=False)
class Chunk:
    """A message: `coded` values of `dtype` as `coding` writes them, and then `exact` bytes.

    A chunk that is summed has only values of `dtype`, in both parts.
    """

    dtype: torch.dtype
    exact: Spans = _NOTHING
    coded: Spans = _NOTHING
    coding: Encoding | Balanced = Encoding()  # noqa: RUF009

    @cached_property
    def message_bytes(self) -> int:
        return self._coded_bytes + self.exact.nbytes

    def encode(self, row: Tensor, message: Tensor, allocate: Allocate) -> None:
        """Write this chunk of `row` into `message`, which must be aligned."""
        head, tail = message.split_with_sizes((self._coded_bytes, self.exact.nbytes))
        self.exact.take(tail, row)
        if self.coded.nbytes:
            values = allocate((self._coded_size,), self.dtype)
            self.coded.take(values, row)
            if isinstance(self.coding, Balanced) and self.dtype != torch.float32:
                values = allocate(values.shape, torch.float32).copy_(values)
            self.coding.write(head, values, self.dtype)

    def decode(self, messages: Tensor, rows: Tensor, allocate: Allocate) -> None:
        """Fill this chunk in `rows`. `messages` has one for each, along its leading dimensions."""
        leading = messages.shape[:-1]
        rows = rows.view(*leading, -1)
        self.exact.put(messages[..., self._coded_bytes : self.message_bytes], rows)
        if self.coded.nbytes:
            codes, *rest = self.coding.parts(messages, self._coded_size)
            codes = copy_bytes(allocate(codes.shape, torch.uint8), codes)
            parts = [codes, *(part.contiguous() for part in rest)]
            self.coding.decode(parts, values := allocate((*leading, self._coded_size), self.dtype))
            self.coded.put(values, rows)

    @cached_property
    def wire(self) -> Wire:
        """The `Wire` for values in the order that `take` gives: coded ones, and then exact ones."""
        if not (self.coded.nbytes and self.exact.nbytes):
            return self.coding
        return WithExactTail(
            self.coding, self._coded_size, self.exact.nbytes // self.dtype.itemsize
        )

    def take(self, rows: Tensor, allocate: Allocate) -> Tensor:
        """This chunk's values in each of `rows`, in a contiguous tensor of their own."""
        size = self._summed.nbytes // self.dtype.itemsize
        self._summed.take(values := allocate((*rows.shape[:-1], size), self.dtype), rows)
        return values

    def put(self, values: Tensor, rows: Tensor) -> None:
        self._summed.put(values, rows)

    @cached_property
    def _summed(self) -> Spans:
        if not (self.coded.nbytes and self.exact.nbytes):
            return self.coded if self.coded.nbytes else self.exact
        return self.coded.followed_by(self.exact)

    @cached_property
    def _coded_size(self) -> int:
        return self.coded.nbytes // self.dtype.itemsize

    @cached_property
    def _coded_bytes(self) -> int:
        return self.coding.message_bytes(self._coded_size, self.dtype)


def cut(size: int, dtype: torch.dtype, encoding: Encoding, least_elements: int) -> Iterator[Chunk]:
    """Chunks for a row that is one flat run of `size` values."""
    step = max(least_elements, -(-size // _MAX_CHUNKS))
    step += 0 if encoding.is_exact else -step % encoding.block_size
    for start in range(0, size, step):
        nbytes = min(step, size - start) * dtype.itemsize
        spans = Spans([Span(start * dtype.itemsize, 0, nbytes)], nbytes)
        yield Chunk(dtype, spans) if encoding.is_exact else Chunk(dtype, _NOTHING, spans, encoding)


def join(shards: Sequence[Shard], dtype: torch.dtype, encoding: Encoding) -> Chunk:
    """One chunk for all of `shards`. The matrices are balanced, and each begins a block."""
    exact, coded, places, exact_bytes, size = [], [], [], 0, 0
    for row_start, nbytes, columns in shards:
        if columns is None:
            exact.append(Span(row_start, exact_bytes, nbytes))
            exact_bytes += nbytes
        else:
            coded.append(Span(row_start, size * dtype.itemsize, nbytes))
            places.append((size, count := nbytes // dtype.itemsize, columns, 0))
            size += count + -count % encoding.block_size
    coding = Balanced(encoding, Pieces(places)) if size else Encoding()
    return Chunk(dtype, Spans(exact, exact_bytes), Spans(coded, size * dtype.itemsize), coding)
