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

# These change only a node's memory, speed or own batches.
_OF_EACH_NODE = {"the number of ranks in each node"} | {
    f"Config.{name}"
    for name in (
        *("coordinator", "stage", "offload_optimizer", "offload_parameters", "accumulation_steps"),
        *("overlap", "count_zero_gradients", "timeout", "ranks_per_node", "loss_scaler"),
    )
}


def keep_on_host(config: object) -> None:
    """Before the node's process group starts: its ranks have no need to listen to other hosts."""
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
    """`facts` are those in which the ranks of a node agree. Each node has a script of its own."""
    layers = ((name, each) for name, each in model.named_modules() if not [*each.children()])
    classes = {f"the class of the layer {name}": type(each).__name__ for name, each in layers}
    return {name: value for name, value in facts.items() if name not in _OF_EACH_NODE} | classes


def frozen_facts(entries: Sequence[Entry], member: Member) -> dict[str, object]:
    """No node sends another its frozen weights. All ranks of the node call this."""
    own = own_traits(entries, {entry.name for entry in entries if entry.master is None})
    whole = base_traits.joined(member.from_ranks(own))
    return {f"the checksum of the frozen {name}": each["checksum"] for name, each in whole.items()}
