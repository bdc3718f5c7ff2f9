"""The entry point: from a plain model and optimizer to distributed ones."""

import logging
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from zpp_comm import Groups
from zpp_optim import check_optimizer
from zpp_quant import FrozenLayer
from zpp_train._base.config import Config, hpz_size
from zpp_train._base.sizes import Sizes
from zpp_train._base.units import UnitSpec, find_units
from zpp_train._fsdp.sharding import ShardedModel
from zpp_train._guards.edits import EditGuard
from zpp_train._guards.inspection import (
    check_model,
    check_pairing,
    check_precision,
    describe,
    optimized,
)
from zpp_train._guards.placeholders import Retired
from zpp_train._guards.saving import guard_save_pretrained
from zpp_train._hf.tensor_files import Location
from zpp_train._job import joining
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._loading.initialization import Init
from zpp_train._loading.loader import WeightLoader
from zpp_train._runtime.optimizer import PreparedOptimizer
from zpp_train._runtime.runtime import Runtime

_logger = logging.getLogger("zpp")
Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    optimizer: Optimizer,
    config: Config | None = None,
    *,
    units: UnitSpec | None = None,
    pretrained: Location | Sequence[Location] | None = None,
    init: Init | None = None,
) -> tuple[Model, PreparedOptimizer]:
    """Shard `model` in place, from rank 0's weights, and return it with the optimizer to use.

    Every rank of the job must call this. It starts the process group if there is none, and moves
    the model to this rank's GPU if the job runs on GPUs. Bad input on any rank raises on all of
    them, before the model or the optimizer changes.

    `units` lists the modules, or module classes, whose parameters are gathered together. By default
    they are those in `_no_split_modules`, or else the repeated blocks.

    A model on the meta device is filled from `pretrained`, a Hugging Face name or a folder of
    safetensors files, or a list of such. Each rank reads only its shards. What no file has is
    filled by `init`, which rank 0 calls on each module, children first and one unit at a time.
    """
    return prepare_with(model, optimizer, config, Sizes(), units, pretrained, init)


@waiting_for("the other ranks in prepare()")
def prepare_with(
    model: Model,
    optimizer: Optimizer,
    config: Config | None,
    sizes: Sizes,
    units: UnitSpec | None = None,
    pretrained: Location | Sequence[Location] | None = None,
    init: Init | None = None,
) -> tuple[Model, PreparedOptimizer]:
    config = Config() if config is None else config
    device = joining.join(config.timeout if isinstance(config, Config) else None)
    hosts = joining.host_names()
    with agreement() as facts:
        if not isinstance(config, Config):
            raise TypeError(f"config is a {type(config).__name__}; it must be a zpp_train.Config")
        topology = joining.find_topology(config.ranks_per_node, hosts)
        check_model(model)
        check_optimizer(optimizer)
        check_pairing(model, optimizer)
        check_precision(model, config.precision)
        found = find_units(model, units)
        hpz_size(config, topology)  # which checks it
        sources = WeightLoader(model, found, pretrained, init, sizes.piece_elements)
        facts.update((f"Config.{k}", v) for k, v in vars(config).items())
        facts["Config.max_grad_norm"] = config.max_grad_norm and float(config.max_grad_norm)
        facts["Config.timeout"] = config.timeout and float(config.timeout)
        facts["the number of ranks in a node"] = topology.ranks_per_node
        facts.update(describe(model, optimizer))
        facts["units"] = [name for name, module in model.named_modules() if module in found]
        facts.update(sources.facts())

    parameters = optimized(optimizer)
    trainable = {parameter for parameter in parameters if parameter.requires_grad}
    trained = {name for name, parameter in model.named_parameters() if parameter in trainable}
    originals = set(model.parameters())
    groups = Groups(topology, device, chunk_elements=sizes.chunk_elements)
    sharded = ShardedModel(model, found, parameters, sources, config, groups, sizes)
    transport = Runtime(sharded, EditGuard(model, trained))
    prepared = PreparedOptimizer(optimizer, config, transport)
    guard_save_pretrained(model, transport.watch)
    for parameter in originals - set(model.parameters()):
        parameter.__class__ = Retired
    if config.precision == "tf32":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    if topology.rank == 0:
        _warn_of_idle_settings(model, config, device)
    return model, prepared


def _warn_of_idle_settings(model: nn.Module, config: Config, device: torch.device) -> None:
    if config.frozen and not any(isinstance(module, FrozenLayer) for module in model.modules()):
        _logger.warning("Config.frozen has no effect yet: no large linear or embedding is frozen")
    if device.type == "cpu" and config.precision == "tf32":
        _logger.warning("Config.precision is 'tf32', which is plain fp32 on CPUs")
    if device.type == "cpu" and config.offload_optimizer:
        _logger.warning("offload has no effect on CPUs, where all is in host memory")
