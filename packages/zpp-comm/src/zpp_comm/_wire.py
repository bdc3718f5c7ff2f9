"""How a chunk of values is written into a message of bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zpp_core import Partition
from zpp_quant import QuantizedTensor, quantize

_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class ExactWire:
    """The values themselves."""

    size: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def values(self, message: Tensor) -> Tensor:
        return message.view(self.dtype)

    def write(self, message: Tensor, values: Tensor, seed: int = 0) -> None:
        self.values(message).copy_(values)

    def add_to(self, out: Tensor, message: Tensor, seed: int = 0) -> None:
        out.add_(self.values(message))


@dataclass(frozen=True)
class QuantizedWire:
    """The codes of whole blocks, then their scales."""

    size: int
    format: str
    block_size: int
    rotate: bool

    @property
    def nbytes(self) -> int:
        return self._code_bytes(self.size) + 4 * self.size // self.block_size

    def write(self, message: Tensor, values: Tensor, seed: int = 0) -> None:
        out = self._view(message, 0, self.size, seed)
        quantize(values, self.format, self.block_size, rotate=self.rotate, seed=seed, out=out)

    def add_to(self, out: Tensor, message: Tensor, seed: int = 0, start: int = 0) -> None:
        """Add the values from `start` on. Only an unrotated message can be read in part."""
        self._view(message, start, len(out), seed).add_to(out)

    def _code_bytes(self, size: int) -> int:
        return -(-size * _BITS[self.format] // 8)

    def _view(self, message: Tensor, start: int, size: int, seed: int) -> QuantizedTensor:
        scales = message[self._code_bytes(self.size) :].view(torch.float32)
        return QuantizedTensor(
            message[self._code_bytes(start) : self._code_bytes(start + size)],
            scales[start // self.block_size : -(-(start + size) // self.block_size)],
            format=self.format,
            shape=(size,),
            block_size=self.block_size,
            rotate=self.rotate,
            seed=seed,
        )


Wire = ExactWire | QuantizedWire


def wires_for(partition: Partition, format: str, dtype: torch.dtype, *, rotate: bool) -> list[Wire]:
    """One for each bucket. Small tensors travel in fp32, and other exact ones in `dtype`."""
    return [
        ExactWire(bucket.chunk_size, torch.float32 if bucket.exact else dtype)
        if bucket.exact or format == "exact"
        else QuantizedWire(bucket.chunk_size, format, partition.block_size, rotate)
        for bucket in partition.buckets
    ]


def check_format(name: str, format: str, block_size: int) -> None:
    if format == "exact":
        return
    if format not in _BITS:
        raise ValueError(f"{name} is {format!r}; it must be one of exact, {', '.join(_BITS)}")
    quantize(torch.empty(0), format, block_size)  # refuses a block size that it does not have
