"""Other ways to quantize, for bench_kernels.py. All use blocks of 128.

Each gives its variants of a format as pairs of encode and decode, and the fastest is reported.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zpp_quant import _reference
from zpp_quant._formats import FORMATS
from zpp_quant._scheme import scheme_for

Variant = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
BLOCK = 128
FLOAT8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def compiled(encode: Callable[[Tensor], Any], decode: Callable[[Any], Tensor]) -> Variant:
    return torch.compile(encode, dynamic=False), torch.compile(decode, dynamic=False)


def same_maths(format: str, rotate: bool, x: Tensor) -> list[Variant]:
    """The reference, and where torch has the dtype, the shortest way to write it."""
    scheme = scheme_for(format, BLOCK, rotate or None, "nearest", None)
    variants = [
        compiled(
            lambda x: _reference.encode(scheme, x, None),
            lambda q: _reference.decode(scheme, *q, x.shape[1]).to(x.dtype),
        )
    ]

    def encode(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.view(-1, BLOCK).float()
        scales = (blocks.abs().amax(1, keepdim=True) / FORMATS[format].top).clamp(min=1e-38)
        scaled = blocks * scales.reciprocal()
        codes = scaled.to(FLOAT8[format]) if format in FLOAT8 else scaled.round().to(torch.int8)
        if format == "int4":
            codes = codes[:, : BLOCK // 2] & 0xF | codes[:, BLOCK // 2 :] << 4
        return codes, scales

    def decode(q: tuple[Tensor, Tensor]) -> Tensor:
        codes, scales = q
        parts = (codes << 4 >> 4, codes >> 4) if format == "int4" else (codes,)
        return torch.cat([(part.float() * scales).to(x.dtype) for part in parts], dim=1)

    if format in ("int8", "int4", *FLOAT8) and not rotate:
        variants.append(compiled(encode, decode))
    return variants


def torchao(format: str, rotate: bool, x: Tensor) -> list[Variant]:
    """Eager and compiled. Its int4 and FP6 codes stay unpacked; FP6 and FP4 have MX scales."""
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
    from torchao.quantization import quant_primitives as primitives
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    block, top = (1, BLOCK), int(FORMATS[format].top)
    element = torch.float4_e2m1fn_x2 if format == "fp4_e2m1" else format

    def encode(x: Tensor) -> Any:
        if format in FLOAT8:
            scales = primitives._choose_scale_float8(x, block, FLOAT8[format])
            return primitives._quantize_affine_float8(x, scales, FLOAT8[format]), scales
        if format.startswith("int"):
            kind, limits = primitives.MappingType.SYMMETRIC, (torch.int8, -top, top)
            scales, zeros = primitives.choose_qparams_affine(x, kind, block, *limits)
            return primitives.quantize_affine(x, block, scales, zeros, *limits), scales
        return to_nf4(x, BLOCK) if format == "nf4" else to_mx(x, element, BLOCK)

    def decode(q: Any) -> Tensor:
        if format in FLOAT8:
            return primitives._dequantize_affine_float8(*q, x.dtype)
        if format.startswith("int"):
            return primitives.dequantize_affine(
                q[0], block, q[1], None, torch.int8, output_dtype=x.dtype
            )
        if format == "nf4":
            return q.get_original_weight()
        return to_dtype(q[1], q[0], element, BLOCK, x.dtype)

    if rotate or format.startswith(("rot", "fp12")):
        return []
    if format.startswith(("fp6", "fp4")) and x.is_cpu:
        return [(encode, decode)]  # Inductor cannot compile MX scales for a CPU.
    return [(encode, decode), compiled(encode, decode)]


def bitsandbytes(format: str, rotate: bool, x: Tensor) -> list[Variant]:
    """Its FP4 has the bits of E2M1, with another smallest level."""
    from bitsandbytes import functional

    if format == "int8":
        rows = x.half() if x.is_cuda else x  # Its GPU kernel takes only fp16.
        return [
            (
                lambda _: functional.int8_vectorwise_quant(rows.view(-1, BLOCK))[:2],
                lambda q: functional.int8_vectorwise_dequant(*q).to(x.dtype),
            )
        ]
    if format not in ("nf4", "fp4_e2m1"):
        return []
    return [
        (
            lambda x: functional.quantize_4bit(x, blocksize=BLOCK, quant_type=format[:3]),
            lambda q: functional.dequantize_4bit(*q),
        )
    ]


PEERS = {"`torch.compile`": same_maths, "torchao": torchao, "bitsandbytes": bitsandbytes}
