"""Counter-based random bits: the same on every device, in any order, and with no state."""

import torch
from torch import Tensor

GROUP_SIZE = 32
_UINT32 = (1 << 32) - 1
_UINT64 = (1 << 64) - 1


def mix(seed: int, stream: int = 0) -> int:
    """Output `stream` of SplitMix64, so that neighbouring seeds give unrelated keys."""
    key = (seed + (stream + 1) * 0x9E3779B97F4A7C15) & _UINT64
    key = ((key ^ key >> 30) * 0xBF58476D1CE4E5B9) & _UINT64
    key = ((key ^ key >> 27) * 0x94D049BB133111EB) & _UINT64
    return key ^ key >> 31


def sign_key(seed: int) -> int:
    return mix(seed, 0)


def noise_key(seed: int) -> int:
    return mix(seed, 1)


def signs(seed: int, groups: int, device: torch.device, again: bool = False) -> Tensor:
    """±1 for each column of each group. Rows share them, so a row decodes without its index."""
    words = _keyed_hash(sign_key(seed), torch.arange(groups, device=device))
    if again:  # for a second rotation
        words = _scramble(words + 0x9E3779B9 & _UINT32)
    bits = words.unsqueeze(1) >> torch.arange(GROUP_SIZE, device=device) & 1
    return 1 - 2 * bits.float()


def noise(seed: int, rows: int, columns: int, device: torch.device) -> Tensor:
    """16 bits for each element of a matrix."""
    groups = torch.arange(rows * -(-columns // GROUP_SIZE), device=device)
    words = _keyed_hash(noise_key(seed), groups) + (groups >> 32)
    offsets = torch.arange(GROUP_SIZE, device=device) * 0x9E3779B9
    bits = _scramble((words.unsqueeze(1) + offsets) & _UINT32) >> 16
    return bits.int().view(rows, -1)[:, :columns]


def _keyed_hash(key: int, counters: Tensor) -> Tensor:
    return _scramble(_scramble((counters ^ key & _UINT32) & _UINT32) ^ (key >> 32))


def _scramble(words: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer."""
    words = (words ^ words >> 16) * 0x85EBCA6B & _UINT32
    words = (words ^ words >> 13) * 0xC2B2AE35 & _UINT32
    return words ^ words >> 16
