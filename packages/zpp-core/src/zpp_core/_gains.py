"""The bytes that a matrix's messages carry besides the codes and scales of its blocks.

zpp-quant and zpp-comm write these. A *piece* is `size` consecutive elements of a matrix.
"""

import math
from collections.abc import Sequence

# A piece of weight differences carries one exact value for every so many elements. The value and
# its position take four bytes.
SEGMENT_ELEMENTS = 1024


def matrix_columns(shape: Sequence[int]) -> int:
    """The columns of the tensor, viewed as the matrix with the fewest rows plus columns."""
    cuts = [(math.prod(shape[:at]), math.prod(shape[at:])) for at in range(1, len(shape))]
    return min(cuts, key=sum)[1] if cuts else math.prod(shape)


def gradient_extra_bytes(size: int, columns: int) -> int:
    """One byte for the gain of each row and column that a piece can touch, wherever it starts."""
    return min(size, columns) + _most_rows(size, columns)


def weight_extra_bytes(size: int, columns: int) -> int:
    """In the `rot` formats: a byte for each row's gain, padded to even, and the exact values."""
    rows = _most_rows(size, columns)
    return rows + rows % 2 + 4 * -(-size // SEGMENT_ELEMENTS)


def _most_rows(size: int, columns: int) -> int:
    return 1 - (1 - size) // columns
