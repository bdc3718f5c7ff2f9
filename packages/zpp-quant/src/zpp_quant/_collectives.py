"""Quantized collectives over one process group, in which data goes straight to whoever needs it."""

import warnings
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_quant import _hops
from zpp_quant._agreement import agreed, device_types
from zpp_quant._checks import VALUE_DTYPES
from zpp_quant._collective_arguments import (
    averages,
    check_sizes,
    check_tensors,
    describe_call,
    flat_view,
)
from zpp_quant._hops import Handle, Hop
from zpp_quant._quantize import check_out
from zpp_quant._rows import check_joinable
from zpp_quant._tensor import QuantizedTensor
from zpp_quant._wire import Encoding

_Call = tuple[Iterator[Hop], str]


def all_gather(
    out: Tensor | QuantizedTensor,
    x: Tensor | QuantizedTensor,
    format: str | None = None,
    block_size: int = 128,
    *,
    group: dist.ProcessGroup | None = None,
    rotate: bool | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
    async_op: bool = False,
    check: bool = True,
) -> Handle | None:
    """Fill `out` with every rank's `x` in rank order, as decoded from `format`.

    If both are `QuantizedTensor`s, codes and scales are gathered as they are, with no `format`.

    Args:
        out: receives the result. It has as many elements as all ranks' `x`.
        x: this rank's values, read as one flat run.
        format: the format in which values are sent, or "exact".
        block_size: as in `zpp_quant.quantize`.
        group: the ranks that make this call, by default all.
        rotate: as in `zpp_quant.quantize`.
        rounding: as in `zpp_quant.quantize`.
        seed: the seed from which each message derives its own.
        async_op: whether to return before the result is there. Leave the tensors alone until the
            handle's `wait` has returned.
        check: whether to compare the ranks' arguments first, so that a mistake on one raises on
            all. The host waits for that round trip. All ranks must pass the same value.

    Returns:
        A `Handle` with `async_op`, and otherwise None. A rank outside `group` gets a warning and
        None.

    Raises:
        TypeError: a tensor is of the wrong kind or dtype, or `group` is a list.
        ValueError: a size, a device or an option is wrong, or the ranks' calls differ.
    """
    # Without a format, only the other options are looked at.
    named = "exact" if format is None else format
    encoding = Encoding(named, block_size, rotate, rounding, seed).seeded()

    def prepare(group: dist.ProcessGroup) -> _Call:
        if isinstance(x, QuantizedTensor):
            if format not in (None, x.format):
                raise ValueError(f"format is {format!r}, but x is already in {x.format}")
            encoding.check_no_options("x is already quantized")
            return _gather_codes(out, x, group)
        if isinstance(out, QuantizedTensor):
            raise TypeError("out is a QuantizedTensor, so x must be one too")
        if format is None:
            raise ValueError("format is missing; only a QuantizedTensor is gathered without one")
        _check(out, x, encoding, group)
        check_sizes("out", out, "x", x, group.size())
        mine = x.detach().reshape(-1)

        def hops(flat: Tensor) -> Iterator[Hop]:
            outs = list(flat.view(group.size(), len(mine)))
            return _hops.gather(outs, mine, [encoding] * len(outs), x.dtype, group)

        return _into(out, hops), f"{describe_call('all_gather', x, encoding)} into {out.dtype}"

    return _finish(_start(group, prepare, check), async_op)


def reduce_scatter(
    out: Tensor,
    x: Tensor,
    format: str,
    block_size: int = 128,
    *,
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    rotate: bool | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
    async_op: bool = False,
    check: bool = True,
) -> Handle | None:
    """Cut `x` into one part for each rank, and give rank r the sum or mean of all parts r.

    The sum is taken in fp32, and a rank's own part is not rounded. `out` may be that part.

    Args:
        out: receives this rank's part of the result.
        x: this rank's values, read as one flat run with as many elements as all ranks' `out`.
        format: the format in which values are sent, or "exact".
        block_size: as in `zpp_quant.quantize`.
        op: `ReduceOp.SUM` or `ReduceOp.AVG`.
        group: the ranks that make this call, by default all.
        rotate: as in `zpp_quant.quantize`.
        rounding: as in `zpp_quant.quantize`.
        seed: the seed from which each message derives its own.
        async_op: whether to return before the result is there. Leave the tensors alone until the
            handle's `wait` has returned.
        check: whether to compare the ranks' arguments first, so that a mistake on one raises on
            all. The host waits for that round trip. All ranks must pass the same value.

    Returns:
        A `Handle` with `async_op`, and otherwise None. A rank outside `group` gets a warning and
        None.

    Raises:
        TypeError: a tensor is of the wrong kind or dtype, or `group` is a list.
        ValueError: a size, a device or an option is wrong, or the ranks' calls differ.
    """
    encoding = Encoding(format, block_size, rotate, rounding, seed).seeded()

    def prepare(group: dist.ProcessGroup) -> _Call:
        _check(out, x, encoding, group)
        check_sizes("x", x, "out", out, group.size())
        average = averages(op)
        parts = list(x.detach().reshape(group.size(), out.numel()))

        def hops(flat: Tensor) -> Iterator[Hop]:
            wires = [encoding] * len(parts)
            flat.copy_((yield from _hops.scatter(parts, flat, wires, average, group)))

        return _into(out, hops), describe_call("reduce_scatter", x, encoding, average)

    return _finish(_start(group, prepare, check), async_op)


def all_reduce(
    x: Tensor,
    format: str,
    block_size: int = 128,
    *,
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    rotate: bool | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
    async_op: bool = False,
    check: bool = True,
) -> Handle | None:
    """Replace `x` with its sum or mean over the ranks, bit-identical on all of them.

    This is a `reduce_scatter` and an `all_gather`, so values are rounded twice. With `async_op`,
    only the second is still in flight when the call returns.

    Args:
        x: this rank's values, read as one flat run.
        format: the format in which values are sent, or "exact".
        block_size: as in `zpp_quant.quantize`.
        op: `ReduceOp.SUM` or `ReduceOp.AVG`.
        group: the ranks that make this call, by default all.
        rotate: as in `zpp_quant.quantize`.
        rounding: as in `zpp_quant.quantize`.
        seed: the seed from which each message derives its own.
        async_op: whether to return before the result is there. Leave the tensors alone until the
            handle's `wait` has returned.
        check: whether to compare the ranks' arguments first, so that a mistake on one raises on
            all. The host waits for that round trip. All ranks must pass the same value.

    Returns:
        A `Handle` with `async_op`, and otherwise None. A rank outside `group` gets a warning and
        None.

    Raises:
        TypeError: a tensor is of the wrong kind or dtype, or `group` is a list.
        ValueError: a size, a device or an option is wrong, or the ranks' calls differ.
    """
    encoding = Encoding(format, block_size, rotate, rounding, seed).seeded()

    def prepare(group: dist.ProcessGroup) -> _Call:
        _check(x, x, encoding, group)
        average = averages(op)

        def hops(flat: Tensor) -> Iterator[Hop]:
            parts = [flat[each] for each in _hops.ranges(len(flat), encoding, group)]
            return _hops.reduce_all(parts, [encoding] * len(parts), average, group)

        return _into(x, hops), describe_call("all_reduce", x, encoding, average)

    handle = _start(group, prepare, check)
    if handle is not None:
        handle._advance()  # See Note [Launch order].
    return _finish(handle, async_op)


def _start(
    group: dist.ProcessGroup | None, prepare: Callable[[dist.ProcessGroup], _Call], check: bool
) -> Handle | None:
    if isinstance(group, list | tuple):
        raise TypeError("group is a list of ranks; make a process group with dist.new_group")
    if dist.get_rank(group) < 0:
        warnings.warn("this rank is not in the group, so the call does nothing", stacklevel=3)
        return None
    members = dist.group.WORLD if group is None else group
    assert members is not None
    return Handle(agreed(members, lambda: prepare(members), check))


def _finish(handle: Handle | None, async_op: bool) -> Handle | None:
    if handle is None or async_op:
        return handle
    handle.wait()
    return None


def _into(out: Tensor, hops: Callable[[Tensor], Iterator[Hop]]) -> Iterator[Hop]:
    with flat_view(out) as flat:
        yield from hops(flat)


def _gather_codes(out: object, x: QuantizedTensor, group: dist.ProcessGroup) -> _Call:
    if not isinstance(out, QuantizedTensor):
        raise TypeError("x is a QuantizedTensor, so out must be one too")
    stacked = (group.size(), *x.shape)
    joined = (group.size() * len(x), *x.shape[1:]) if x.shape else stacked
    if out.shape == joined and len(x.shape) == 1:
        check_joinable(x._scheme, [x.shape] * group.size())
    check_out(out, joined if out.shape == joined else stacked, x.device, x._scheme)
    _check_device(x.device, group)
    return _hops.gather_codes(out, x, group), f"all_gather of {x._scheme}, {x.dtype}, {x.shape}"


def _check(out: Tensor, x: Tensor, encoding: Encoding, group: dist.ProcessGroup) -> None:
    check_tensors(out, x, VALUE_DTYPES)
    _check_device(x.device, group)
    encoding.check()


def _check_device(device: torch.device, group: dist.ProcessGroup) -> None:
    if device.type not in device_types(group):
        raise ValueError(f"x is on {device}, but the group takes {', '.join(device_types(group))}")
