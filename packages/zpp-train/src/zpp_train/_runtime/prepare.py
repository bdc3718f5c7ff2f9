"""The entry point: from a plain model and optimizer to distributed ones."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zpp_optim._checks import check_unused
from zpp_optim._combined import combined
from zpp_optim._interruptions import Interruptions
from zpp_optim._reach import needed_whole
from zpp_train._base.config import Config, check_hpz
from zpp_train._base.sizes import Sizes
from zpp_train._base.torch_internals import local, uncompiled
from zpp_train._base.units import UnitSpec, find_units
from zpp_train._elastic.member import Member
from zpp_train._fsdp.lockstep import end_unfinished_passes
from zpp_train._fsdp.parameters import ShardedParameters
from zpp_train._guards.inspection import (
    check_hooks,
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
from zpp_train._job.groups import Lease, ModelGroups, collect_deleted_models
from zpp_train._layouts.layout import Layout
from zpp_train._layouts.local import LocalLayout
from zpp_train._layouts.node import NodeLayout
from zpp_train._layouts.world import WorldLayout
from zpp_train._loading.initialization import Init
from zpp_train._loading.loader import WeightLoader
from zpp_train._parameters.plan import Plan
from zpp_train._parameters.votes import Votes
from zpp_train._runtime import membership
from zpp_train._runtime.agreed_model import follow_agreement
from zpp_train._runtime.bitsandbytes import keep_overrides
from zpp_train._runtime.kernels import load_kernels
from zpp_train._runtime.optimizer import PreparedOptimizer
from zpp_train._runtime.outer_step import choose_outer_step
from zpp_train._runtime.report import report
from zpp_train._runtime.runtime import Runtime
from zpp_train._whole.parameters import WholeParameters

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    config: Config | None = None,
    *,
    units: UnitSpec | None = None,
    pretrained: Location | Sequence[Location] | None = None,
    init: Init | None = None,
) -> tuple[Model, PreparedOptimizer]:
    """Prepare `model` in place for distributed training, from rank 0's weights.

    Every rank of the job must call this. It starts the process group if there is none, and moves
    the model to this rank's GPU if the job runs on GPUs. Bad input on any rank raises on all of
    them, before the model or the optimizer changes.

    Args:
        model: a plain module, which may be on the meta device.
        optimizer: a new optimizer of the model's parameters, or a list of optimizers of different
            parameters, such as Muon and AdamW.
        config: the job's settings, by default `Config()`.
        units: the modules, or module classes, whose parameters stage 3 gathers together. By default
            they are those in `_no_split_modules`, or else the repeated blocks.
        pretrained: a Hugging Face name or a folder of safetensors files, or a list of such, which
            fills a model on the meta device. Each rank reads only its shards.
        init: a function that fills what no file has. Rank 0 calls it on each module, children first
            and one unit at a time.

    Returns:
        `model`, and the optimizer to use from now on. That has the groups of all given optimizers,
        in their order.

    Raises:
        TypeError: an argument or a parameter is of the wrong kind, or the optimizer's state cannot
            be sharded.
        ValueError: the model, the optimizer, the settings or the files do not fit each other or the
            job, or they differ between ranks.
        RuntimeError: another rank has ended or stalled.
    """
    return prepare_with(model, optimizer, config, Sizes(), units, pretrained, init)


@waiting_for("the other ranks in prepare()")
def prepare_with(
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    config: Config | None,
    sizes: Sizes,
    units: UnitSpec | None = None,
    pretrained: Location | Sequence[Location] | None = None,
    init: Init | None = None,
    group: dist.ProcessGroup | None = None,
    own_facts: Mapping[str, object] | None = None,
) -> tuple[Model, PreparedOptimizer]:
    """`prepare`, on the ranks of `group`. The other ranks of the job call it with their own groups.

    torch makes a process group on all ranks together, so all groups need the same layout.
    `own_facts` are further settings of the caller, which must be the same on all ranks and nodes.
    """
    config = Config() if config is None else config
    given, model = model, uncompiled(model)
    membership.keep_on_host(config)
    device = joining.join(config.timeout if isinstance(config, Config) else None)
    end_unfinished_passes(group)
    collect_deleted_models()
    seats = joining.seats(group)
    with agreement(group) as facts:
        if not isinstance(config, Config):
            raise TypeError(f"config is a {type(config).__name__}; it must be a zpp_train.Config")
        topology = joining.find_topology(config.ranks_per_node, seats, group)
        membership.check_one_node(config, topology)
        check_model(model)
        check_hooks(model, config.stage)
        check_unused(optimizer := combined(optimizer))
        check_pairing(model, optimizer)
        whole = needed_whole(optimizer)
        check_precision(model, config.precision)
        found = find_units(model, units)
        check_hpz(config, topology)
        loader = WeightLoader(model, found, pretrained, init, sizes.piece_elements)
        facts.update(own_facts or {})
        facts.update((f"Config.{k}", v) for k, v in vars(config).items())
        facts["Config.max_grad_norm"] = config.max_grad_norm and float(config.max_grad_norm)
        facts["Config.timeout"] = config.timeout and float(config.timeout)
        facts["the number of ranks in each node"] = topology.sizes
        facts.update(describe(model, optimizer))
        needed = (name for name, parameter in model.named_parameters() if parameter in whole)
        facts.update((f"the optimizer's need of {name}", "whole") for name in needed)
        facts["units"] = [name for name, module in model.named_modules() if module in found]
        facts.update(loader.facts())

    groups = ModelGroups(topology, device, group)
    lease, member = Lease(groups), None
    if config.coordinator is not None:
        member = Member(
            config.coordinator, groups, model, membership.job_facts(facts, model), config.timeout
        )
    originals = set(model.parameters())
    keep_overrides(optimizer)
    plan = Plan(model, found, optimized(optimizer), whole, config)
    layout = _layout(plan, optimizer, groups, sizes, member)
    holding = ShardedParameters if config.stage == 3 else WholeParameters
    interruptions = Interruptions([dist.group.WORLD if group is None else group])
    votes = Votes(layout, lease, interruptions)
    parameters = holding(plan, loader, groups, layout, votes, interruptions)
    runtime = Runtime(plan, groups, layout, parameters, interruptions)
    prepared = PreparedOptimizer(optimizer, config, runtime)
    lease.give_to(model, (local(p) for p in model.parameters() if isinstance(p, DTensor)))
    guard_save_pretrained(model, runtime.edits)
    if config.local_steps is not None:
        follow_agreement(runtime)
    for parameter in originals - set(model.parameters()):
        parameter.__class__ = Retired
    if config.precision == "tf32":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    load_kernels(plan, groups)
    if topology.rank == 0:
        report(plan, layout, groups, optimizer)
    return given, prepared


def _layout(
    plan: Plan, optimizer: Optimizer, groups: ModelGroups, sizes: Sizes, member: Member | None
) -> Layout:
    config = plan.config
    common = plan.shapes, plan.whole, config, groups, sizes
    if config.local_steps is not None:
        return LocalLayout(*common, choose_outer_step(plan, optimizer), member)
    # Whole parameters are never gathered, so nothing of `world` applies to them.
    is_world = config.layout == "world" and config.stage == 3
    return WorldLayout(*common) if is_world else NodeLayout(*common)
