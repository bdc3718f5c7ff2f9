"""With a coordinator: the facts in which a node must agree with the rest of the job."""

import os
from collections.abc import Mapping, Sequence

import torch.distributed as dist
from torch import nn

from zpp_core import Topology
from zpp_train._base.config import Config
from zpp_train._elastic.member import Member
from zpp_train._hf import base_traits
from zpp_train._runtime.catalog import Entry, own_traits

# Facts in which nodes may differ, since they change only a node's memory, speed or own batches.
_OF_EACH_NODE = {"the number of ranks in each node"} | {
    f"Config.{name}"
    for name in (
        *("coordinator", "stage", "offload_optimizer", "offload_parameters", "accumulation_steps"),
        *("overlap", "count_zero_gradients", "timeout", "ranks_per_node", "loss_scaler"),
    )
}


def keep_on_host(config: object) -> None:
    """Bind gloo and NCCL to loopback if a node with a coordinator lies on one host.

    Call it before the process group starts. Such a node's process group never leaves the host.
    """
    is_one_host = os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE")
    if (
        isinstance(config, Config)
        and config.coordinator
        and is_one_host
        and not dist.is_initialized()
    ):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def check_one_node(config: Config, topology: Topology) -> None:
    if config.coordinator is not None and topology.nodes > 1:
        raise ValueError(
            f"this job has {topology.nodes} nodes, but with a coordinator each node must be a job "
            f"of its own; start each with torchrun --standalone"
        )


def job_facts(facts: Mapping[str, object], model: nn.Module) -> dict[str, object]:
    """The facts that all nodes must share, given the `facts` in which one node's ranks agree.

    The classes of the layers are added, since each node runs a script of its own.
    """
    layers = ((name, each) for name, each in model.named_modules() if not [*each.children()])
    classes = {f"the class of the layer {name}": type(each).__name__ for name, each in layers}
    return {name: value for name, value in facts.items() if name not in _OF_EACH_NODE} | classes


def frozen_facts(entries: Sequence[Entry], member: Member) -> dict[str, object]:
    """Checksums of the frozen weights, which no node sends. All ranks of the node call it."""
    own = own_traits(entries, {entry.name for entry in entries if entry.master is None})
    whole = base_traits.joined(member.from_ranks(own))
    return {f"the checksum of the frozen {name}": each["checksum"] for name, each in whole.items()}
