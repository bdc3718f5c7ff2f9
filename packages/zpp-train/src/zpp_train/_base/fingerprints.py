"""Sums of tensors' bits: cheap, and enough to notice a change that leaves no other trace."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")
_Bits = tuple[Tensor, Tensor | None]


class Fingerprints(Generic[Key]):
    """Remembers the sums of contiguous `tensors`. Only `changed` makes the host wait for a GPU."""

    def __init__(self, tensors: Mapping[Key, Tensor]) -> None:
        self._bits = {key: _bits_of(tensor) for key, tensor in tensors.items()}
        self._sums: dict[Key, Tensor] = {}
        self.accept(tensors)

    def accept(self, keys: Iterable[Key]) -> None:
        self._sums.update((key, _sum(self._bits[key])) for key in keys)

    def changed(self) -> list[Key]:
        now = [_sum(bits) for bits in self._bits.values()]
        sums = _numbers([*self._sums.values(), *now])
        found = zip(self._bits, sums[: len(now)], sums[len(now) :], strict=True)
        return [key for key, before, after in found if before != after]


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    return _numbers([_sum(_bits_of(tensor)) for tensor in tensors])


def _sum(bits: _Bits) -> Tensor:
    most, rest = bits
    return most.sum() if rest is None else most.sum() + rest.sum()


def _numbers(sums: Sequence[Tensor]) -> list[int]:
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def _bits_of(tensor: Tensor) -> _Bits:
    """View the bits as int64, plus the bytes left over.

    torch would copy narrower integers to sum.
    """
    data = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if not (whole := len(data) - len(data) % 8) or data.storage_offset() % 8:
        return data, None
    return data[:whole].view(torch.int64), data[whole:] if whole < len(data) else None
