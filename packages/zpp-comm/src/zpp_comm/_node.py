"""Exact gathers and means inside a node."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._torch_internals import all_gather_single
from zpp_comm._transfer import Transfer, others, share

# In CPU groups up to this size, direct sends cost less than waking gloo's worker for a collective.
FEW_RANKS = 4
Parts = Tensor | list[Tensor]


def share_rows(rows: Tensor, group: dist.ProcessGroup) -> Transfer:
    """Send this rank's row to all others, and fill in theirs."""
    if _sends_directly(rows, group):
        return share(group, rows)
    return Transfer(group, [rows[group.rank()].view(-1)], [rows.view(-1)], start=_all_gather)


def gather(whole: Tensor, mine: Tensor, group: dist.ProcessGroup) -> None:
    """All-gather `mine` into `whole`. `mine` may be this rank's part of `whole`."""
    whole, mine = whole.view(torch.uint8), mine.view(torch.uint8)
    if not whole.is_cpu and group.size() > 1:
        all_gather_single(whole, mine, group)
        return
    rows = whole.view(group.size(), -1)
    rows[group.rank()].copy_(mine)
    share(group, rows).wait()


def trade_parts(
    parts: Tensor, group: dist.ProcessGroup, allocate: Allocate
) -> tuple[Transfer, Parts]:
    """Start sending part r to rank r. Also return where each rank's part for this one arrives."""
    if not _sends_directly(parts, group):
        traded = allocate(parts.shape, parts.dtype)
        return Transfer(group, [parts], [traded], start=_all_to_all), traded
    incoming = list(allocate((group.size() - 1, *parts.shape[1:]), parts.dtype).unbind())
    transfer = Transfer(group, [parts[peer] for peer in others(group)], incoming, in_node=True)
    return transfer, [*incoming[: group.rank()], parts[group.rank()], *incoming[group.rank() :]]


def sum_in_fp32(parts: Parts, allocate: Allocate) -> Tensor:
    if isinstance(parts, Tensor):
        return parts.sum(0, dtype=torch.float32)
    first, *rest = parts
    total = allocate(first.shape, torch.float32).copy_(first)
    # Reuse one fp32 buffer: on a CPU, `add_` would allocate a widened copy of every part.
    wide = allocate(first.shape, torch.float32) if rest and first.dtype != torch.float32 else None
    for part in rest:
        total.add_(part if wide is None else wide.copy_(part))
    return total


def mean(mine: Tensor, whole: Tensor, group: dist.ProcessGroup, allocate: Allocate) -> None:
    """Fill `mine` with the mean over ranks of this rank's part of `whole`, summed in fp32.

    The parts travel in their own dtype. A reduce-scatter would round its sum after every rank, or
    else send twice the bytes.
    """
    transfer, parts = trade_parts(whole.view(group.size(), -1), group, allocate)
    transfer.wait()
    if len(parts) == 2:  # One pass, whose arithmetic is in fp32 too.
        torch.lerp(parts[0], parts[1], 0.5, out=mine)
    else:
        mine.copy_(sum_in_fp32(parts, allocate).div_(len(parts)))


def _sends_directly(tensor: Tensor, group: dist.ProcessGroup) -> bool:
    return group.size() <= (FEW_RANKS if tensor.is_cpu else 1)


def _all_gather(
    group: dist.ProcessGroup, mine: Sequence[Tensor], whole: Sequence[Tensor]
) -> list[dist.Work]:
    return [all_gather_single(whole[0], mine[0], group, async_op=True)]


def _all_to_all(
    group: dist.ProcessGroup, parts: Sequence[Tensor], traded: Sequence[Tensor]
) -> list[dist.Work]:
    return [dist.all_to_all_single(traded[0], parts[0], group=group, async_op=True)]
