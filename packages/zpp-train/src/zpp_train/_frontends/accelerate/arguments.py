"""What Accelerate may be asked for, and the `Config` that goes with it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from zpp_core import Topology
from zpp_train._base.config import Config, refuse_coordinator

# Accelerate's arguments for other engines, each with the variable by which `accelerate launch`
# switches it on.
_OTHER_ENGINES = {
    "deepspeed_plugin": "ACCELERATE_USE_DEEPSPEED",
    "deepspeed_plugins": "ACCELERATE_USE_DEEPSPEED",
    "fsdp_plugin": "ACCELERATE_USE_FSDP",
    "megatron_lm_plugin": "ACCELERATE_USE_MEGATRON_LM",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
    "torch_tp_plugin": "ACCELERATE_USE_PARALLELISM_CONFIG",
}
WHOLE_MODELS = "a Config with stage 3, frozen, or a precision of 16 bits"


def takes_whole_models(config: Config | None) -> bool:
    """Whether zpp must shard, cast or quantize a model. Else it takes only trained parameters."""
    return config is not None and (
        config.stage == 3 or config.frozen is not None or config.precision in ("bf16", "fp16")
    )


def check_arguments(given: Mapping[str, Any], config: object) -> None:
    """Refuse unsupported arguments, before Accelerate's constructor acts on them."""
    if not isinstance(config, Config | None):
        raise TypeError(f"zpp_config is a {type(config).__name__}; it must be a zpp_train.Config")
    refuse_coordinator(config, "the Accelerator")
    for name, variable in _OTHER_ENGINES.items():
        is_set = os.environ.get(variable, "").lower() == "true"
        if is_set or given.get(name) is not None:
            raise ValueError(
                f"zpp's Accelerator cannot use {variable if is_set else name}, since zpp itself "
                f"spreads the training; remove it, and choose the sharding with zpp_config"
            )
    if str(given.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
        raise ValueError("mixed_precision is 'fp8'; zpp supports 'no', 'bf16' and 'fp16'")


def check_accelerator(accelerator: Any) -> None:
    if accelerator.device.type not in ("cpu", "cuda"):
        raise ValueError(f"the device is {accelerator.device}; zpp trains on CUDA or with cpu=True")
    ranks = Topology.from_env(ranks_per_node=1).world_size
    ranks = dist.get_world_size() if dist.is_initialized() else ranks
    if accelerator.num_processes != ranks:
        raise ValueError(
            f"the job has {ranks} ranks, but Accelerate sees {accelerator.num_processes}; on CPUs, "
            f"set cpu=True"
        )
    if accelerator.project_configuration.save_on_each_node:
        raise ValueError("zpp cannot use save_on_each_node; save in a folder that all nodes share")
    if accelerator.ddp_handler is not None and accelerator.ddp_handler.comm_hook.value != "no":
        raise ValueError("zpp cannot use DDP's comm_hook; choose a format with Config.gradients")


def own_config(config: Config | None, accelerator: Any) -> Config:
    """Check `config` against the accelerator, and return it without `accumulation_steps`.

    The accelerator controls accumulation, and may end a step early.
    """
    if config is None:
        return Config(stage=0, precision="fp32")
    mixed, steps = accelerator.mixed_precision, accelerator.gradient_accumulation_steps
    if config.accumulation_steps not in (None, steps):
        raise ValueError(
            f"gradient_accumulation_steps is {steps}, but the Config has "
            f"{config.accumulation_steps}; give it to the Accelerator alone"
        )
    if {mixed, config.precision} == {"bf16", "fp16"}:
        raise ValueError(f"mixed_precision is {mixed}, but Config.precision is {config.precision}")
    if mixed == "fp16" and config.precision != "fp16" and takes_whole_models(config):
        raise ValueError("in stage 3 or with frozen, mixed_precision='fp16' needs precision='fp16'")
    if config.precision == "fp16" and accelerator.scaler_handler is not None:
        raise ValueError("with precision='fp16', give Config.loss_scaler and no GradScalerKwargs")
    return dataclasses.replace(config, accumulation_steps=None)
