"""Collectives over all ranks, in two pipelined hops. Each returns the bytes that left this node."""

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._agreement import agreed_in_two_hops
from zpp_comm._chunks import cut
from zpp_comm._groups import Groups
from zpp_comm._messages import Encoding
from zpp_comm._route import Route, pipeline
from zpp_quant._checks import VALUE_DTYPES
from zpp_quant._collective_arguments import (
    averages,
    check_sizes,
    check_tensors,
    describe_call,
    flat_view,
)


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
    """Fill `out` with every rank's `x` in rank order, as decoded from `format`.

    Args:
        out: receives the result. It has the dtype of `x`, and as many elements as all ranks' `x`.
        x: this rank's values, read as one flat run.
        format: the format in which values are sent, or "exact".
        block_size: as in `zpp_quant.quantize`.
        groups: the job's process groups. All their ranks make this call.
        rotate: as in `zpp_quant.quantize`.
        rounding: as in `zpp_quant.quantize`.
        seed: the seed from which each message derives its own.
        check: whether to compare the ranks' arguments first, so that a mistake on one raises on
            all. The host waits for that round trip. All ranks must pass the same value.

    Returns:
        The bytes that left this node.

    Raises:
        TypeError: a tensor is of the wrong kind or dtype.
        ValueError: a size, a device or an option is wrong, or the ranks' calls differ.
    """
    encoding = Encoding(format, block_size, rotate, rounding, seed)

    def prepare() -> tuple[None, str]:
        _check(out, x, groups, encoding, any_dtype=encoding.is_exact)
        check_sizes("out", out, "x", x, groups.topology.world_size)
        return None, describe_call("all_gather", x, encoding)

    agreed_in_two_hops(groups, prepare, check)
    route = groups._route()
    with flat_view(out) as whole:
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

    Args:
        out: receives this rank's part of the result.
        x: this rank's values, read as one flat run with as many elements as all ranks' `out`.
        format: the format in which values are sent, or "exact".
        block_size: as in `zpp_quant.quantize`.
        groups: the job's process groups. All their ranks make this call.
        op: `ReduceOp.SUM` or `ReduceOp.AVG`.
        rotate: as in `zpp_quant.quantize`.
        rounding: as in `zpp_quant.quantize`.
        seed: the seed from which each message derives its own.
        check: whether to compare the ranks' arguments first, so that a mistake on one raises on
            all. The host waits for that round trip. All ranks must pass the same value.

    Returns:
        The bytes that left this node.

    Raises:
        TypeError: a tensor is of the wrong kind or dtype.
        ValueError: a size, a device or an option is wrong, or the ranks' calls differ.
    """
    encoding = Encoding(format, block_size, rotate, rounding, seed)

    def prepare() -> tuple[bool, str]:
        _check(out, x, groups, encoding)
        check_sizes("x", x, "out", out, groups.topology.world_size)
        average = averages(op)
        return average, describe_call("reduce_scatter", x, encoding, average)

    average, route = agreed_in_two_hops(groups, prepare, check), groups._route()
    with flat_view(out) as part:
        _reduce(route, part, x.detach().reshape(-1), encoding, average)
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
    """Replace `x` with its sum or mean, bit-identical on all ranks. Values are rounded twice.

    Args:
        x: this rank's values, read as one flat run.
        format: the format in which values are sent, or "exact".
        block_size: as in `zpp_quant.quantize`.
        groups: the job's process groups. All their ranks make this call.
        op: `ReduceOp.SUM` or `ReduceOp.AVG`.
        rotate: as in `zpp_quant.quantize`.
        rounding: as in `zpp_quant.quantize`.
        seed: the seed from which each message derives its own.
        check: whether to compare the ranks' arguments first, so that a mistake on one raises on
            all. The host waits for that round trip. All ranks must pass the same value.

    Returns:
        The bytes that left this node.

    Raises:
        TypeError: a tensor is of the wrong kind or dtype.
        ValueError: a size, a device or an option is wrong, or the ranks' calls differ.
    """
    encoding = Encoding(format, block_size, rotate, rounding, seed)

    def prepare() -> tuple[bool, str]:
        _check(x, x, groups, encoding)
        average = averages(op)
        return average, describe_call("all_reduce", x, encoding, average)

    average, route = agreed_in_two_hops(groups, prepare, check), groups._route()
    if route.size > 1:
        with flat_view(x) as values:
            padding = -len(values) % route.size
            whole = torch.nn.functional.pad(values, (0, padding)) if padding else values
            part = whole.new_empty(len(whole) // route.size)
            _reduce(route, part, whole, encoding, average)
            _gather(route, whole, part, encoding)
            if padding:
                values.copy_(whole[:-padding])
    return route.take_bytes()


def _gather(route: Route, whole: Tensor, part: Tensor, encoding: Encoding) -> None:
    if len(part):
        rows, row = _bytes(whole).view(route.size, -1), _bytes(part)
        chunks = cut(len(part), part.dtype, encoding, route.chunk_elements)
        pipeline(route.gather(chunk, rows, row) for chunk in chunks)


def _reduce(route: Route, part: Tensor, whole: Tensor, encoding: Encoding, average: bool) -> None:
    if len(part):
        factor = 1 / route.size if average else 1.0
        rows, row = _bytes(whole).view(route.size, -1), _bytes(part)
        chunks = enumerate(cut(len(part), part.dtype, encoding, route.chunk_elements))
        pipeline(route.reduce(chunk, row, rows, factor, stream) for stream, chunk in chunks)


def _bytes(flat: Tensor) -> Tensor:
    # A tensor of one element is contiguous with any stride, which `view` would refuse.
    return flat.contiguous().as_strided(flat.shape, (1,)).view(torch.uint8)


def _check(
    out: Tensor, x: Tensor, groups: Groups, encoding: Encoding, any_dtype: bool = False
) -> None:
    check_tensors(out, x, None if any_dtype else VALUE_DTYPES)
    if x.device.type != groups.device.type:
        raise ValueError(f"x is on {x.device}, but groups is for {groups.device}")
    if out.dtype != x.dtype:
        raise TypeError(f"out is {out.dtype}; it must be {x.dtype}, like x")
    encoding.check()
