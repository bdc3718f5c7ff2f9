"""The same training step under zpp's layouts, FSDP2's, DDP, and DeepSpeed if it is installed.

All keep fp32 masters, clip the global norm and use fused AdamW. DDP computes with the masters, and
the others with bf16 weights. The contenders other than zpp reduce gradients in 16 bits, their
cheapest setting, or by PowerSGD.
"""

import importlib
import logging
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from zpp_core import Topology, Traffic
from zpp_train import Config, prepare
from zpp_train._cli.options import CONTENDERS, LOCAL_STEPS, POWER_SGD_RANK
from zpp_train._cli.train.gpt import GPT

HSDP = CONTENDERS["hsdp"]
# Besides HSDP, what each way of running zpp is compared with: the peer that shards as much.
PEERS = {CONTENDERS["stage0"]: CONTENDERS["ddp"], CONTENDERS["world"]: CONTENDERS["fsdp2"]}
_LEARNING_RATE = 3e-4
_MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class Contender:
    """`step` takes the step's micro-batches, and returns the loss of the last.

    `finish` waits for what the last step has left on its way. A *round* is the `round_steps` steps
    after which the contender's work repeats itself. Inside `one_model`, `model` has the same
    weights on all nodes, and can be evaluated.
    """

    model: Callable[[Tensor], Tensor]
    step: Callable[[Sequence[Tensor]], Tensor]
    traffic: Callable[[], Traffic] | None = None
    finish: Callable[[], None] = lambda: None
    round_steps: int = 1
    one_model: Callable[[], AbstractContextManager[object]] = nullcontext


def contenders(
    build: Callable[[], GPT], topology: Topology, micro_batches: int, wanted: Collection[str]
) -> dict[str, Contender]:
    """`wanted` has keys of `CONTENDERS`."""
    world = init_device_mesh("cpu", (topology.world_size,))
    shape = (topology.nodes, topology.ranks_per_node)
    hybrid = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    # With one rank on a node, or only one node, there is no smaller group to reshard to.
    to_node = topology.ranks_per_node if min(shape) > 1 else False
    makers: dict[str, Callable[[], Contender]] = {
        "fsdp2": lambda: _fsdp(build(), world, reshard=True),
        "fsdp2-local": lambda: _fsdp(build(), world, reshard=to_node),
        "deepspeed": lambda: _deepspeed(build(), topology, micro_batches),
        "hsdp": lambda: _fsdp(build(), hybrid, reshard=True),
        "ddp": lambda: _ddp(build(), has_power_sgd=False),
        "powersgd": lambda: _ddp(build(), has_power_sgd=True),
        "stage0": lambda: _zpp(build(), micro_batches, stage=0),
        "world": lambda: _zpp(build(), micro_batches, layout="world"),
        "node": lambda: _zpp(build(), micro_batches),
        "rot2": lambda: _zpp(build(), micro_batches, weights="rot2", gradients="rot2"),
        "rot1": lambda: _zpp(build(), micro_batches, weights="rot1", gradients="rot1"),
        "local": lambda: _zpp(build(), micro_batches, local_steps=LOCAL_STEPS),
    }
    return {CONTENDERS[key]: make() for key, make in makers.items() if key in wanted}


def _zpp(model: GPT, micro_batches: int, **settings: Any) -> Contender:
    config = Config(accumulation_steps=micro_batches, max_grad_norm=_MAX_GRAD_NORM, **settings)
    _, optimizer = prepare(model, torch.optim.AdamW(model.parameters(), _LEARNING_RATE), config)

    def step(batches: Sequence[Tensor]) -> Tensor:
        for batch in batches:
            loss: Tensor = model(batch)
            optimizer.backward(loss / len(batches))
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def finish() -> None:
        optimizer._prepared.wait_for_forwards()
        optimizer._prepared.settle()

    rounds, one_model = config.local_steps or 1, optimizer._prepared.at_anchor
    return Contender(model, step, lambda: optimizer.traffic, finish, rounds, one_model)


def _fsdp(model: Any, mesh: DeviceMesh, reshard: bool | int) -> Contender:
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy)

    def reducing(is_last: bool) -> AbstractContextManager[object]:
        model.set_requires_all_reduce(is_last)  # matters to HSDP alone
        return nullcontext()

    return _plain_loop(model, reducing)


def _ddp(model: GPT, *, has_power_sgd: bool) -> Contender:
    # PowerSGD starts collectives from gloo's threads, in no fixed order among several buckets.
    one_bucket = 1 + sum(parameter.nbytes for parameter in model.parameters()) // 2**20
    wrapped = DistributedDataParallel(
        model, bucket_cap_mb=one_bucket if has_power_sgd else None, gradient_as_bucket_view=True
    )
    if has_power_sgd:  # PowerSGD sends its first two steps uncompressed. The warm-up covers them.
        state = powerSGD_hook.PowerSGDState(None, POWER_SGD_RANK, start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:  # torch refuses its hook for bf16 on a CPU.
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return _plain_loop(wrapped, lambda is_last: nullcontext() if is_last else wrapped.no_sync())


def _plain_loop(
    model: nn.Module, reducing: Callable[[bool], AbstractContextManager[object]]
) -> Contender:
    """Each micro-batch runs inside `reducing`, which is told whether it is the step's last."""
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)

    def step(batches: Sequence[Tensor]) -> Tensor:
        for number, batch in enumerate(batches, start=1):
            with reducing(number == len(batches)):
                loss: Tensor = model(batch)
                (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Contender(model, step)


def _deepspeed(model: GPT, topology: Topology, micro_batches: int) -> Contender:
    """ZeRO stage 3 with hpZ. DeepSpeed's quantized weights and gradients need a GPU, so are off."""
    deepspeed = importlib.import_module("deepspeed")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    # Shared memory would take two minutes to build, and would bypass the emulated link.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": _MAX_GRAD_NORM,
        "bf16": {"enabled": True},
        "zero_optimization": {
            "stage": 3,
            "zero_hpz_partition_size": topology.ranks_per_node,
            # The default would allocate a gigabyte on each rank.
            "reduce_bucket_size": sum(parameter.numel() for parameter in model.parameters()),
        },
    }
    adamw = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=adamw, config=config)[0]

    def step(batches: Sequence[Tensor]) -> Tensor:
        for batch in batches:
            loss: Tensor = engine(batch)
            engine.backward(loss)
            engine.step()
        return loss.detach()

    return Contender(engine, step)
