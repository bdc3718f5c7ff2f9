"""From values to codes and scales."""

import torch
from torch import Tensor

from zpp_quant import _dispatch
from zpp_quant._checks import VALUE_DTYPES, check_dense, check_disjoint
from zpp_quant._scheme import Scheme
from zpp_quant._tensor import QuantizedTensor


def quantize(
    x: Tensor,
    format: str,
    block_size: int = 128,
    *,
    rotate: bool = False,
    seed: int = 0,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """Round `x` to `format`, with one scale for each `block_size` elements of a row.

    `rotate` first spreads outliers, with random signs chosen by `seed` and a Hadamard transform.
    `out` is overwritten and returned. It must have the same shape, format and block size, and takes
    on this call's dtype, rotation and seed.
    """
    scheme = Scheme(format, block_size, rotate, seed)
    check_dense("x", x, VALUE_DTYPES)
    x = x.detach().resolve_neg().contiguous()
    if out is None:
        out = QuantizedTensor(
            x.new_empty(scheme.codes_shape(x.shape), dtype=torch.uint8),
            x.new_empty(scheme.scales_shape(x.shape), dtype=torch.float32),
            format=format,
            shape=x.shape,
            block_size=block_size,
        )
    else:
        _check_out(out, x, scheme)
    _dispatch.encode(scheme, x, out.codes, out.scales)
    # These describe the codes, so they change with them: a stale seed would decode to noise.
    for name, value in (("dtype", x.dtype), ("rotate", rotate), ("seed", seed)):
        object.__setattr__(out, name, value)
    return out


def _check_out(out: QuantizedTensor, x: Tensor, scheme: Scheme) -> None:
    if not isinstance(out, QuantizedTensor):
        raise TypeError(f"out is a {type(out).__name__}; it must be a QuantizedTensor")
    out._checked_scheme()
    for name, given, needed in (
        ("shape", tuple(out.shape), tuple(x.shape)),
        ("format", out.format, scheme.format),
        ("block_size", out.block_size, scheme.block_size),
        ("device", out.codes.device, x.device),
    ):
        if given != needed:
            raise ValueError(f"out has {name} {given}; this call needs {needed}")
    check_disjoint(x=x, codes=out.codes, scales=out.scales)
