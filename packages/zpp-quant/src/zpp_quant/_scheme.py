"""The formats, and everything besides the data that decoding needs."""

from collections.abc import Sequence
from dataclasses import dataclass

_BITS = {"int8": 8, "int4": 4}
_BLOCK_SIZES = tuple(1 << power for power in range(5, 13))
_UINT64 = (1 << 64) - 1


@dataclass(frozen=True)
class Scheme:
    format: str
    block_size: int
    rotate: bool
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in _BITS:
            raise ValueError(f"format is {self.format!r}; it must be one of {', '.join(_BITS)}")
        if type(self.block_size) is not int or self.block_size not in _BLOCK_SIZES:
            raise ValueError(
                f"block_size is {self.block_size!r}; it must be a power of two from 32 to 4096"
            )
        if type(self.rotate) is not bool:
            raise ValueError(f"rotate is {self.rotate!r}; it must be True or False")
        if type(self.seed) is not int or not 0 <= self.seed <= _UINT64:
            raise ValueError(f"seed is {self.seed!r}; it must be an integer from 0 to 2**64 - 1")
        if self.seed and not self.rotate:
            raise ValueError("seed chooses the rotation's signs; pass rotate=True or leave it out")

    @property
    def bits(self) -> int:
        return _BITS[self.format]

    @property
    def key(self) -> int:
        """The seed after one SplitMix64 step, so that neighbouring seeds give unrelated signs."""
        key = (self.seed + 0x9E3779B97F4A7C15) & _UINT64
        key = ((key ^ key >> 30) * 0xBF58476D1CE4E5B9) & _UINT64
        key = ((key ^ key >> 27) * 0x94D049BB133111EB) & _UINT64
        return key ^ key >> 31

    def codes_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], -(-shape[-1] * self.bits // 8)) if shape else ()

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], -(-shape[-1] // self.block_size)) if shape else ()
