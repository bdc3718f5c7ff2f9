"""The definition of the formats, in plain PyTorch. It also serves devices that have no kernels.

Every operation is one correctly rounded fp32 operation in a fixed order, which is what lets the
native kernels give the same bytes. All tensors here are matrices.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from zpp_quant._scheme import Scheme

_GROUP_SIZE = 32
# Dividing first, and by a power of two, is exact and keeps the transform from overflowing.
_GROUP_GAIN = 1 / 32
# A row's last few columns may not fill a group. They are not rotated, only brought to about the
# size of their rotated neighbours, whose scale they share.
_TAIL_GAIN = 1 / 8
# Just under the largest fp32, so that the top code times the scale stays finite.
_LARGEST_PEAK = float.fromhex("0x1.fffff0p127")
_UINT32 = (1 << 32) - 1


def encode(scheme: Scheme, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    rows, columns = values.shape
    values = _rotate(values.float(), scheme.key) if scheme.rotate else values.float()
    blocks = pad(values, (0, -columns % scheme.block_size)).reshape(rows, -1, scheme.block_size)
    peaks = blocks.abs().amax(dim=2)
    # A tensor, because CUDA turns division by a Python number into a multiplication.
    top_code = torch.full_like(peaks, 2 ** (scheme.bits - 1) - 1)
    steps = (peaks.clamp(max=_LARGEST_PEAK) / top_code).clamp(min=torch.finfo(torch.float32).tiny)
    scales.copy_(steps.where(peaks.isfinite(), torch.nan))
    levels = (blocks * scales.reciprocal().unsqueeze(2)).round().nan_to_num(nan=0)
    unpacked = levels.to(torch.int8).view(torch.uint8).view(rows, -1)
    if scheme.bits == 4:
        unpacked = unpacked[:, 0::2] & 0xF | unpacked[:, 1::2] << 4
    codes.copy_(unpacked[:, : codes.shape[1]])


def decode(scheme: Scheme, values: Tensor, codes: Tensor, scales: Tensor, accumulate: bool) -> None:
    columns = values.shape[1]
    if scheme.bits == 4:
        nibbles = torch.stack((codes & 0xF, codes >> 4), dim=2).flatten(1)[:, :columns]
        levels = (nibbles ^ 8).float() - 8
    else:
        levels = codes.view(torch.int8).float()
    if scheme.rotate:
        levels = _unrotate(levels, scheme.key)
    decoded = levels * scales.repeat_interleave(scheme.block_size, dim=1)[:, :columns]
    values.copy_(values.float() + decoded if accumulate else decoded)


def _rotate(values: Tensor, key: int) -> Tensor:
    groups, tail = _split(values)
    rotated = _hadamard(groups * _GROUP_GAIN * _signs(groups, key))
    return torch.cat((rotated.flatten(1), tail * _TAIL_GAIN), dim=1)


def _unrotate(levels: Tensor, key: int) -> Tensor:
    groups, tail = _split(levels)
    restored = _hadamard(groups) * _signs(groups, key)
    return torch.cat((restored.flatten(1), tail / _TAIL_GAIN), dim=1)


def _split(values: Tensor) -> tuple[Tensor, Tensor]:
    count = values.shape[1] // _GROUP_SIZE
    whole = count * _GROUP_SIZE
    return values[:, :whole].reshape(len(values), count, _GROUP_SIZE), values[:, whole:]


def _hadamard(groups: Tensor) -> Tensor:
    for stride in (1, 2, 4, 8, 16):
        low, high = groups.unflatten(2, (_GROUP_SIZE // (2 * stride), 2, stride)).unbind(3)
        groups = torch.stack((low + high, low - high), dim=3).flatten(2)
    return groups


def _signs(groups: Tensor, key: int) -> Tensor:
    """±1 for each column. Rows share their signs, so a row decodes without knowing its index."""
    counters = torch.arange(groups.shape[1], device=groups.device) & _UINT32
    words = _scramble(_scramble(counters ^ (key & _UINT32)) ^ (key >> 32))
    bits = words.unsqueeze(1) >> torch.arange(_GROUP_SIZE, device=groups.device) & 1
    return 1 - 2 * bits.float()


def _scramble(words: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer."""
    words = (words ^ words >> 16) * 0x85EBCA6B & _UINT32
    words = (words ^ words >> 13) * 0xC2B2AE35 & _UINT32
    return words ^ words >> 16
