"""How a run of values is written into a message of bytes, here and in zpp-comm.

Note [Same bytes]
A resumed run repeats an unbroken one bit for bit only if its messages are rounded alike. So a
message depends only on its values and on the seed that `for_stream` derives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from zpp_quant import _ops
from zpp_quant._formats import FORMATS
from zpp_quant._scheme import Scheme, always_rotates, scheme_for

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


class Wire(Protocol):
    """A way to write values as a message. Exact ones travel as `dtype`."""

    def for_stream(self, stream: int) -> "Wire":
        """Each stream has its own signs and noise, so that summed errors do not line up."""

    def message_bytes(self, size: int, dtype: torch.dtype) -> int:
        """The least room for `size` values."""

    def write(self, message: Tensor, values: Tensor, dtype: torch.dtype) -> None:
        """Fill all of `message`."""

    def read(self, message: Tensor, out: Tensor, dtype: torch.dtype, *, add: bool = False) -> None:
        """Write the message's values to `out`, or add them to it."""


@dataclass(frozen=True)
class Encoding:
    """A `Wire`: a format, or "exact", with the options of `quantize`, unchecked until `check`.

    A message is the values themselves, as the `dtype` that the methods take. Or else it is their
    codes, zeros up to a multiple of four bytes, and their scales. Zeros fill any room after that.
    """

    format: str = "exact"
    block_size: int = 128
    rotate: bool | None = None
    rounding: str = "nearest"
    seed: int | None = None
    # Stochastic rounding adds a number from torch's generator to the seed, as it does with no seed.
    fresh_noise: bool = False

    def __str__(self) -> str:
        """Two checked encodings have the same text if each can read the other's messages."""
        if self.is_exact:
            return "exact"
        seed = self.seed or 0 if self.rounding == "nearest" else self.seed
        return (
            f"{self.format} with block_size={self.block_size}, rotate={self.rotates}, "
            f"rounding={self.rounding!r}, seed={seed}"
        )

    @property
    def is_exact(self) -> bool:
        return self.format == "exact"

    @property
    def rotates(self) -> bool:
        return self.rotate or always_rotates(self.format)

    def scheme(self) -> Scheme:
        """Raises unless the format is a quantized one and the options suit it."""
        return scheme_for(self.format, self.block_size, self.rotate, self.rounding, self.seed)

    def check(self, name: str = "format") -> None:
        """`name` is that of the setting which gave the format."""
        if self.is_exact:
            self.check_no_options(f"{name} is exact")
        elif isinstance(self.format, str) and self.format in FORMATS:
            self.scheme()
        else:
            allowed = ", ".join(["exact", *FORMATS])
            raise ValueError(f"{name} is {self.format!r}; it must be one of {allowed}")

    def check_no_options(self, reason: str) -> None:
        if (self.block_size, self.rounding) != (128, "nearest") or self.rotate or self.seed:
            raise ValueError(f"{reason}, so block_size, rotate, rounding and seed have no effect")

    def for_stream(self, stream: int) -> "Encoding":
        """This encoding with a seed derived from `stream`, if a seed has any effect on it.

        Stochastic rounding with no seed is left as it is, and uses torch's generator. See `seeded`.
        """
        if not (self.rotates if self.rounding == "nearest" else self.seed is not None):
            return self
        return self.with_seed(stream_seed(self.seed or 0, stream))

    def with_seed(self, seed: int) -> "Encoding":
        return Encoding(
            self.format, self.block_size, self.rotate, self.rounding, seed, self.fresh_noise
        )

    def seeded(self) -> "Encoding":
        """Fill in a missing seed, so streams differ even if all ranks' generators are alike."""
        return replace(self, seed=0, fresh_noise=True) if self.seed is None else self

    def code_bytes(self, size: int) -> int:
        return -(-size * FORMATS[self.format].bits // 8)

    def message_bytes(self, size: int, dtype: torch.dtype) -> int:
        if self.is_exact:
            return size * dtype.itemsize
        return message_bytes(self.code_bytes(size), self._blocks(size))

    def parts(self, messages: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The codes and scales of one message, or of each row of several."""
        return message_parts(messages, self.code_bytes(size), self._blocks(size))

    def decode(self, parts: Sequence[Tensor], out: Tensor, *, add: bool = False) -> None:
        """Decode the contiguous codes and scales in `parts` into `out`."""
        codes, scales = parts
        _ops.decode(self.scheme(), out, codes, scales, add)

    def write(self, message: Tensor, values: Tensor, dtype: torch.dtype) -> None:
        used_bytes = self.message_bytes(len(values), dtype)
        # The gaps are sent too, so they must not show what the memory held before.
        if used_bytes < len(message):
            message[used_bytes:].zero_()
        if self.is_exact:
            message[:used_bytes].view(dtype).copy_(values)
            return
        codes, scales = self.parts(message, len(values))
        if gap := -len(codes) % 4:
            message[len(codes) : len(codes) + gap].zero_()
        noise = _ops.noise_for(self.rounding, fresh=self.fresh_noise or self.seed is None)
        values = values.detach().contiguous()
        _ops.encode(self.scheme(), values, codes, scales, self.seed or 0, noise)

    def read(self, message: Tensor, out: Tensor, dtype: torch.dtype, *, add: bool = False) -> None:
        if self.is_exact:
            values = message[: self.message_bytes(len(out), dtype)].view(dtype)
            (out.add_ if add else out.copy_)(values)
        else:
            self.decode(self.parts(message, len(out)), out, add=add)

    def _blocks(self, size: int) -> int:
        return -(-size // self.block_size)


def stream_seed(seed: int, stream: int) -> int:
    return (seed * _ODD_MULTIPLIER + stream + 1) % (1 << 64)


def message_bytes(codes: int, scales: int) -> int:
    return codes + -codes % 4 + 4 * scales


def message_parts(messages: Tensor, codes: int, scales: int) -> tuple[Tensor, Tensor]:
    """Views of that many codes and scales, in one message or in each row of several."""
    start = message_bytes(codes, 0)
    return messages[..., :codes], messages[..., start : start + 4 * scales].view(torch.float32)
