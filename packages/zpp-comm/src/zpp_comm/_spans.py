"""Copying scattered bytes of rows into a packed buffer, and back.

A *row* is one rank's part of a collective: several tensors' shards, end to end. It is addressed in
bytes, because FSDP2 mixes dtypes in one row without aligning them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zpp_comm._torch_internals import copy_each

# A GPU copies strided tensors one element to a thread, so wide elements are several times as fast.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_Views = tuple[Tensor, ...]


class Span(NamedTuple):
    """`nbytes` from byte `row_start` of a row, and from byte `start` of the packed buffer."""

    row_start: int
    start: int
    nbytes: int


class Spans:
    """Spans in the order of a packed buffer of `nbytes`. What they leave out of it is zero.

    Both sides may have leading dimensions, and the host's work does not grow with those.
    """

    def __init__(self, spans: Sequence[Span], nbytes: int) -> None:
        self._spans, self.nbytes = spans, nbytes
        self._in_row: list[int] = []
        self._in_packed: list[int] = []
        for row_start, start, length in spans:
            if self._in_row[-1:] == [row_start] and self._in_packed[-1] == start:
                self._in_row[-1] += length
                self._in_packed[-1] += length
            elif length:
                self._in_row += row_start, row_start + length
                self._in_packed += start, start + length
        self._alignment = math.gcd(*self._in_row, *self._in_packed)

    def followed_by(self, other: "Spans") -> "Spans":
        """Both in one buffer, which is padded so that each of several stays aligned."""
        moved = (span._replace(start=self.nbytes + span.start) for span in other._spans)
        return Spans((*self._spans, *moved), aligned(self.nbytes + other.nbytes))

    def take(self, packed: Tensor, rows: Tensor) -> None:
        if self.nbytes:
            parts, in_rows = self._views(packed, rows)
            for gap in parts[::2]:
                if gap.numel():
                    gap.zero_()
            copy_each(parts[1::2], in_rows)

    def put(self, packed: Tensor, rows: Tensor) -> None:
        if self.nbytes:
            parts, in_rows = self._views(packed, rows)
            copy_each(in_rows, parts[1::2])

    def _views(self, packed: Tensor, rows: Tensor) -> tuple[_Views, _Views]:
        """Gaps and spans of `packed` in turn, and the spans of `rows`."""
        word = _widest_word(packed, rows, self._alignment)
        in_packed, in_rows = (
            tensor.view(word).tensor_split([cut // word.itemsize for cut in cuts], -1)
            for tensor, cuts in ((packed, self._in_packed), (rows, self._in_row))
        )
        return in_packed, in_rows[1::2]


def aligned(nbytes: int) -> int:
    """Rounded up to the steps in which a GPU's kernels, and NCCL, are fastest."""
    return nbytes + -nbytes % 16


def copy_bytes(target: Tensor, source: Tensor) -> None:
    word = _widest_word(target, source)
    target.view(word).copy_(source.view(word))


def _widest_word(one: Tensor, other: Tensor, alignment: int = 0) -> torch.dtype:
    """The widest dtype as which both tensors of bytes can be viewed."""
    for each in (one, other):
        place = each.data_ptr(), each.storage_offset(), each.shape[-1], *each.stride()[:-1]
        alignment = math.gcd(alignment, *place)
    return _WORDS[math.gcd(alignment, max(_WORDS))]
