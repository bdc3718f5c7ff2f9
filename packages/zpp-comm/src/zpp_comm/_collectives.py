"""Collectives over all ranks, in two pipelined hops. Each returns the bytes that left this node.

They treat a tensor as one flat run of values. `format` may also be "exact", and `block_size`,
`rotate`, `rounding` and `seed` are those of `zpp_quant.quantize`. `check=True` first compares the
ranks' arguments, so that a mistake on one raises on all; all ranks must pass the same `check`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._agreement import agreed_in_two_hops
from zpp_comm._chunks import cut
from zpp_comm._groups import Groups
from zpp_comm._messages import Encoding, always_rotates
from zpp_comm._route import Route, pipeline
from zpp_quant import quantize

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def all_gather(
    out: Tensor,
    x: Tensor,
    format: str,
    block_size: int = 128,
    *,
    groups: Groups,
    rotate: bool | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
    check: bool = True,
) -> int:
    """Fill `out` with every rank's `x` in rank order, as decoded from `format`."""
    encoding = Encoding(format, block_size, rotate, rounding, seed)

    def prepare() -> tuple[None, str]:
        _check(out, x, groups, encoding, any_dtype=encoding.is_exact)
        _check_sizes("out", out, "x", x, groups)
        return None, _describe("all_gather", x, encoding)

    agreed_in_two_hops(groups, prepare, check)
    route = groups._route()
    with _flat(out) as whole:
        _gather(route, whole, x.detach().reshape(-1), encoding)
    return route.take_bytes()


def reduce_scatter(
    out: Tensor,
    x: Tensor,
    format: str,
    block_size: int = 128,
    *,
    groups: Groups,
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    rotate: bool | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
    check: bool = True,
) -> int:
    """Cut `x` into one part for each rank, and give rank r the sum or mean of all parts r.

    Each node sums its ranks' values in fp32 first. Only those sums are rounded, as they leave it.
    """
    encoding = Encoding(format, block_size, rotate, rounding, seed)

    def prepare() -> tuple[float, str]:
        _check(out, x, groups, encoding)
        _check_sizes("x", x, "out", out, groups)
        factor = _factor(op, groups)
        return factor, _describe(f"reduce_scatter times {factor:.3g}", x, encoding)

    factor, route = agreed_in_two_hops(groups, prepare, check), groups._route()
    with _flat(out) as part:
        _reduce(route, part, x.detach().reshape(-1), encoding, factor)
    return route.take_bytes()


def all_reduce(
    x: Tensor,
    format: str,
    block_size: int = 128,
    *,
    groups: Groups,
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    rotate: bool | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
    check: bool = True,
) -> int:
    """Replace `x` with its sum or mean, bit-identical on all ranks. Values are rounded twice."""
    encoding = Encoding(format, block_size, rotate, rounding, seed)

    def prepare() -> tuple[float, str]:
        _check(x, x, groups, encoding)
        factor = _factor(op, groups)
        return factor, _describe(f"all_reduce times {factor:.3g}", x, encoding)

    factor, route = agreed_in_two_hops(groups, prepare, check), groups._route()
    if route.size > 1:
        with _flat(x) as values:
            padding = -len(values) % route.size
            whole = torch.nn.functional.pad(values, (0, padding)) if padding else values
            part = whole.new_empty(len(whole) // route.size)
            _reduce(route, part, whole, encoding, factor)
            _gather(route, whole, part, encoding)
            if padding:
                values.copy_(whole[:-padding])
    return route.take_bytes()


def _gather(route: Route, whole: Tensor, part: Tensor, encoding: Encoding) -> None:
    if len(part):
        rows, row = _bytes(whole).view(route.size, -1), _bytes(part)
        chunks = cut([(0, len(part))], part.dtype, encoding, route.chunk_elements, pad=False)
        pipeline(route.gather(chunk, rows, row) for chunk in chunks)


def _reduce(route: Route, part: Tensor, whole: Tensor, encoding: Encoding, factor: float) -> None:
    if len(part):
        rows, row = _bytes(whole).view(route.size, -1), _bytes(part)
        chunks = enumerate(
            cut([(0, len(part))], part.dtype, encoding, route.chunk_elements, pad=False)
        )
        pipeline(route.reduce(chunk, row, rows, factor, stream) for stream, chunk in chunks)


def _bytes(flat: Tensor) -> Tensor:
    # A tensor of one element is contiguous with any stride, which `view` would refuse.
    return flat.contiguous().as_strided(flat.shape, (1,)).view(torch.uint8)


@contextmanager
def _flat(out: Tensor) -> Iterator[Tensor]:
    """A flat view of `out`, or a flat copy that is then written back."""
    dense = out.detach().contiguous()
    yield dense.view(-1)
    if not out.is_contiguous():
        out.detach().copy_(dense)


def _check(
    out: Tensor, x: Tensor, groups: Groups, encoding: Encoding, any_dtype: bool = False
) -> None:
    for name, tensor in (("x", x), ("out", out)):
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise TypeError(
                f"{name} is a {type(tensor).__name__}; it must be a plain, dense tensor"
            )
        if tensor.device.type != groups.device.type:
            raise ValueError(f"{name} is on {tensor.device}, but groups is for {groups.device}")
    if out.dtype != x.dtype:
        raise TypeError(f"out is {out.dtype}; it must be {x.dtype}, like x")
    if not any_dtype and x.dtype not in _FLOATS:
        raise TypeError(f"x is {x.dtype}; it must be {' or '.join(map(str, _FLOATS))}")
    if any(size > 1 and not stride for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("the result would go to an expanded view, which cannot be written")
    if not encoding.is_exact:
        always_rotates("format", encoding.format, encoding.block_size)
        quantize(torch.empty(0), **vars(encoding))
    elif encoding not in (Encoding(), Encoding(rotate=False)):
        raise ValueError("format is exact, so block_size, rotate, rounding and seed have no effect")


def _check_sizes(whole_name: str, whole: Tensor, name: str, part: Tensor, groups: Groups) -> None:
    needed = groups.topology.world_size * part.numel()
    if whole.numel() != needed:
        raise ValueError(
            f"{whole_name} has {whole.numel()} elements; it must have {needed}, which is as many "
            f"as {name} for each rank"
        )


def _factor(op: object, groups: Groups) -> float:
    if isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType):
        if op == dist.ReduceOp.SUM:
            return 1.0
        if op == dist.ReduceOp.AVG:
            return 1 / groups.topology.world_size
    raise ValueError(f"op is {op!r}; it must be ReduceOp.SUM or ReduceOp.AVG")


def _describe(name: str, x: Tensor, encoding: Encoding) -> str:
    options = ", ".join(f"{key}={value!r}" for key, value in vars(encoding).items())
    return f"{name} on {x.numel()} elements of {x.dtype} with {options}"
