"""Four-bit codes that are fitted to a weight: slow to find, and as fast as any to decode.

Note [Fitting]
A block is rounded against its largest value, so one column of large values costs its neighbours
their precision. Each column is therefore first divided by a gain, as in SINQ (arXiv 2509.22944).
Each block then tries a few scales near its largest value, and keeps the one with the least squared
error. A scale is one byte, so blocks can be short.

Ranks encode their own rows, and all must find the same gains. So every operation here is either one
correctly rounded fp32 operation or a sum of integers, and no device or cut of the rows changes a
byte. The leading bits of an fp32 number serve as its logarithm.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from zpp_quant._formats import FORMATS

BLOCK_SIZE = 32
# A gain has 8 steps an octave. The median column's is 1, and the others' from 1/8 to 64.
_UNIT_GAIN, _LEAST_GAIN, _MOST_GAIN = 128, 104, 176
# A scale has 16 steps an octave. These are tried, counted from the block's largest magnitude.
_TRIED_STEPS = (0, -1, -2, 1)
_LEAST_EXPONENT, _NAN_EXPONENT = 16, 248
_TOO_LARGE = 2.0**120
_SIGN_AND_STEPS = -(1 << 31) | 127 << 19
# Values are looked up on a grid with this many points from 0 to the format's top.
_GRID = 1024


def column_energies(rows: Tensor) -> Tensor:
    """For each column, its share of a row's sum of squares, summed over `rows`.

    The results are integers, so those of separate groups of rows add up exactly.
    """
    sizes = rows.abs().float()
    sizes = sizes.div_(sizes.amax(1, keepdim=True)).nan_to_num_(0, 0)
    squares = sizes.mul_(sizes).mul_(2**24)
    totals = squares.long().sum(1, keepdim=True).clamp(min=1).float()
    return squares.mul_(totals.reciprocal() * 2**30).long().sum(0)


def gain_codes(energies: Tensor) -> Tensor:
    """A byte for each column. One that was all zeros gets the gain 1."""
    logarithms = (energies.float().view(torch.int32) >> 21).float().where(energies > 0, torch.nan)
    steps = (logarithms - logarithms.nanmedian()).nan_to_num(0)
    return (steps + _UNIT_GAIN).clamp(_LEAST_GAIN, _MOST_GAIN).to(torch.uint8)


def gains_of(codes: Tensor) -> Tensor:
    return (codes.int() + (127 * 8 - _UNIT_GAIN) << 20).view(torch.float32)


def scales_of(codes: Tensor) -> Tensor:
    """Decode scales. A row's bytes are a sign and 7 bits of steps per block, then an exponent."""
    steps = codes[..., :-1].view(torch.int8).int() << 19 & _SIGN_AND_STEPS
    return (steps + (codes[..., -1:].int() << 23)).view(torch.float32)


def encode(values: Tensor, gains: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The codes of some rows of a matrix, and the bytes of their scales."""
    columns, top = values.shape[1], FORMATS[format].top
    nearest, errors = _tables(format, values.device)
    blocks = pad(values / gains, (0, -columns % BLOCK_SIZE)).unflatten(1, (-1, BLOCK_SIZE))
    highs, lows = blocks.amax(2, keepdim=True), blocks.amin(2, keepdim=True)
    peaks = torch.maximum(highs.abs(), lows.abs())
    is_finite = (peaks < _TOO_LARGE).all(1, keepdim=True)
    # The largest magnitude is made positive, since nf4 has more levels on that side.
    is_negative = -lows > highs
    blocks = blocks.mul_(1 - 2 * is_negative.float()).nan_to_num_(0, 0, 0).contiguous()
    centres = (peaks.where(is_finite, 0) * (1 / top)).view(torch.int32) + (1 << 18) >> 19
    exponents = (centres.amax(1, keepdim=True) + max(_TRIED_STEPS) >> 4) - 7
    least = exponents.clamp_(min=_LEAST_EXPONENT) << 4
    unit = _scale(centres.maximum(least))

    def look_up(table: Tensor, steps: Tensor) -> Tensor:
        factors = ((_scale(steps) * top).reciprocal() * _GRID).where(is_finite, 0)
        places = (blocks * factors).add_(2 * _GRID + 0.5).int()
        return table.index_select(0, places.view(-1)).view_as(blocks)

    best, best_error = centres, torch.full_like(peaks, torch.inf)
    for offset in _TRIED_STEPS:
        steps = (centres + offset).maximum(least)
        ratio = _scale(steps) / unit
        error = look_up(errors, steps).sum(2, keepdim=True, dtype=torch.int32) * ratio * ratio
        best, best_error = steps.where(error < best_error, best), error.minimum(best_error)

    codes = pad(look_up(nearest, best).flatten(1)[:, :columns], (0, columns % 2))
    of_blocks = (best - least | is_negative.int() << 7).where(is_finite, 127)
    scales = torch.cat([of_blocks, exponents.where(is_finite, _NAN_EXPONENT)], 1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.squeeze(2).to(torch.uint8)


def _scale(steps: Tensor) -> Tensor:
    return (steps << 19).view(torch.float32)


@functools.cache
def _tables(format: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each point of the grid from -2 to 2: the nearest code, and its squared error."""
    top, levels = FORMATS[format].top, FORMATS[format].levels
    # Two's complement has one more negative level, which is never written.
    usable = [(level / top, code) for code, level in enumerate(levels) if abs(level) <= top]
    points = (at / _GRID for at in range(-2 * _GRID, 2 * _GRID + 1))
    found = [min((abs(point - level), code) for level, code in usable) for point in points]
    return (
        torch.tensor([code for _, code in found], dtype=torch.uint8, device=device),
        torch.tensor([round(e * e * 2**22) for e, _ in found], dtype=torch.int32, device=device),
    )
