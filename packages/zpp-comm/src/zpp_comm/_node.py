"""Exact gathers and means inside a node."""

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._torch_internals import all_gather_single
from zpp_comm._transfer import Transfer, others, share


def gather(whole: Tensor, mine: Tensor, group: dist.ProcessGroup) -> None:
    """`mine` may be this rank's part of `whole`."""
    whole, mine = whole.view(torch.uint8), mine.view(torch.uint8)
    if not whole.is_cpu:
        all_gather_single(whole, mine, group)
        return
    rows = whole.view(group.size(), -1)
    rows[group.rank()].copy_(mine)
    share(group, rows).wait()


def trade_parts(
    parts: Tensor, group: dist.ProcessGroup, allocate: Allocate
) -> tuple[Transfer, list[Tensor]]:
    """Send part r to rank r. Once that is done, the list has every rank's part for this one."""
    incoming = list(allocate((group.size() - 1, *parts.shape[1:]), parts.dtype).unbind())
    transfer = Transfer(group, [parts[peer] for peer in others(group)], incoming)
    return transfer, [*incoming[: group.rank()], parts[group.rank()], *incoming[group.rank() :]]


def sum_in_fp32(parts: list[Tensor], allocate: Allocate) -> Tensor:
    total = allocate(parts[0].shape, torch.float32).copy_(parts[0])
    # On a CPU, add_ would allocate such a copy itself.
    is_narrow = parts[0].is_cpu and parts[0].dtype != torch.float32
    for part in parts[1:]:
        total.add_(allocate(part.shape, torch.float32).copy_(part) if is_narrow else part)
    return total


def mean(mine: Tensor, whole: Tensor, group: dist.ProcessGroup, allocate: Allocate) -> None:
    """Of all ranks' parts of `whole` for this one. They travel as they are, and add up in fp32."""
    transfer, parts = trade_parts(whole.view(group.size(), -1), group, allocate)
    transfer.wait()
    if len(parts) == 2:  # One pass, whose arithmetic is in fp32 too.
        torch.lerp(parts[0], parts[1], 0.5, out=mine)
    else:
        mine.copy_(sum_in_fp32(parts, allocate).div_(len(parts)))
