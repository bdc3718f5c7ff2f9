"""Where the rows and columns of matrices lie in a flat run of values, for balancing them."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """`size` values of one matrix, from value `start`, which begins a block. See csrc/problem.h.

    The first of them is in column `first_column`. The piece's gains begin at `first_gain`: first
    `column_gains` for its columns, which is all or none, and then one for each row.
    """

    start: int
    size: int
    columns: int
    first_column: int
    first_gain: int
    column_gains: int

    @property
    def rows(self) -> int:
        return -(-(self.first_column + self.size) // self.columns)


class Pieces:
    """Pieces in ascending order, each given as (start, size, columns, offset in its matrix).

    Without `by_columns`, only rows have gains.
    """

    def __init__(
        self, places: Iterable[tuple[int, int, int, int]], *, by_columns: bool = True
    ) -> None:
        self.each: list[Piece] = []
        self.gain_count = 0
        # The kernels take a job with no pieces as not balanced, so there is always at least one.
        for start, size, columns, offset in [p for p in places if p[1]] or [(0, 0, 1, 0)]:
            if by_columns and size <= columns:  # No column has two values, so one row will do.
                columns, offset = max(size, 1), 0
            column_gains = columns if by_columns and size else 0
            piece = Piece(start, size, columns, offset % columns, self.gain_count, column_gains)
            self.each.append(piece)
            self.gain_count += column_gains + piece.rows

    @property
    def stop(self) -> int:
        return self.each[-1].start + self.each[-1].size

    @functools.cached_property
    def table(self) -> Tensor:
        """The pieces as the kernels read them, in the host's memory."""
        return torch.tensor(self.each, dtype=torch.int64, device="cpu")


def matrix_columns(shape: Sequence[int]) -> int:
    """A tensor counts as the matrix with the fewest rows and columns, and a vector as one row."""
    cuts = [(math.prod(shape[:at]), math.prod(shape[at:])) for at in range(1, len(shape))]
    return min(cuts, key=sum)[1] if cuts else math.prod(shape)
