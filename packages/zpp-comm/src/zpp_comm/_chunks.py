"""Cutting a rank's row of bytes into chunks, and writing each chunk as a message.

A *row* is one rank's part of a collective: several tensors' shards, end to end. It is addressed in
bytes, because FSDP2 mixes dtypes in one row without aligning them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._messages import Balanced, Encoding, Pieces

# Enough chunks for the two hops to overlap, each large enough to repay its launch.
_MAX_CHUNKS = 8
CHUNK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Span:
    """`size` elements from byte `row_start` of a row, and from element `start` of a chunk."""

    row_start: int
    start: int
    size: int


@dataclass(frozen=True, eq=False)
class Chunk:
    """`size` elements that travel as one message. What no span covers is zero.

    Quantized matrices have `pieces`, by which they are balanced.
    """

    spans: tuple[Span, ...]
    size: int
    dtype: torch.dtype
    encoding: Encoding
    pieces: Pieces | None = None

    @property
    def wire(self) -> Encoding | Balanced:
        return self.encoding if self.pieces is None else Balanced(self.encoding, self.pieces)

    def take(self, rows: Tensor, allocate: Allocate) -> Tensor:
        """This chunk's values in each of `rows`, in a contiguous tensor of their own."""
        values = allocate((*rows.shape[:-1], self.size), self.dtype)
        if sum(span.size for span in self.spans) < self.size:
            values.zero_()
        for in_chunk, in_row in self._views(values, rows):
            in_chunk.copy_(in_row)
        return values

    def put(self, values: Tensor, rows: Tensor) -> None:
        for in_chunk, in_row in self._views(values, rows):
            in_row.copy_(in_chunk)

    @property
    def message_bytes(self) -> int:
        return self.wire.message_bytes(self.size, self.dtype)

    def encode(self, row: Tensor, message: Tensor, allocate: Allocate) -> None:
        values = self.take(row, allocate)
        if self.pieces is None:
            self.encoding.write(message, values, self.dtype)
            return
        aligned = allocate(message.shape, torch.uint8)
        self.wire.write(aligned, allocate(values.shape, torch.float32).copy_(values), self.dtype)
        message.copy_(aligned)

    def decode(self, messages: Tensor, rows: Tensor, allocate: Allocate) -> None:
        """`messages` has one for each of `rows`, in the order of its leading dimensions."""
        leading, rows = messages.shape[:-1], rows.view(*messages.shape[:-1], -1)
        if self.encoding.is_exact:
            self.put(messages, rows)
            return
        wire, values = self.wire, allocate((*leading, self.size), self.dtype)
        parts = [allocate(p.shape, p.dtype).copy_(p) for p in wire.parts(messages, self.size)]
        wire.decode(parts, values)
        self.put(values, rows)

    def _views(self, values: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        data, width = values.view(torch.uint8), self.dtype.itemsize
        for span in self.spans:
            nbytes = span.size * width
            yield (
                data.narrow(-1, span.start * width, nbytes),
                rows.narrow(-1, span.row_start, nbytes),
            )


def cut(
    shards: Sequence[tuple[int, int]],
    dtype: torch.dtype,
    encoding: Encoding,
    least_elements: int,
) -> list[Chunk]:
    """Chunks for `shards`, each given as its first byte in the row and its number of elements."""
    block = 1 if encoding.is_exact else encoding.block_size
    line, length = [], 0
    for row_start, size in shards:
        line.append(Span(row_start, length, size))
        length += size
    step = _step(length, least_elements)
    step += -step % block
    chunks = []
    for start in range(0, length, step):
        spans = []
        for span in line:
            low, high = max(span.start, start), min(span.start + span.size, start + step)
            if low < high:
                row_start = span.row_start + (low - span.start) * dtype.itemsize
                spans.append(Span(row_start, low - start, high - low))
        chunks.append(Chunk(tuple(spans), min(step, length - start), dtype, encoding))
    return chunks


def cut_between_matrices(
    shards: Sequence[tuple[int, int, int]],
    dtype: torch.dtype,
    encoding: Encoding,
    least_elements: int,
) -> list[Chunk]:
    """Balanced chunks for `shards`, each given as in `cut` and with its number of columns.

    No shard is cut, because each part would need gains for all of its columns.
    """
    step = _step(sum(size for _, size, _ in shards), least_elements)
    chunks, spans, places, length = [], [], [], 0
    for count, (row_start, size, columns) in enumerate(shards, 1):
        spans.append(Span(row_start, length, size))
        places.append((length, size, columns, 0))
        length += size + -size % encoding.block_size
        if length >= step or count == len(shards):
            chunks.append(Chunk(tuple(spans), length, dtype, encoding, Pieces(places)))
            spans, places, length = [], [], 0
    return chunks


def _step(length: int, least_elements: int) -> int:
    return max(least_elements, -(-length // _MAX_CHUNKS))
