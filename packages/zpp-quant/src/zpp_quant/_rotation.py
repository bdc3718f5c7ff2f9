"""The reference's rotation of the rows of a matrix: random signs, then a Hadamard transform."""

import torch
from torch import Tensor

from zpp_quant._random import GROUP_SIZE, signs

# Dividing first, and by a power of two, is exact and keeps the transform from overflowing.
_GROUP_GAIN = 1 / 32
# A row's last few columns may not fill a group. They are not rotated, only brought to the size of
# their rotated neighbours, whose scale they share: these are 1 / sqrt(32) and its inverse.
_TAIL_GAIN = float.fromhex("0x1.6a09e6p-3")
_INVERSE_TAIL_GAIN = float.fromhex("0x1.6a09e6p+2")


def rotate(values: Tensor, seed: int, again: bool = False) -> Tensor:
    groups, tail = _split(values)
    rotated = _hadamard(groups * _GROUP_GAIN * signs(seed, groups.shape[1], groups.device, again))
    return torch.cat((rotated.flatten(1), tail * _TAIL_GAIN), dim=1)


def unrotate(levels: Tensor, seed: int, again: bool = False) -> Tensor:
    groups, tail = _split(levels)
    restored = _hadamard(groups) * signs(seed, groups.shape[1], groups.device, again)
    return torch.cat((restored.flatten(1), tail * _INVERSE_TAIL_GAIN), dim=1)


def mix_groups(values: Tensor, count: int) -> Tensor:
    """Widen a rotation to span `count` groups. Applied twice, this multiplies by `count`."""
    if count == 1:
        return values
    return _hadamard(values.view(len(values), -1, count * GROUP_SIZE), GROUP_SIZE).flatten(1)


def _split(values: Tensor) -> tuple[Tensor, Tensor]:
    count = values.shape[1] // GROUP_SIZE
    whole = count * GROUP_SIZE
    return values[:, :whole].reshape(len(values), count, GROUP_SIZE), values[:, whole:]


def _hadamard(groups: Tensor, stride: int = 1) -> Tensor:
    while stride < (size := groups.shape[2]):
        low, high = groups.unflatten(2, (size // (2 * stride), 2, stride)).unbind(3)
        groups = torch.stack((low + high, low - high), dim=3).flatten(2)
        stride *= 2
    return groups
