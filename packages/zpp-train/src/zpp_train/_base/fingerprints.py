"""Sums of tensors' bits: cheap, and enough to notice a change that leaves no other trace."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Bits = tuple[Tensor, Tensor | None]


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    return sums_of(list(map(bits_of, tensors)))


def sums_of(views: Sequence[Bits]) -> list[int]:
    sums = [most.sum() if rest is None else most.sum() + rest.sum() for most, rest in views]
    if len({each.device for each in sums}) > 1:
        sums = [each.to(sums[0].device) for each in sums]
    return torch.stack(sums).tolist() if sums else []


def bits_of(tensor: Tensor) -> Bits:
    """As int64 and the bytes left over. To sum narrower integers, torch copies them."""
    data = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if not (whole := len(data) - len(data) % 8):
        return data, None
    return data[:whole].view(torch.int64), data[whole:] if whole < len(data) else None
