"""What the collectives of this package and of zpp-comm do with their arguments."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_quant._checks import check_dense, check_storage
from zpp_quant._wire import Encoding


def check_tensors(out: Tensor, x: Tensor, dtypes: Sequence[torch.dtype] | None) -> None:
    """Check that `x` can be read and `out`, which may be `x`, written. None allows any dtype."""
    out_name = "x" if out is x else "out"
    for name, tensor in (("x", x), (out_name, out)):
        check_dense(name, tensor, dtypes)
        check_storage(name, tensor)
    if out.device != x.device:
        raise ValueError(f"out is on {out.device}; it must be on {x.device}")
    if any(size > 1 and not stride for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"{out_name} is an expanded view, so it cannot be written")


def check_sizes(whole_name: str, whole: Tensor, part_name: str, part: Tensor, ranks: int) -> None:
    if whole.numel() != ranks * part.numel():
        raise ValueError(
            f"{whole_name} has {whole.numel()} elements; it must have {ranks * part.numel()}, "
            f"which is {ranks} times the {part.numel()} of {part_name}"
        )


def averages(op: object) -> bool:
    """Whether `op` asks for the mean. Raises unless it asks for that or for the sum."""
    if not isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType) or op not in (
        dist.ReduceOp.SUM,
        dist.ReduceOp.AVG,
    ):
        raise ValueError(f"op is {op!r}; it must be ReduceOp.SUM or ReduceOp.AVG")
    return op == dist.ReduceOp.AVG


def describe_call(name: str, x: Tensor, encoding: Encoding, average: bool = False) -> str:
    """Describe the call in a text that the ranks compare, to find mismatched arguments."""
    mean = " for the mean" if average else ""
    return f"{name}{mean} on {x.numel()} elements of {x.dtype} on {x.device.type}, as {encoding}"


@contextmanager
def flat_view(out: Tensor) -> Iterator[Tensor]:
    """A flat view of `out`, or a flat copy that is then written back."""
    dense = out.detach().contiguous()
    yield dense.view(-1)
    if not out.is_contiguous():
        out.detach().copy_(dense)
