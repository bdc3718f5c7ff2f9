"""Everything besides the data that decoding needs, and the options that only encoding has."""

from collections.abc import Sequence
from dataclasses import dataclass

from zpp_quant._formats import FORMATS, Gaussian

_BLOCK_SIZES = tuple(1 << power for power in range(5, 13))


@dataclass(frozen=True)
class Scheme:
    """`seed` chooses the rotation's signs."""

    format: str
    block_size: int
    rotate: bool
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in FORMATS:
            raise ValueError(f"format is {self.format!r}; it must be one of {', '.join(FORMATS)}")
        if type(self.block_size) is not int or self.block_size not in _BLOCK_SIZES:
            raise ValueError(
                f"block_size is {self.block_size!r}; it must be a power of two from 32 to 4096"
            )
        if type(self.rotate) is not bool:
            raise ValueError(f"rotate is {self.rotate!r}; it must be True or False")
        if always_rotates(self.format) and not self.rotate:
            raise ValueError(f"rotate is False, but {self.format} always rotates; leave it out")
        check_seed(self.seed)
        if not self.rotate and self.seed != 0:
            raise ValueError("seed chooses the rotation's signs; pass rotate=True or leave it out")

    @property
    def bits(self) -> int:
        return FORMATS[self.format].bits

    def code_bytes(self, columns: int) -> int:
        return (columns * self.bits + 7) // 8

    def blocks(self, columns: int) -> int:
        return (columns + self.block_size - 1) // self.block_size

    def codes_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if not shape:
            return () if self.bits <= 8 else (self.code_bytes(1),)
        return (*shape[:-1], self.code_bytes(shape[-1]))

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], self.blocks(shape[-1])) if shape else ()


def always_rotates(format: object) -> bool:
    return isinstance(format, str) and isinstance(FORMATS.get(format), Gaussian)


def check_seed(seed: int) -> None:
    if type(seed) is not int or seed < 0 or seed >= 1 << 64:
        raise ValueError(f"seed is {seed!r}; it must be an integer from 0 to 2**64 - 1")


def check_stochastic(format: str) -> None:
    if always_rotates(format):
        raise ValueError(
            f"{format} has no stochastic rounding. Its randomness is in the rotation: pass another "
            "seed for each call"
        )


def scheme_for(
    format: str, block_size: int, rotate: bool | None, rounding: str, seed: int | None
) -> Scheme:
    """The scheme that these options of `quantize` lead to, once they are checked."""
    if rounding not in ("nearest", "stochastic"):
        raise ValueError(f"rounding is {rounding!r}; it must be 'nearest' or 'stochastic'")
    rotate = always_rotates(format) if rotate is None else rotate
    seed = 0 if seed is None else seed
    check_seed(seed)
    if rounding == "stochastic":
        check_stochastic(format)
    elif rotate is False and seed != 0:
        raise ValueError(
            "seed has no effect here; pass rotate=True or rounding='stochastic', or leave it out"
        )
    return Scheme(format, block_size, rotate, seed if rotate else 0)
