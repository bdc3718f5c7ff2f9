"""Cutting a rank's row of bytes into chunks, and writing each chunk as a message.

A *row* is one rank's part of a collective: several tensors' shards, end to end. It is addressed in
bytes, because FSDP2 mixes dtypes in one row without aligning them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zpp_quant import QuantizedTensor, quantize

# Enough chunks for the two hops to overlap, each large enough to repay its launch.
_MAX_CHUNKS = 8
_MIN_CHUNK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Encoding:
    """A format, or "exact", with the options of `zpp_quant.quantize`."""

    format: str = "exact"
    block_size: int = 128
    rotate: bool | None = None
    rounding: str = "nearest"
    seed: int | None = None

    @property
    def is_exact(self) -> bool:
        return self.format == "exact"

    @property
    def rotates(self) -> bool:
        return self.rotate or always_rotates("format", self.format)

    def options(self, stream: int = 0) -> dict[str, Any]:
        """Each `stream` of a seeded encoding has its own signs and noise."""
        seed = self.seed
        if seed is not None and (self.rotates or self.rounding != "nearest"):
            seed = (seed + stream) % (1 << 64)
        return {**vars(self), "seed": seed}


@dataclass(frozen=True)
class Span:
    """`size` elements from byte `row_start` of a row, and from element `start` of a chunk."""

    row_start: int
    start: int
    size: int


@dataclass(frozen=True, eq=False)
class Chunk:
    """`size` elements that travel as one message. What no span covers is zero."""

    spans: tuple[Span, ...]
    size: int
    dtype: torch.dtype
    encoding: Encoding

    def take(self, rows: Tensor) -> Tensor:
        """This chunk's values in each of `rows`, in a new contiguous tensor."""
        is_padded = sum(span.size for span in self.spans) < self.size
        allocate = rows.new_zeros if is_padded else rows.new_empty
        values: Tensor = allocate((*rows.shape[:-1], self.size), dtype=self.dtype)
        for in_chunk, in_row in self._views(values, rows):
            in_chunk.copy_(in_row)
        return values

    def put(self, values: Tensor, rows: Tensor) -> None:
        for in_chunk, in_row in self._views(values, rows):
            in_row.copy_(in_chunk)

    def encode(self, row: Tensor) -> Tensor:
        """The values themselves as bytes, or their codes followed by their scales."""
        values = self.take(row)
        if self.encoding.is_exact:
            return values.view(torch.uint8)
        rounded = quantize(values, **self.encoding.options())
        return torch.cat([rounded.codes, rounded.scales.view(torch.uint8)])

    def decode(self, messages: Tensor, rows: Tensor) -> None:
        encoding = self.encoding
        if encoding.is_exact:
            self.put(messages, rows)
            return
        scale_bytes = 4 * -(-self.size // encoding.block_size)
        codes, scales = messages[:, :-scale_bytes], messages[:, -scale_bytes:]
        rounded = QuantizedTensor(
            codes.contiguous(),
            scales.flatten().clone().view(torch.float32).view(len(messages), -1),
            format=encoding.format,
            shape=(len(messages), self.size),
            block_size=encoding.block_size,
            rotate=encoding.rotate,
            seed=encoding.seed if encoding.seed and encoding.rotates else 0,
        )
        self.put(rounded.dequantize(self.dtype), rows)

    def _views(self, values: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        data, width = values.view(torch.uint8), self.dtype.itemsize
        for span in self.spans:
            nbytes = span.size * width
            yield (
                data.narrow(-1, span.start * width, nbytes),
                rows.narrow(-1, span.row_start, nbytes),
            )


def cut(
    shards: Sequence[tuple[int, int]], dtype: torch.dtype, encoding: Encoding, *, pad: bool
) -> list[Chunk]:
    """Chunks for `shards`, each given as its first byte in the row and its number of elements.

    With `pad`, each shard is filled up to whole blocks, so that no block spans two.
    """
    block = 1 if encoding.is_exact else encoding.block_size
    line, length = [], 0
    for row_start, size in shards:
        line.append(Span(row_start, length, size))
        length += size + (-size % block if pad else 0)
    step = max(_MIN_CHUNK_ELEMENTS, -(-length // _MAX_CHUNKS))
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


def always_rotates(name: str, format: str, block_size: int = 128) -> bool:
    """Raises, naming the setting, unless `format` is one of zpp-quant's or "exact"."""
    if format == "exact":
        return False
    try:
        return QuantizedTensor.empty((0,), format, block_size).rotate
    except ValueError as error:
        raise ValueError(f"{name} is {format!r}, which is not exact, and {error}") from None
