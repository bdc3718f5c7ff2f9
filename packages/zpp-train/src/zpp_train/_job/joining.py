"""Joining the job: its process group, this rank's device, and the nodes."""

import itertools
import os
import socket
import time
import uuid
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zpp_core import Topology
from zpp_core._topology import launched_sizes
from zpp_train._base.torch_internals import set_default_timeout
from zpp_train._job import leaving, lookout
from zpp_train._job.agreement import from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._job.launchers import check_launcher
from zpp_train._job.notices import without_prefixes

_TO_JOIN = "the other ranks to join the job"


class Meeting(NamedTuple):
    """The ranks have found each other, and no back end has started yet."""

    store: Any
    rank: int
    world_size: int
    backend: str
    device: torch.device


def join(timeout: float | None = None, backend: str | None = None) -> torch.device:
    """Start the default process group unless there is one, and return the device to train on."""
    if dist.is_initialized():
        on_gpu = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
        device = _select_gpu() if on_gpu else torch.device("cpu")
        leaving.watch(device, is_ours=False)
    else:
        device = start(meet(backend))
        if timeout is not None:
            # A barrier. `dist.barrier` on NCCL would guess this rank's GPU from its number.
            from_all_ranks(None)
    if timeout is not None:
        set_default_timeout(timedelta(seconds=timeout))
    return device


@waiting_for(_TO_JOIN)
def meet(backend: str | None = None) -> Meeting:
    check_launcher()
    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    if "nccl" in backend and not torch.cuda.is_available():
        raise ValueError(f"the backend is {backend!r}, but there is no GPU; use 'gloo'")
    device = _select_gpu() if "nccl" in backend else torch.device("cpu")
    if (place := Topology.from_env(ranks_per_node=1)).world_size > 1:
        lookout.start(place.rank, place.world_size, None)
        # Nodes may start minutes apart, so they meet under torch's own timeout.
        store, rank, world_size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
        lookout.start(rank, world_size, without_prefixes(store))
        store = dist.PrefixStore(_fresh_prefix(store, rank, world_size), store)  # type: ignore[attr-defined]
    else:
        store, rank, world_size = dist.HashStore(), 0, 1  # type: ignore[attr-defined]
    return Meeting(store, rank, world_size, backend, device)


@waiting_for(_TO_JOIN)
def start(meeting: Meeting) -> torch.device:
    store, rank, world_size, backend, device = meeting
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    leaving.watch(device, is_ours=True)
    return device


def _fresh_prefix(store: Any, rank: int, world_size: int) -> str:
    """Agree on a new key prefix: after a restart, torchrun's store has dead ranks' addresses.

    torchrun's count of restarts may differ between nodes. So rank 0 makes up a prefix, and answers
    each rank's token with it until that rank confirms. An answer to a dead rank's token does no
    harm.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"zpp/token/{rank}", token)
        prefix: str = store.get(f"zpp/answer/{token}").decode()
        store.set(f"{prefix}/{rank}", "")
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    for other in range(1, world_size):
        while not store.check([f"{token}/{other}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {other} has not joined the job")
            store.set(f"zpp/answer/{store.get(f'zpp/token/{other}').decode()}", token)
            time.sleep(0.002)
    return token


class Seat(NamedTuple):
    """Where a rank runs: its host, and the size of its node if its launcher gives one."""

    host: str
    node_size: str | None


def seats(group: dist.ProcessGroup | None = None) -> list[Seat]:
    """Every rank's seat. torchrun's node sizes describe the whole job, so a `group` gets none."""
    size = os.environ.get("LOCAL_WORLD_SIZE") if group is None else None
    return from_all_ranks(Seat(socket.gethostname(), size), group)


def find_topology(
    ranks_per_node: int | Sequence[int] | None,
    found: Sequence[Seat],
    group: dist.ProcessGroup | None = None,
) -> Topology:
    """Nodes are as given, else as torchrun says, else the ranks of one host."""
    rank, world_size = dist.get_rank(group), len(found)
    if isinstance(ranks_per_node, int):
        return Topology.from_env(ranks_per_node, {"RANK": str(rank), "WORLD_SIZE": str(world_size)})
    if ranks_per_node is not None:
        if sum(ranks_per_node) != world_size:
            raise ValueError(
                f"ranks_per_node is {ranks_per_node}, but the job has {world_size} rank(s)"
            )
        return Topology.of(ranks_per_node, rank)
    if all(seat.node_size is not None for seat in found):
        by_rank = [seat.node_size for seat in found]
        return Topology.of(launched_sizes(by_rank, "or set Config.ranks_per_node"), rank)
    hosts = [seat.host for seat in found]
    sizes = [len(list(run)) for _, run in itertools.groupby(hosts)]
    if len(sizes) > len(set(hosts)):
        raise ValueError(
            f"the ranks run on {hosts}, which are not nodes of consecutive ranks; "
            f"start the job with torchrun, or set Config.ranks_per_node"
        )
    return Topology.of(sizes, rank)


def _select_gpu() -> torch.device:
    index, count = torch.cuda.current_device(), torch.cuda.device_count()
    # Some schedulers show each rank its own GPU and no other.
    if "LOCAL_RANK" in os.environ and (count > 1 or "LOCAL_WORLD_SIZE" in os.environ):
        index = int(os.environ["LOCAL_RANK"])
    if "NCCL_HOSTID" in os.environ:  # Ranks with different NCCL_HOSTIDs may share a GPU.
        index %= count
    if index >= count:
        raise ValueError(
            f"local rank {index} has no GPU, because this host has {count}; start one rank for "
            f"each GPU, or set CUDA_VISIBLE_DEVICES= to train on CPUs"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
