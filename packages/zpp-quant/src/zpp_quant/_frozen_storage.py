"""How a frozen weight lies in two tensors, its codes and its scales. Both have the weight's rows.

In version 1 they are what `quantize` gives, with the scales as int32 bit patterns, which no cast of
a model rounds. In version 2 they are fitted: see Note [Fitting]. A row's scales are then bytes: one
for each block, an exponent, and the row's part of the matrix's gains. So whatever shards or saves
rows takes the gains along. A stack of experts is so many matrices, each with gains of its own.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from zpp_quant import _fitting
from zpp_quant._checks import VALUE_DTYPES
from zpp_quant._formats import FORMATS
from zpp_quant._quantize import quantize
from zpp_quant._scheme import Scheme, always_rotates
from zpp_quant._tensor import QuantizedTensor

_SUFFIX = re.compile(rf"_(codes|scales)_({'|'.join(FORMATS)})_v\d+$")
_SAMPLED_ROWS = 1024
# Fitting makes many passes over its values, so a CPU takes `_FITTED_ELEMENTS` at a time, which its
# cache holds. To save launches, a GPU takes 1 / `_FITTED_PARTS` of the matrix, which keeps the
# temporaries under half of the matrix's size.
_FITTED_ELEMENTS, _FITTED_PARTS = 1 << 17, 32


@dataclass(frozen=True)
class Storage:
    """`shape` is the weight's: a matrix, or a stack of them."""

    format: str
    block_size: int
    shape: tuple[int, ...]
    version: int = 1

    @staticmethod
    def fitted(format: str, shape: tuple[int, ...]) -> "Storage":
        return Storage(format, _fitting.BLOCK_SIZE, shape, version=2)

    @staticmethod
    def from_facts(facts: Mapping[str, Any]) -> "Storage":
        if (version := facts.get("version", 1)) not in (1, 2):
            raise ValueError(f"these frozen codes have version {version}, so need a newer zpp")
        return Storage(facts["format"], facts["block_size"], tuple(facts["shape"]), version)

    def facts(self) -> dict[str, Any]:
        facts = {"format": self.format, "block_size": self.block_size, "shape": list(self.shape)}
        return facts if self.version == 1 else facts | {"version": self.version}

    def names(self, weight: str) -> tuple[str, str]:
        """The parameter names of the codes and scales of `weight`.

        They include the format and the version, so that a state dict never loads into another
        format.
        """
        suffix = f"{self.format}_v{self.version}"
        return f"{weight}_codes_{suffix}", f"{weight}_scales_{suffix}"

    def zeros(self, device: torch.device | str, rows: int | None = None) -> tuple[Tensor, Tensor]:
        """Codes and scales for that many `rows` of dimension 0, or for all."""
        *leading, columns = self.shape[0] if rows is None else rows, *self.shape[1:]
        scheme = Scheme(self.format, self.block_size, always_rotates(self.format), 0)
        width, dtype = scheme.blocks(columns), torch.int32
        if self.version == 2:
            width, dtype = width + 1 + self._gains_in_row, torch.uint8
        return (
            torch.zeros(*leading, scheme.code_bytes(columns), dtype=torch.uint8, device=device),
            torch.zeros(*leading, width, dtype=dtype, device=device),
        )

    @property
    def sampled_rows(self) -> range:
        """The rows from which the column gains are found, and so on which all rows' codes depend.

        Version 1 has no gains, and each expert of a stack finds its own, so both have no such rows.
        """
        if self.version == 1 or len(self.shape) == 3:
            return range(0)
        # An odd step does not fall on the same rows of every head, or of interleaved layers.
        return range(0, self.shape[0], -(-self.shape[0] // _SAMPLED_ROWS) | 1)

    def energies(self, sample: Iterable[Tensor], device: torch.device) -> Tensor:
        """The column energies that `encode` needs, from the `sampled_rows` given in parts."""
        total = torch.zeros(self.shape[-1], dtype=torch.int64, device=device)
        for part in sample:
            for _, rows in self._cut(part):
                total += _fitting.column_energies(rows)
        return total

    def encode(self, values: Tensor, start: int, energies: Tensor, *out: Tensor) -> None:
        """Write the codes and scales of the weight's rows from `start` on into `out`."""
        codes, scales = out
        values = values.float() if values.dtype == torch.float64 else values
        if self.version == 1:
            # `from_pretrained` memory-maps files, and older files do not align their data.
            values = values.clone() if values.data_ptr() % values.element_size() else values
            quantize(values, self.format, self.block_size, out=self._joined(codes, scales))
        elif len(self.shape) == 3:
            of_expert = Storage.fitted(self.format, self.shape[1:])
            for expert, matrix in enumerate(values):
                codes[expert], scales[expert] = of_expert.quantize(matrix)
        else:
            gains, width = _fitting.gain_codes(energies), self._gains_in_row
            shared_out = pad(gains, (0, self.shape[0] * width - len(gains))).view(-1, width)
            scales[:, -width:] = shared_out[start : start + len(values)]
            divisors = _fitting.gains_of(gains)
            for at, rows in self._cut(values):
                codes[at], scales[at, :-width] = _fitting.encode(rows, divisors, self.format)

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The codes and scales of the whole weight."""
        parts, weight = self.zeros(weight.device), weight.detach()
        if not weight.is_meta:
            rows = self.sampled_rows
            sample = [weight[: rows.stop : rows.step]]
            self.encode(weight, 0, self.energies(sample, weight.device), *parts)
        return parts

    def decode(
        self,
        codes: Tensor,
        scales: Tensor,
        dtype: torch.dtype,
        pick: Callable[[Tensor], Tensor] = lambda part: part,
    ) -> Tensor:
        """Decode whole matrices, or only the rows of one matrix that `pick` selects."""
        if self.version == 1:
            native = dtype if dtype in VALUE_DTYPES else torch.float32
            return self._joined(pick(codes), pick(scales)).dequantize(native).to(dtype)
        columns, width = self.shape[-1], self._gains_in_row
        gains = scales[..., : -(-columns // width), -width:].flatten(-2)[..., None, :columns]
        gains = _fitting.gains_of(gains if codes.dim() > 2 else gains[0])
        # Always decode to bf16 first, whose product with a gain is exact in fp32. So every dtype
        # gets a rounding of the same weight, and bf16 needs no fp32 copy.
        rounded = self._joined(pick(codes), _fitting.scales_of(pick(scales)[..., :-width]))
        values = rounded.dequantize(torch.bfloat16)
        if dtype != torch.float16:
            return values.to(dtype).mul_(gains.to(dtype))
        return torch.mul(values, gains, out=torch.empty_like(values, dtype=dtype))

    @property
    def _gains_in_row(self) -> int:
        return -(-self.shape[-1] // self.shape[-2])

    def _cut(self, rows: Tensor) -> list[tuple[slice, Tensor]]:
        fraction = 1 if rows.is_cpu else -(-self.shape[-2] // _FITTED_PARTS)
        step = max(_FITTED_ELEMENTS // self.shape[-1], fraction)
        places = (slice(start, start + step) for start in range(0, len(rows), step))
        return [(at, rows[at]) for at in places]

    def _joined(self, codes: Tensor, scales: Tensor) -> QuantizedTensor:
        return QuantizedTensor(
            codes,
            scales.view(torch.float32),
            format=self.format,
            shape=(*codes.shape[:-1], self.shape[-1]),
            block_size=self.block_size,
        )


def dense_name(name: str) -> str:
    """The name of the weight whose codes or scales are called `name`. Other names are unchanged."""
    return _SUFFIX.sub("", name)


def scale_values(scales: Tensor) -> Tensor:
    """Stored scales, as numbers that can be compared."""
    return scales.view(torch.float32) if scales.dtype == torch.int32 else scales
