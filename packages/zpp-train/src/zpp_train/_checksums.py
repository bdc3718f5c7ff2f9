"""Sums of tensors' bits: cheap, and enough to notice a change that leaves no other trace."""

from collections.abc import Iterable

import torch
from torch import Tensor


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    sums = list(map(_sum_of_bits, tensors))
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """As int64 and the bytes left over. To sum narrower integers, torch copies them."""
    data = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if not (whole := len(data) - len(data) % 8):
        return data.sum()
    total = data[:whole].view(torch.int64).sum()
    return total + data[whole:].sum() if whole < len(data) else total
