"""What `torch.distributed` needs in order to take gloo for NCCL. csrc/nccl.h has the rules."""

import contextlib
import types
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_batch_isend_irecv, _shut_down = dist.batch_isend_irecv, dist.ProcessGroup.shutdown


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = types.SimpleNamespace

    def __init__(self, store: Any, rank: int, size: int, options: Any, *_: object) -> None:
        super().__init__(store, rank, size, options._timeout)


def install() -> None:
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, timedelta(minutes=10)
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d.ProcessGroupNCCL2 = ProcessGroupNCCL  # "nccl" means this one in torch 2.16.
    c10d._get_split_source = lambda *_: None
    c10d.batch_isend_irecv = dist.batch_isend_irecv = _as_one_launch
    dist.ProcessGroup.shutdown = _shut_down_together


def _as_one_launch(operations: list[dist.P2POp]) -> list[dist.Work]:
    torch.ops.strict.set_batching(True)
    try:
        return _batch_isend_irecv(operations)
    finally:
        torch.ops.strict.set_batching(False)


def _shut_down_together(group: dist.ProcessGroup) -> None:
    """`ncclCommDestroy` waits for the other ranks of a communicator that has been used."""
    if any(line.split()[1] == group.group_name for line in torch.ops.strict.launches()):
        store, timeout = group.get_group_store(), group._get_backend(_GPU).options._timeout
        with contextlib.suppress(dist.DistError):  # The store may end with its rank.
            store.set(f"leaving/{group.rank()}", "")
            store.wait([f"leaving/{rank}" for rank in range(group.size())], timeout)
    _shut_down(group)


_GPU = torch.device("cuda")
