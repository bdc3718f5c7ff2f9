"""The formats, as data. Each family has one codec in csrc/codecs.h and one rule in _reference.py.

`top` is what a block's largest magnitude is scaled to, and `levels` is the value of every code.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Integer:
    """Two's complement. The most negative code is never written."""

    bits: int

    @property
    def top(self) -> float:
        return (1 << self.bits - 1) - 1

    @property
    def levels(self) -> tuple[float, ...]:
        half = 1 << self.bits - 1
        return (*range(half), *range(-half, 0))


@dataclass(frozen=True)
class Float:
    """Sign, exponent and mantissa, with subnormals. Codes above `top` are infinity or NaN."""

    exponent_bits: int
    mantissa_bits: int
    top: float

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def smallest_exponent(self) -> int:
        return 2 - (1 << self.exponent_bits - 1)

    @property
    def top_code(self) -> int:
        fraction, exponent = math.frexp(self.top)
        return int((exponent - 1 - self.smallest_exponent + 2 * fraction) * 2**self.mantissa_bits)

    @property
    def levels(self) -> tuple[float, ...]:
        return _with_signs(tuple(map(self._magnitude, range(1 << self.bits - 1))))

    def _magnitude(self, code: int) -> float:
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        fraction = mantissa / (1 << self.mantissa_bits)
        if exponent == 0:
            return math.ldexp(fraction, self.smallest_exponent)
        value = math.ldexp(1 + fraction, self.smallest_exponent + exponent - 1)
        return value if value <= self.top else math.nan if mantissa else math.inf


@dataclass(frozen=True)
class Table:
    """A code is an index into ascending levels from -1 to 1."""

    levels: tuple[float, ...]
    top: float = 1

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def thresholds(self) -> tuple[float, ...]:
        return _midpoints(self.levels)


@dataclass(frozen=True)
class Gaussian:
    """A sign and an index into the Lloyd-Max magnitudes of a unit Gaussian (EDEN).

    Values are always rotated, and the stored scale is the one that makes the result unbiased.
    Values and magnitudes are whole numbers of 1/512, so that a block's sums are exact in 31 bits.
    """

    in_512ths: tuple[int, ...]
    top: float = 512

    @property
    def magnitudes(self) -> tuple[float, ...]:
        return tuple(count / 512 for count in self.in_512ths)

    @property
    def bits(self) -> int:
        return len(self.magnitudes).bit_length()

    @property
    def levels(self) -> tuple[float, ...]:
        return _with_signs(self.magnitudes)

    @property
    def squared_thresholds(self) -> tuple[float, ...]:
        return tuple(midpoint * midpoint for midpoint in _midpoints(self.magnitudes))


def _with_signs(magnitudes: tuple[float, ...]) -> tuple[float, ...]:
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


def _midpoints(levels: tuple[float, ...]) -> tuple[float, ...]:
    return tuple((levels[i] + levels[i + 1]) / 2 for i in range(len(levels) - 1))


Format = Integer | Float | Table | Gaussian

# QLoRA's NormalFloat (arXiv 2305.14314), to the precision of fp32.
_NF4_BELOW_ZERO = (
    -1.0,
    -0.6961928,
    -0.52507305,
    -0.3949175,
    -0.28444138,
    -0.18477343,
    -0.091050036,
)
_NF4_ABOVE_ZERO = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)

FORMATS: dict[str, Format] = {
    "int8": Integer(8),
    "int4": Integer(4),
    "nf4": Table((*_NF4_BELOW_ZERO, 0.0, *_NF4_ABOVE_ZERO)),
    "rot3": Gaussian((125, 387, 688, 1102)),
    "rot2": Gaussian((232, 773)),
    "rot1": Gaussian((409,)),
    "fp8_e4m3": Float(4, 3, top=448),
    "fp8_e5m2": Float(5, 2, top=57344),
    "fp6_e3m2": Float(3, 2, top=28),
    "fp4_e2m1": Float(2, 1, top=6),
    "fp12_e4m7": Float(4, 7, top=510),
}
