"""The same training step under zpp and under each FSDP2 layout.

All compute with bf16 weights, keep fp32 masters, clip the global norm and use fused AdamW. The
peers also reduce gradients in bf16, their cheapest setting.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from zpp_core import Topology, Traffic
from zpp_train import Config, prepare
from zpp_train._cli.gpt import GPT

ZPP = "zpp"
HSDP = "HSDP"
_LEARNING_RATE = 3e-4
_MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class Contender:
    """`step` takes the step's micro-batches, and returns the loss of the last."""

    step: Callable[[Sequence[Tensor]], Tensor]
    traffic: Callable[[], Traffic] | None = None


def contenders(
    build: Callable[[], GPT], topology: Topology, micro_batches: int
) -> dict[str, Contender]:
    world = init_device_mesh("cpu", (topology.world_size,))
    shape = (topology.nodes, topology.ranks_per_node)
    hybrid = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    # Resharding to a node of one rank is not resharding.
    to_node = topology.ranks_per_node if topology.ranks_per_node > 1 else False
    return {
        "FSDP2, fully sharded": _fsdp(build(), world, reshard=True),
        "FSDP2, node-local resharding": _fsdp(build(), world, reshard=to_node),
        HSDP: _fsdp(build(), hybrid, reshard=True),
        ZPP: _zpp(build(), micro_batches),
    }


def _zpp(model: GPT, micro_batches: int) -> Contender:
    config = Config(accumulation_steps=micro_batches, max_grad_norm=_MAX_GRAD_NORM)
    _, optimizer = prepare(model, torch.optim.AdamW(model.parameters(), _LEARNING_RATE), config)

    def step(batches: Sequence[Tensor]) -> Tensor:
        for batch in batches:
            loss: Tensor = model(batch)
            optimizer.backward(loss / len(batches))
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Contender(step, lambda: optimizer.traffic)


def _fsdp(model: Any, mesh: DeviceMesh, reshard: bool | int) -> Contender:
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)

    def step(batches: Sequence[Tensor]) -> Tensor:
        for index, batch in enumerate(batches):
            model.set_requires_all_reduce(index == len(batches) - 1)  # matters to HSDP alone
            loss: Tensor = model(batch)
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Contender(step)
