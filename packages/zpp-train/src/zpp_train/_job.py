"""Joining the job: its process group, this rank's device, and the nodes."""

import atexit
import os
import socket

import torch
import torch.distributed as dist

from zpp_core import Topology
from zpp_train._agreement import from_all_ranks


def join() -> torch.device:
    """Start the default process group unless there is one, and return the device to train on."""
    if dist.is_initialized():
        on_gpu = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
        return _select_gpu() if on_gpu else torch.device("cpu")
    device = _select_gpu() if torch.cuda.is_available() else torch.device("cpu")
    backend = "nccl" if device.type == "cuda" else "gloo"
    if Topology.from_env(ranks_per_node=1).world_size > 1:
        dist.init_process_group(backend)
    else:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    atexit.register(_leave)
    return device


def find_topology(ranks_per_node: int | None, hosts: list[str]) -> Topology:
    """Nodes are as given, else as torchrun says, else the ranks that share a host name."""
    rank = dist.get_rank()
    environ = {"RANK": str(rank), "WORLD_SIZE": str(len(hosts))}
    if "LOCAL_WORLD_SIZE" in os.environ:
        environ["LOCAL_WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"]
    elif ranks_per_node is None:
        ranks_per_node = hosts.count(hosts[0])
        firsts = [hosts[at - at % ranks_per_node] for at in range(len(hosts))]
        if hosts != firsts or len(hosts) % ranks_per_node:
            raise ValueError(
                f"the ranks run on {hosts}, which are not equal nodes of consecutive ranks; "
                f"start the job with torchrun, or set Config.ranks_per_node"
            )
    return Topology.from_env(ranks_per_node, environ)


def host_names() -> list[str]:
    return from_all_ranks(socket.gethostname())


def _select_gpu() -> torch.device:
    index, count = torch.cuda.current_device(), torch.cuda.device_count()
    # Some schedulers show each rank its own GPU and no other.
    if "LOCAL_RANK" in os.environ and (count > 1 or "LOCAL_WORLD_SIZE" in os.environ):
        index = int(os.environ["LOCAL_RANK"])
    if index >= count:
        raise ValueError(
            f"local rank {index} has no GPU, because this host has {count}; start one rank for "
            f"each GPU, or set CUDA_VISIBLE_DEVICES= to train on CPUs"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
