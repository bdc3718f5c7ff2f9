"""How a run of values is written into a message of bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zpp_quant import _ops, _random
from zpp_quant._formats import FORMATS
from zpp_quant._scheme import Scheme, scheme_for


@dataclass(frozen=True)
class ExactWire:
    """The values themselves."""

    dtype: torch.dtype

    def __str__(self) -> str:
        return "exact"

    def nbytes(self, size: int) -> int:
        return size * self.dtype.itemsize

    def write(self, message: Tensor, values: Tensor, stream: int) -> None:
        self._view(message, len(values)).copy_(values)
        message[self.nbytes(len(values)) :].zero_()

    def read(self, message: Tensor, out: Tensor, stream: int, *, add: bool = False) -> None:
        (out.add_ if add else out.copy_)(self._view(message, len(out)))

    def _view(self, message: Tensor, size: int) -> Tensor:
        return message[: self.nbytes(size)].view(self.dtype)


@dataclass(frozen=True)
class QuantizedWire:
    """Codes, zeros up to a multiple of four bytes, and scales.

    Each `stream` has its own signs and noise, so that errors which are summed do not line up.
    """

    scheme: Scheme
    rounding: str
    seed: int
    fresh_noise: bool

    def __str__(self) -> str:
        return (
            f"{self.scheme.format} with block_size={self.scheme.block_size}, "
            f"rotate={self.scheme.rotate}, rounding={self.rounding!r}, seed={self.seed}"
        )

    def nbytes(self, size: int) -> int:
        return message_bytes(self.scheme.code_bytes(size), self.scheme.blocks(size))

    def write(self, message: Tensor, values: Tensor, stream: int) -> None:
        own, (codes, scales) = self.reseeded(stream), self._parts(message, len(values))
        if len(message) > codes.nbytes + scales.nbytes:
            message.zero_()  # The gaps are sent too.
        noise = _ops.noise_for(self.rounding, fresh=self.fresh_noise)
        seed = own.seed if noise is not None else own.scheme.seed
        _ops.encode(own.scheme, values.contiguous(), codes, scales, seed, noise)

    def read(self, message: Tensor, out: Tensor, stream: int, *, add: bool = False) -> None:
        _ops.decode(self.reseeded(stream).scheme, out, *self._parts(message, len(out)), add)

    def reseeded(self, stream: int) -> "QuantizedWire":
        scheme, seed = self.scheme, _random.mix(self.seed, stream)
        if scheme.rotate:
            scheme = Scheme(scheme.format, scheme.block_size, True, seed)
        return QuantizedWire(scheme, self.rounding, seed, self.fresh_noise)

    def _parts(self, message: Tensor, size: int) -> tuple[Tensor, Tensor]:
        return message_parts(message, self.scheme.code_bytes(size), self.scheme.blocks(size))


Wire = ExactWire | QuantizedWire


def message_bytes(codes: int, scales: int) -> int:
    return codes + -codes % 4 + 4 * scales


def message_parts(messages: Tensor, codes: int, scales: int) -> tuple[Tensor, Tensor]:
    """Views of that many codes and scales, in one message or in each row of several."""
    start = message_bytes(codes, 0)
    return messages[..., :codes], messages[..., start : start + 4 * scales].view(torch.float32)


def wire_for(
    dtype: torch.dtype,
    format: str,
    block_size: int,
    rotate: bool | None,
    rounding: str,
    seed: int | None,
) -> Wire:
    if format == "exact":
        check_no_options("the format is exact", block_size, rotate, rounding, seed)
        return ExactWire(dtype)
    if format not in list(FORMATS):
        raise ValueError(f"format is {format!r}; it must be one of exact, {', '.join(FORMATS)}")
    return quantized_wire(format, block_size, rotate, rounding, seed)


def quantized_wire(
    format: str, block_size: int, rotate: bool | None, rounding: str, seed: int | None
) -> QuantizedWire:
    scheme = scheme_for(format, block_size, rotate, rounding, seed)
    return QuantizedWire(scheme, rounding, seed or 0, fresh_noise=seed is None)


def check_no_options(
    reason: str, block_size: int, rotate: bool | None, rounding: str, seed: int | None
) -> None:
    if (block_size, rounding) != (128, "nearest") or rotate or seed:
        raise ValueError(f"{reason}, so block_size, rotate, rounding and seed have no effect")
