"""From values to codes and scales."""

import torch
from torch import Tensor

from zpp_quant import _ops
from zpp_quant._checks import VALUE_DTYPES, check_dense, check_storage
from zpp_quant._scheme import Scheme, scheme_for
from zpp_quant._tensor import QuantizedTensor, uninitialized


def quantize(
    x: Tensor,
    format: str,
    block_size: int = 128,
    *,
    rotate: bool | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """Round `x` to `format`, with one scale for each `block_size` elements of a row.

    Args:
        x: a dense tensor of fp32, bf16 or fp16.
        format: the name of a format, such as "int4".
        block_size: the number of values that share a scale, a power of two from 32 to 4096.
        rotate: whether to spread outliers first, with random signs and a Hadamard transform. By
            default only the rot formats do.
        rounding: "nearest" or "stochastic".
        seed: chooses the signs and the noise of stochastic rounding. Without it the signs are those
            of seed 0, and the noise is drawn from torch's CPU generator.
        out: is overwritten and returned. It must have the same shape, format and block size, and
            takes on this call's dtype, rotation and seed unless it is a view.

    Returns:
        The codes and scales, on the device of `x`. No gradient flows through them.

    Raises:
        TypeError: `x` or `out` is of the wrong kind or dtype.
        ValueError: an option is invalid or has no effect, `out` does not fit, or the memory of `x`
            was freed.
    """
    scheme = scheme_for(format, block_size, rotate, rounding, seed)
    check_dense("x", x, VALUE_DTYPES)
    if not torch.compiler.is_compiling():
        check_storage("x", x)
    x = x.detach().contiguous()
    if out is None:
        out = uninitialized(scheme, x.shape, x.dtype, x.device)
    else:
        check_out(out, x.shape, x.device, scheme)
    noise = _ops.noise_for(rounding, fresh=seed is None)
    _ops.encode(scheme, x, out.codes, out.scales, 0 if seed is None else seed, noise)
    out._describe(scheme, x.dtype)
    return out


def check_out(
    out: QuantizedTensor, shape: tuple[int, ...], device: torch.device, scheme: Scheme
) -> None:
    if not isinstance(out, QuantizedTensor):
        raise TypeError(f"out is a {type(out).__name__}; it must be a QuantizedTensor")
    for name, given, needed in (
        ("shape", tuple(out.shape), tuple(shape)),
        ("format", out.format, scheme.format),
        ("block_size", out.block_size, scheme.block_size),
        ("device", out.device, device),
    ):
        if given != needed:
            raise ValueError(f"out has {name} {given}; this call needs {needed}")
    if out._base is not None and (out.rotate != scheme.rotate or out.seed != scheme.seed):
        raise ValueError(
            "out is a view of a larger tensor or of a packed buffer, so it must keep its rotation: "
            f"rotate={out.rotate} and seed={out.seed}, not rotate={scheme.rotate} and "
            f"seed={scheme.seed}. QuantizedTensor.empty takes both"
        )
