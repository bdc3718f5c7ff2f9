"""The bytes that a matrix's messages carry besides the codes and scales of its blocks.

zpp-quant and zpp-comm write these. A *piece* is `size` consecutive elements of a matrix.
"""

import math
from collections.abc import Sequence

# A piece of differences has one exact value, of four bytes with its place, for so many elements.
SEGMENT_ELEMENTS = 1024


def matrix_columns(shape: Sequence[int]) -> int:
    """A tensor counts as the matrix with the fewest rows and columns."""
    cuts = [(math.prod(shape[:at]), math.prod(shape[at:])) for at in range(1, len(shape))]
    return min(cuts, key=sum)[1] if cuts else math.prod(shape)


def gradient_extra_bytes(size: int, columns: int) -> int:
    """A gain for each row and column of a piece, wherever it starts."""
    return min(size, columns) + _most_rows(size, columns)


def weight_extra_bytes(size: int, columns: int) -> int:
    """In the `rot` formats: a gain for each row, up to an even count, and the exact values."""
    rows = _most_rows(size, columns)
    return rows + rows % 2 + 4 * -(-size // SEGMENT_ELEMENTS)


def _most_rows(size: int, columns: int) -> int:
    return 1 - (1 - size) // columns
