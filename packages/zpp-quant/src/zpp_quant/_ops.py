"""The two torch operators that all encoding and decoding goes through.

They write into tensors that the caller allocates. Anyone can reach them under `torch.ops`, so they
check their own arguments. Seeds are unsigned, and cross the dispatcher as int64 bit patterns.
"""

import torch
from torch import Tensor

from zpp_quant import _backends
from zpp_quant._checks import VALUE_DTYPES, check_buffer, check_memory, check_parts
from zpp_quant._kernel_job import Action, KernelJob
from zpp_quant._scheme import Scheme, check_stochastic

_SCHEME = "str format, int block_size, bool rotate, SymInt seed"


def encode(
    scheme: Scheme, x: Tensor, codes: Tensor, scales: Tensor, seed: int, noise: Tensor | None
) -> None:
    """With `noise`, rounding is stochastic. Its seed is the sum of `seed` and `noise`."""
    torch.ops.zpp_quant.encode.default(x, codes, scales, *_arguments(scheme, seed), noise)


def decode(scheme: Scheme, out: Tensor, codes: Tensor, scales: Tensor, add: bool) -> None:
    torch.ops.zpp_quant.decode.default(out, codes, scales, *_arguments(scheme, scheme.seed), add)


def noise_for(rounding: str, *, fresh: bool) -> Tensor | None:
    """The `noise` for `encode`. It is a tensor, so that a compiled graph draws anew in each run."""
    if rounding == "nearest":
        return None
    if fresh:
        return torch.randint(1 << 62, (), device="cpu")
    return torch.zeros((), dtype=torch.int64, device="cpu")


def _arguments(scheme: Scheme, seed: int) -> tuple[str, int, bool, int]:
    signed = seed - (1 << 64) if seed >= 1 << 63 else seed
    return scheme.format, scheme.block_size, scheme.rotate, signed


def _check(scheme: Scheme, name: str, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    check_parts(scheme, values.shape, codes, scales)
    check_buffer(name, values, VALUE_DTYPES, values.shape, codes.device)


def _run(job: KernelJob, name: str) -> None:
    _check(job.scheme, name, job.values, job.codes, job.scales)
    if job.values.numel():
        check_memory(**{name: job.values}, codes=job.codes, scales=job.scales)
        _backends.run(job)


def _encode(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    format: str,
    block_size: int,
    rotate: bool,
    seed: int,
    noise: Tensor | None,
) -> None:
    noise_seed = None
    if noise is not None:
        check_stochastic(format)
        check_buffer("noise", noise, (torch.int64,), (), torch.device("cpu"))
        noise_seed, seed = (seed + int(noise)) % (1 << 64), seed if rotate else 0
    scheme = Scheme(format, block_size, rotate, seed % (1 << 64))
    _run(KernelJob(Action.ENCODE, scheme, x, codes, scales, noise_seed), "x")


def _decode(
    out: Tensor,
    codes: Tensor,
    scales: Tensor,
    format: str,
    block_size: int,
    rotate: bool,
    seed: int,
    add: bool,
) -> None:
    scheme = Scheme(format, block_size, rotate, seed % (1 << 64))
    _run(KernelJob(Action.ADD if add else Action.DECODE, scheme, out, codes, scales), "out")


def _fake(
    values: Tensor,
    codes: Tensor,
    scales: Tensor,
    format: str,
    block_size: int,
    rotate: bool,
    *_: object,
) -> None:
    _check(Scheme(format, block_size, rotate, 0), "the tensor of values", values, codes, scales)


# torch.library.custom_op would add about 20 µs to each call, and import dynamo with the first.
_library = torch.library.Library("zpp_quant", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_library.define(
    f"encode(Tensor x, Tensor(a!) codes, Tensor(b!) scales, {_SCHEME}, Tensor? noise) -> ()",
    tags=_TAGS,
)
_library.define(
    f"decode(Tensor(a!) out, Tensor codes, Tensor scales, {_SCHEME}, bool add) -> ()", tags=_TAGS
)
for _name, _kernel in (("encode", _encode), ("decode", _decode)):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"zpp_quant::{_name}", _fake, lib=_library)
