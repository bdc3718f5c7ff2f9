"""The definition of the gains of rows and columns, in plain PyTorch. See Note [Balance].

A gain is one byte: 0 for a line of zeros, and otherwise the leading bits of an fp32 number, less a
bias. Rows go from 2⁻⁸⁰ to 2⁴⁷ in two steps an octave, and columns from 2⁻⁴⁰ to 2²⁴ in four.
Values beyond those ranges still arrive, since the blocks' scales make up the difference.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from zpp_quant._pieces import Piece, Pieces

# A column is summed in stripes of rows, and then over the stripes. A GPU can keep that order.
_STRIPE_ROWS = 32
_UNIT_COLUMN = 160  # The code of a column whose gain is 1.
_COLUMN_BIAS, _ROW_BIAS = 127 * 4 - _UNIT_COLUMN, 94
_INFINITY_BITS = 0x7F800000


def measure(pieces: Pieces, values: Tensor) -> Tensor:
    """The codes of all gains, for flat fp32 values."""
    codes = [values.new_empty(0, dtype=torch.int32)]
    for piece in filter(lambda piece: piece.size, pieces.each):
        bits = _matrix(piece, values).view(torch.int32)
        sizes = (bits & 0x7FFFFFFF).clamp(max=_INFINITY_BITS)
        rows = _row_codes(sizes, _UNIT_COLUMN)
        if piece.column_gains:
            codes.append(columns := _column_codes(sizes, rows))
            rows = _row_codes(sizes, columns)
        codes.append(rows)
    return torch.cat(codes).to(torch.uint8)


def spread(pieces: Pieces, codes: Tensor, size: int) -> Tensor:
    """The gain of each of `size` values. Between pieces it is 0."""
    result = codes.new_zeros(size, dtype=torch.float32)
    for piece in pieces.each:
        own = codes[piece.first_gain :][: piece.column_gains + piece.rows].int()
        gains = _row_gains(own[piece.column_gains :]).unsqueeze(1).expand(-1, piece.columns)
        if piece.column_gains:
            gains = gains * _gains(own[: piece.columns], _COLUMN_BIAS, 21)
        result[piece.start :][: piece.size] = gains.flatten()[piece.first_column :][: piece.size]
    return result


def _matrix(piece: Piece, values: Tensor) -> Tensor:
    after = piece.rows * piece.columns - piece.first_column - piece.size
    return pad(values[piece.start :][: piece.size], (piece.first_column, after)).view(
        piece.rows, -1
    )


def _row_codes(sizes: Tensor, columns: Tensor | int) -> Tensor:
    """Gain codes for each row's largest magnitude over the column gains. Bits act as logarithms."""
    loudest = ((sizes >> 21) + 256 - columns).where(sizes != 0, 0).amax(dim=1)
    return ((loudest - 256 + _UNIT_COLUMN >> 1) - _ROW_BIAS).clamp(1, 255).where(loudest != 0, 0)


def _column_codes(sizes: Tensor, rows: Tensor) -> Tensor:
    """Gain codes for each column's mean nonzero magnitude, divided by the rows' gains."""
    height = min(len(rows), _STRIPE_ROWS)
    missing = -len(rows) % height
    codes = pad(rows, (0, missing)).view(-1, height, 1)
    # A row's gain counts as at least half its stripe's geometric mean, so that a row with a small
    # gain does not outweigh the rest.
    least = codes.sum(1, keepdim=True) // (codes != 0).sum(1, keepdim=True).clamp(min=1) - 2
    weights = _row_gains(codes.maximum(least.int())).reciprocal().where(codes != 0, 0)
    stripes = (
        pad(sizes.view(torch.float32), (0, 0, 0, missing)).unflatten(0, (-1, height)) * weights
    )
    nonzeros = sizes.count_nonzero(dim=0)
    means = _in_order(_in_order(stripes.transpose(0, 1))) / nonzeros.clamp(min=1).float()
    return ((means.view(torch.int32) >> 21) - _COLUMN_BIAS).clamp(1, 255).where(nonzeros != 0, 0)


def _in_order(terms: Tensor) -> Tensor:
    return sum(terms[1:], terms[0])


def _row_gains(codes: Tensor) -> Tensor:
    return _gains(codes, _ROW_BIAS, 22)


def _gains(codes: Tensor, bias: int, shift: int) -> Tensor:
    return (codes + bias << shift).where(codes != 0, 0).view(torch.float32)
