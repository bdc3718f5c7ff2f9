"""Quantized collectives over one process group, in which data goes straight to whoever needs it.

They treat a tensor as one flat run of values. `format` may also be "exact". The other options:

- `block_size`, `rotate`, `rounding` and `seed` are those of `quantize`. Each message derives its
  own seed from `seed`.
- `async_op=True` returns a `Handle`. Leave the tensors alone until its `wait` has returned.
- `check=True` first compares the ranks' arguments, so that a mistake on one raises on all. That
  takes a round trip of 8 bytes, in which the host waits. All ranks must pass the same `check`.
"""

import warnings
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_quant import _hops
from zpp_quant._agreement import agreed, device_types
from zpp_quant._checks import VALUE_DTYPES, check_dense, check_storage
from zpp_quant._hops import Handle, Hop
from zpp_quant._quantize import check_out
from zpp_quant._rows import check_joinable
from zpp_quant._tensor import QuantizedTensor
from zpp_quant._wire import Wire, check_no_options, wire_for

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
    """

    def prepare(group: dist.ProcessGroup) -> _Call:
        if isinstance(x, QuantizedTensor):
            if format not in (None, x.format):
                raise ValueError(f"format is {format!r}, but x is already in {x.format}")
            check_no_options("x is already quantized", block_size, rotate, rounding, seed)
            return _gather_codes(out, x, group)
        if isinstance(out, QuantizedTensor):
            raise TypeError("out is a QuantizedTensor, so x must be one too")
        if format is None:
            raise ValueError("format is missing; only a QuantizedTensor is gathered without one")
        _check_pair(out, x, group)
        _check_sizes("out", out, "x", x, group)
        wire = wire_for(x.dtype, format, block_size, rotate, rounding, seed)
        mine = x.detach().reshape(-1)
        hops = _into(
            out,
            lambda flat: _hops.gather(list(flat.view(group.size(), len(mine))), mine, wire, group),
        )
        return hops, f"{_describe('all_gather', x, wire)} into {out.dtype}"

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
    """

    def prepare(group: dist.ProcessGroup) -> _Call:
        _check_pair(out, x, group)
        _check_sizes("x", x, "out", out, group)
        wire, average = wire_for(x.dtype, format, block_size, rotate, rounding, seed), _averages(op)
        parts = list(x.detach().reshape(group.size(), out.numel()))

        def hops(flat: Tensor) -> Iterator[Hop]:
            flat.copy_((yield from _hops.scatter(parts, flat, wire, average, group)))

        return _into(out, hops), _describe("reduce_scatter", x, wire, average)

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
    """

    def prepare(group: dist.ProcessGroup) -> _Call:
        _check_pair(x, x, group, out_name="x")
        wire, average = wire_for(x.dtype, format, block_size, rotate, rounding, seed), _averages(op)
        hops = _into(x, lambda flat: _hops.reduce_all(flat, wire, average, group))
        return hops, _describe("all_reduce", x, wire, average)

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
    """Run `hops` on a flat view of `out`, or on a flat copy that is then written back."""
    dense = out.detach().contiguous()
    yield from hops(dense.view(-1))
    if not out.is_contiguous():
        out.detach().copy_(dense)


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


def _check_pair(out: Tensor, x: Tensor, group: dist.ProcessGroup, out_name: str = "out") -> None:
    for name, tensor in (("x", x), (out_name, out)):
        check_dense(name, tensor, VALUE_DTYPES)
        check_storage(name, tensor)
    if out.device != x.device:
        raise ValueError(f"out is on {out.device}; it must be on {x.device}")
    if any(size > 1 and not stride for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"{out_name} is an expanded view, so it cannot be written")
    _check_device(x.device, group)


def _check_device(device: torch.device, group: dist.ProcessGroup) -> None:
    if device.type not in device_types(group):
        raise ValueError(f"x is on {device}, but the group takes {', '.join(device_types(group))}")


def _check_sizes(
    whole_name: str, whole: Tensor, part_name: str, part: Tensor, group: dist.ProcessGroup
) -> None:
    if whole.numel() != group.size() * part.numel():
        raise ValueError(
            f"{whole_name} has {whole.numel()} elements; it must have {group.size()} times the "
            f"{part.numel()} of {part_name}"
        )


def _averages(op: object) -> bool:
    if not isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType) or op not in (
        dist.ReduceOp.SUM,
        dist.ReduceOp.AVG,
    ):
        raise ValueError(f"op is {op!r}; it must be ReduceOp.SUM or ReduceOp.AVG")
    return op == dist.ReduceOp.AVG


def _describe(name: str, x: Tensor, wire: Wire, average: bool = False) -> str:
    mean = " for the mean" if average else ""
    return f"{name}{mean} on {x.numel()} elements of {x.dtype} on {x.device.type}, as {wire}"
