"""Copying scattered bytes of rows into packed buffers, and back.

A *row* is one rank's part of a collective: several tensors' shards, end to end. It is addressed in
bytes, because FSDP2 mixes dtypes in one row without aligning them.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zpp_comm._torch_internals import copy_each

# A GPU copies strided tensors one element to a thread, so wide elements are several times as fast.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Span(NamedTuple):
    """`nbytes` from byte `row_start` of a row, and from byte `start` of a packed buffer."""

    row_start: int
    start: int
    nbytes: int


class Spans:
    """Copies spans between rows and a packed buffer of `nbytes`, whose gaps are zeroed.

    Rows and buffer may have leading dimensions, which add nothing to the host's work.
    """

    def __init__(self, spans: Iterable[Span], nbytes: int) -> None:
        self.nbytes, self._spans = nbytes, list[Span]()
        for span in spans:
            last = self._spans[-1] if self._spans else None
            if last and span[:2] == (last.row_start + last.nbytes, last.start + last.nbytes):
                self._spans[-1] = last._replace(nbytes=last.nbytes + span.nbytes)
            elif span.nbytes:
                self._spans.append(span)
        self._alignment = math.gcd(nbytes, *(number for span in self._spans for number in span))
        self._in_row = _Cuts([(span.row_start, span.nbytes) for span in self._spans])
        self._in_packed = _Cuts([(span.start, span.nbytes) for span in self._spans])

    def followed_by(self, other: "Spans") -> "Spans":
        """These spans and then `other` in one buffer, padded so that a stack stays aligned."""
        moved = (span._replace(start=self.nbytes + span.start) for span in other._spans)
        return Spans((*self._spans, *moved), aligned(self.nbytes + other.nbytes))

    def take(self, packed: Tensor, rows: Tensor) -> None:
        """Copy the spans from `rows`, which are bytes, into `packed`, which may have any dtype."""
        if self._spans:
            word = _widest_word(self._alignment, packed, rows)
            targets, gaps = self._in_packed.split(packed, word)
            for gap in gaps:
                gap.zero_()
            copy_each(targets, self._in_row.split(rows, word)[0])

    def put(self, packed: Tensor, rows: Tensor) -> None:
        if self._spans:
            word = _widest_word(self._alignment, packed, rows)
            copy_each(self._in_row.split(rows, word)[0], self._in_packed.split(packed, word)[0])


class _Cuts:
    """Runs of bytes in a last dimension, each given as its start and length, in any order."""

    def __init__(self, runs: Sequence[tuple[int, int]]) -> None:
        self._sizes, self._stop, places = list[int](), 0, {}
        for start, nbytes in sorted(runs):
            if start > self._stop:
                self._sizes.append(start - self._stop)
            places[start], self._stop = len(self._sizes), start + nbytes
            self._sizes.append(nbytes)
        self._runs = [places[start] for start, _ in runs]
        self._gaps = sorted(set(range(len(self._sizes))) - set(self._runs))

    def split(self, tensor: Tensor, word: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
        """Views of the runs, and of what lies around them."""
        words, width = tensor.view(word), word.itemsize
        sizes = [size // width for size in self._sizes]
        if rest := words.shape[-1] - self._stop // width:
            sizes.append(rest)
        parts = words.split_with_sizes(sizes, -1) if len(sizes) > 1 else [words]
        gaps = [parts[at] for at in self._gaps]
        return [parts[at] for at in self._runs], [*gaps, parts[-1]] if rest else gaps


def aligned(nbytes: int) -> int:
    """Rounded up to the steps in which a GPU's kernels, and NCCL, are fastest."""
    return nbytes + -nbytes % 16


def copy_bytes(target: Tensor, source: Tensor) -> Tensor:
    word = _widest_word(0, target, source)
    target.view(word).copy_(source.view(word))
    return target


def _widest_word(alignment: int, *tensors: Tensor) -> torch.dtype:
    """The widest dtype that divides `alignment`, and as which the tensors can be viewed."""
    for each in tensors:
        elements = math.gcd(each.storage_offset(), each.shape[-1], *each.stride()[:-1])
        alignment = math.gcd(alignment, elements * each.itemsize, each.data_ptr())
    return _WORDS[math.gcd(alignment, 8)]
