"""The definition of the formats, in plain PyTorch. It also serves devices that have no kernels.

Every operation is one correctly rounded fp32 operation in a fixed order, and every sum is of
integers. That is what lets the native kernels give the same bytes. The arguments are matrices.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from zpp_quant import _random
from zpp_quant._formats import FORMATS, Float, Gaussian, Integer, Table
from zpp_quant._rotation import mix_groups, rotate, unrotate
from zpp_quant._scheme import Scheme, always_rotates

_FP32 = torch.finfo(torch.float32)
# Just under the largest fp32, so that the top level times the scale stays finite.
_LARGEST_PEAK = float.fromhex("0x1.fffff0p127")


def encode(
    scheme: Scheme, values: Tensor, noise_seed: int | None, gains: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Codes and scales. With a `noise_seed`, rounding is stochastic.

    Values that have `gains` are divided by them first, and get a wider rotation and bf16 scales.
    """
    format, (rows, columns) = FORMATS[scheme.format], values.shape
    if gains is not None:
        values = (values.float() / gains).where(gains != 0, 0)
    values = values.float()
    for again, groups in _rotations(scheme, is_balanced=gains is not None):
        values = mix_groups(rotate(values, scheme.seed, again), groups) * (1 / groups)
    blocks = _blocks(values, scheme.block_size)
    peaks = blocks.abs().amax(dim=2, keepdim=True)
    finite = peaks.isfinite()
    # A tensor, because CUDA turns division by a Python number into a multiplication.
    top = torch.full_like(peaks, format.top)
    scales = (peaks.clamp(max=_LARGEST_PEAK) / top).clamp(min=_FP32.tiny)
    # Round the scales up to bf16, so that the largest value still has a code.
    if gains is not None:
        scales = (scales.where(finite, 1).view(torch.int32) + 0xFFFF & ~0xFFFF).view(torch.float32)
    scaled = (blocks * scales.reciprocal()).where(finite, 0)
    noise = None
    if noise_seed is not None:
        noise = _blocks(_random.noise(noise_seed, rows, columns, values.device), scheme.block_size)

    if isinstance(format, Integer):
        codes = _integer_codes(format, scaled, noise)
    elif isinstance(format, Float):
        codes = _float_codes(format, scaled, noise)
    elif isinstance(format, Table):
        codes = _table_codes(format, scaled, noise)
    else:
        codes, correction = _gaussian_codes(format, scaled, columns)
        scales = (scales * correction).clamp(max=_FP32.max)
    codes = codes.flatten(1)[:, :columns]
    scales = scales.where(finite, torch.nan).squeeze(2)
    return pack(codes, format.bits), scales if gains is None else _shortened(scales)


def decode(
    scheme: Scheme,
    codes: Tensor,
    scales: Tensor,
    columns: int,
    noise_seed: int | None = None,
    gains: Tensor | None = None,
) -> Tensor:
    """The values, in fp32. With the encoder's `noise_seed`, its noise is taken out again."""
    format, indices = FORMATS[scheme.format], unpack(codes, scheme.bits, columns)
    if isinstance(format, Integer):
        half = 1 << format.bits - 1
        levels = ((indices ^ half) - half).float()
    else:
        levels = _table(format.levels, scales)[indices]
    if noise_seed is not None:
        noise = _random.noise(noise_seed, len(levels), columns, levels.device)
        levels = levels + (65535 - 2 * noise).float() * 2**-17
    for again, groups in reversed(_rotations(scheme, is_balanced=gains is not None)):
        levels = unrotate(mix_groups(levels, groups), scheme.seed, again)
    blocks = _blocks(levels, scheme.block_size) * scales.float().unsqueeze(2)
    values = blocks.flatten(1)[:, :columns]
    return values if gains is None else values * gains


def pack(codes: Tensor, bits: int) -> Tensor:
    """Each row as a little-endian stream of bits, with zeros after the last code."""
    count, size = _word(bits)
    words = (_blocks(codes, count) << _shifts(count, bits, codes)).sum(2, dtype=torch.int32)
    packed = (words.unsqueeze(2) >> _shifts(size, 8, codes) & 0xFF).to(torch.uint8)
    return packed.flatten(1)[:, : (codes.shape[1] * bits + 7) // 8]


def unpack(packed: Tensor, bits: int, columns: int) -> Tensor:
    count, size = _word(bits)
    words = (_blocks(packed.int(), size) << _shifts(size, 8, packed)).sum(2, dtype=torch.int32)
    codes = words.unsqueeze(2) >> _shifts(count, bits, packed) & (1 << bits) - 1
    return codes.flatten(1)[:, :columns]


def _integer_codes(format: Integer, scaled: Tensor, noise: Tensor | None) -> Tensor:
    return _round(scaled, noise).clamp(-format.top, format.top) & (1 << format.bits) - 1


def _float_codes(format: Float, scaled: Tensor, noise: Tensor | None) -> Tensor:
    # Subnormals have the spacing of the smallest normal numbers.
    exponents = ((scaled.abs().view(torch.int32) >> 23) - 127).clamp(min=format.smallest_exponent)
    steps_per_unit = ((127 + format.mantissa_bits - exponents) << 23).view(torch.float32)
    codes_before = (exponents - format.smallest_exponent) << format.mantissa_bits
    magnitudes = codes_before + _round(scaled.abs() * steps_per_unit, noise)
    return magnitudes.clamp(max=format.top_code) | scaled.signbit().int() << format.bits - 1


def _table_codes(format: Table, scaled: Tensor, noise: Tensor | None) -> Tensor:
    if noise is None:
        return _count_below(format.thresholds, scaled)
    below, levels = _count_below(format.levels[1:-1], scaled), _table(format.levels, scaled)
    low, gap = levels[below], levels[below + 1] - levels[below]
    return below + (scaled > low + noise.float() * 2**-16 * gap)


def _gaussian_codes(format: Gaussian, scaled: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """The codes, and for each block ‖x‖² / ⟨x, levels⟩."""
    whole = scaled.round()
    sizes = _sum(_blocks(scaled.new_ones(1, columns), scaled.shape[2]))
    energies = _sum(whole * whole)
    indices = torch.zeros_like(whole, dtype=torch.int32)
    for threshold in _table(format.squared_thresholds, scaled):
        indices = indices + (whole * whole > energies / sizes * threshold)
    overlaps = _sum(whole.abs() * _table(format.in_512ths, scaled)[indices])
    codes = indices | (whole < 0).int() << format.bits - 1
    return codes, energies / overlaps.clamp(min=1) * 512


def _rotations(scheme: Scheme, *, is_balanced: bool) -> list[tuple[bool, int]]:
    """For each rotation in the encoder's order: whether it is the second, and the groups it mixes.

    A `rot` scale has no bias if the values that share it are Gaussian. For that they must be
    rotated together, and twice, since one rotation of a block with few nonzero values gives only a
    few distinct magnitudes.
    """
    if not (scheme.rotate and is_balanced):
        return [(False, 1)] * scheme.rotate
    groups = min(scheme.block_size // _random.GROUP_SIZE, 4)
    return [(False, groups), (True, groups)][: 1 + always_rotates(scheme.format)]


def _shortened(scales: Tensor) -> Tensor:
    """The nearest bf16, and 0 for a block of zeros."""
    bits = scales.view(torch.int32)
    return (bits + 0x8000 >> 16).where(bits > 0x00800000, 0).short().view(torch.bfloat16)


def _round(steps: Tensor, noise: Tensor | None) -> Tensor:
    if noise is None:
        return steps.round().int()
    return ((steps * 2**16).round().int() + noise) >> 16


def _sum(blocks: Tensor) -> Tensor:
    return blocks.int().sum(dim=2, keepdim=True, dtype=torch.int32).float()


def _count_below(thresholds: Sequence[float], values: Tensor) -> Tensor:
    count = torch.zeros_like(values, dtype=torch.int32)
    for threshold in _table(thresholds, values):
        count = count + (threshold < values)
    return count


def _table(levels: Sequence[float], like: Tensor) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=like.device)


def _blocks(matrix: Tensor, size: int) -> Tensor:
    return torch.unflatten(pad(matrix, (0, -matrix.shape[1] % size)), 1, (-1, size))


def _word(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def _shifts(count: int, step: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device) * step
