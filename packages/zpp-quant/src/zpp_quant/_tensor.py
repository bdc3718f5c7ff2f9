"""Codes and scales, and the way back to values."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from zpp_quant import _dispatch
from zpp_quant._checks import VALUE_DTYPES, check_buffer, check_dense, check_disjoint, check_dtype
from zpp_quant._scheme import Scheme


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A tensor of `shape` and `dtype`, held as uint8 codes and one fp32 scale per block.

    Blocks run along the last dimension and never span two rows. The constructor copies nothing,
    so `codes` and `scales` may be views of a larger buffer.
    """

    codes: Tensor
    scales: Tensor
    _: KW_ONLY
    format: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    block_size: int = 128
    rotate: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", torch.Size(self.shape))
        if any(size < 0 for size in self.shape):
            raise ValueError(f"shape is {tuple(self.shape)}; no size may be negative")
        check_dtype("dtype", self.dtype, VALUE_DTYPES)
        self._checked_scheme()

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def dequantize(self, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
        """Decode into `out`, or into a new tensor of `dtype` (by default the original one)."""
        if dtype is not None:
            check_dtype("dtype", dtype, VALUE_DTYPES)
        if out is None:
            out = torch.empty(self.shape, dtype=dtype or self.dtype, device=self.codes.device)
        elif dtype is not None:
            check_dense("out", out, (dtype,))
        return self._decode(out, accumulate=False)

    def add_to(self, out: Tensor) -> Tensor:
        """Add the decoded values to `out` in one pass. The sum is taken in fp32."""
        return self._decode(out, accumulate=True)

    def _decode(self, out: Tensor, *, accumulate: bool) -> Tensor:
        scheme = self._checked_scheme()
        check_buffer("out", out, VALUE_DTYPES, self.shape, self.codes.device)
        check_disjoint(out=out, codes=self.codes, scales=self.scales)
        _dispatch.decode(scheme, out, self.codes, self.scales, accumulate)
        return out

    def _checked_scheme(self) -> Scheme:
        # Checked on every use: the tensors can be resized in place after construction.
        scheme = Scheme(self.format, self.block_size, self.rotate, self.seed)
        check_dense("codes", self.codes, (torch.uint8,))
        device = self.codes.device
        check_buffer("codes", self.codes, (torch.uint8,), scheme.codes_shape(self.shape), device)
        check_buffer(
            "scales", self.scales, (torch.float32,), scheme.scales_shape(self.shape), device
        )
        return scheme
