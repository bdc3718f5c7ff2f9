"""The functions that a DeepSpeed script calls first."""

import argparse
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from zpp_optim._combined import combined, members_of
from zpp_train._base.config import DTYPES
from zpp_train._base.torch_internals import uncompiled
from zpp_train._base.units import UnitSpec
from zpp_train._frontends.deepspeed.engine import Engine
from zpp_train._frontends.deepspeed.monitor import Monitor
from zpp_train._frontends.deepspeed.zero_init import chosen_dtypes
from zpp_train._frontends.ds_config import building, reader
from zpp_train._frontends.ds_config.reader import DsConfig
from zpp_train._frontends.ds_config.settings import batch_of, filled
from zpp_train._frontends.schedulers import silence_order_warning
from zpp_train._guards.inspection import check_model
from zpp_train._hf.tensor_files import Location
from zpp_train._job import joining
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._loading.initialization import Init
from zpp_train._runtime.optimizer import PreparedOptimizer
from zpp_train._runtime.prepare import prepare

_Optimizers = Optimizer | Sequence[Optimizer]
_PORT = 29500
_WITHOUT_ENGINE = (
    "A model that is only evaluated, such as a teacher or a reference, gets no engine: move it "
    "with .to(engine.device), and call it as it is"
)


@waiting_for("the other ranks in initialize()")
def initialize(
    args: object = None,
    model: nn.Module | None = None,
    optimizer: _Optimizers | Callable[..., _Optimizers] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = _PORT,
    mpu: object = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: reader.Source | None = None,
    mesh_param: object = None,
    config_params: reader.Source | None = None,
    *,
    units: UnitSpec | None = None,
    pretrained: Location | Sequence[Location] | None = None,
    init: Init | None = None,
) -> tuple[Engine, PreparedOptimizer, DataLoader[Any] | None, Any]:
    """Prepare a model from a ds_config, as `deepspeed.initialize` does. Every rank calls this.

    Args:
        args: parsed flags, of which only `deepspeed_config` and its old name are read.
        model: the plain model. It is required.
        optimizer: an optimizer, a list of several, or a function that makes either from the
            parameters. By default the config's is built.
        model_parameters: the parameters or groups of an optimizer that is built here. By default
            they are all that require grad.
        training_data: a dataset with indices, for which a distributed loader is built.
        lr_scheduler: a scheduler, or a function that makes one from the optimizer. By default the
            config's is built, if it has one.
        distributed_port: as in `init_distributed`.
        mpu: must be None, since there is no model parallelism here.
        dist_init_required: as in `init_distributed`.
        collate_fn: the loader's `collate_fn`.
        config: a ds_config.json, as a path or a dict.
        mesh_param: must be None, like `mpu`.
        config_params: another name for `config`.
        units: as in `prepare`.
        pretrained: as in `prepare`.
        init: as in `prepare`.

    Returns:
        The engine, the optimizer, the loader and the scheduler. The last two may be None.

    Raises:
        TypeError: `model` is missing, or an argument is of the wrong kind.
        ValueError: the config is missing, is invalid, asks for what zpp lacks, or does not fit the
            model or the other arguments. The errors of `prepare` apply too.
    """
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    ranks = dist.get_world_size()
    with agreement() as facts:
        if model is None:
            raise TypeError("initialize() needs model=")
        check_model(uncompiled(model))
        if mpu is not None or mesh_param is not None:
            raise ValueError(
                "initialize() has no model parallelism, so takes no mpu or mesh_param; use "
                "zero_optimization.stage 3, or zpp_optim.MixedPrecisionOptimizer(mpu=...)"
            )
        file = _with_model_dtype(reader.read(_source(args, config, config_params)), model)
        batch, settings = batch_of(file, ranks), building.build_config(file, ranks)
        _check_dtypes(model, settings.precision, file)
        loader = _loader(training_data, collate_fn, batch.micro_batch, file)
        inner = _optimizer(optimizer, model_parameters, model, file)
        scheduler = _scheduler(lr_scheduler, inner, file)
        facts |= dict(sorted(file.values.items())) | {"the scheduler": type(scheduler).__name__}
    with agreement():
        monitor = Monitor(file)
    building.report(file, ranks, has_monitors=True, optimizer=optimizer, scheduler=lr_scheduler)
    _, prepared = prepare(model, inner, settings, units=units, pretrained=pretrained, init=init)
    silence_order_warning(inner)
    return Engine(model, prepared, scheduler, loader, batch, monitor), prepared, loader, scheduler


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = _PORT,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start the process group unless there is one, as `deepspeed.init_distributed` does.

    Args:
        dist_backend: torch's backend, by default NCCL with GPUs and otherwise gloo.
        auto_mpi_discovery: is ignored. No ranks are found through MPI.
        distributed_port: the port to use if MASTER_PORT is not set.
        verbose: is ignored.
        timeout: how long a rank waits for the others.
        init_method: as in `torch.distributed.init_process_group`.
        dist_init_required: False says that the group must exist already.
        rank: as in `torch.distributed.init_process_group`.
        world_size: as in `torch.distributed.init_process_group`.

    Raises:
        ValueError: `dist_init_required` is False and there is no group, or the backend or the
            launcher's variables do not fit this machine.
    """
    if not dist.is_initialized():
        if dist_init_required is False:
            raise ValueError("dist_init_required is False, but there is no process group yet")
        if init_method is not None or (rank, world_size) != (-1, -1):
            backend = dist_backend or ("nccl" if torch.cuda.is_available() else "gloo")
            dist.init_process_group(backend, init_method, timeout, world_size, rank)
        elif "RANK" in os.environ:
            os.environ.setdefault("MASTER_PORT", str(distributed_port))
    joining.join(None if timeout is None else timeout.total_seconds(), dist_backend)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags that DeepSpeed's launch commands pass.

    Args:
        parser: the script's parser.

    Returns:
        `parser`, which now takes `--deepspeed`, `--deepspeed_config` and their old names.
    """
    add = parser.add_argument_group("zpp").add_argument
    add("--deepspeed", action="store_true", help="for the script itself to read")
    add("--deepspeed_config", metavar="FILE", help="a ds_config.json")
    add("--deepscale", action="store_true", help=argparse.SUPPRESS)
    add("--deepscale_config", help=argparse.SUPPRESS)
    return parser


def _source(args: object, config: Any, config_params: Any) -> Any:
    sources = {"config": config, "config_params": config_params}
    sources |= {
        f"args.{k}": getattr(args, k, None) for k in ("deepspeed_config", "deepscale_config")
    }
    given = [name for name, source in sources.items() if source is not None]
    if not given:
        raise ValueError("initialize() needs config=, or args with --deepspeed_config")
    if any(sources[name] != sources[given[0]] for name in given):
        raise ValueError(f"{' and '.join(given)} are both given; give one")
    return sources[given[0]]


def _dtypes(model: nn.Module) -> set[torch.dtype]:
    return {p.dtype for p in model.parameters() if p.requires_grad}


def _with_model_dtype(file: DsConfig, model: nn.Module) -> DsConfig:
    for half in ("bf16", "fp16"):
        if f"{half}.enabled" in file.auto and DTYPES[half] in _dtypes(model):
            return filled(file, {f"{half}.enabled": ("the model's dtype", True)})
    return file


def _check_dtypes(model: nn.Module, precision: str, file: DsConfig) -> None:
    for how, dtypes in (
        ("zero.Init built the model in", chosen_dtypes(model)),
        ("the model has", _dtypes(model) & {torch.bfloat16, torch.float16}),
    ):
        if others := dtypes - {DTYPES[precision]}:
            raise ValueError(
                f"{how} {others.pop()}, but {file.name} trains in {precision}; make the dtype "
                f"agree with bf16.enabled and fp16.enabled"
            )


def _optimizer(given: Any, parameters: Any, model: nn.Module, file: DsConfig) -> Optimizer:
    if isinstance(given, Optimizer | list | tuple):
        return combined(given)
    if not _dtypes(model):
        raise ValueError(f"no parameter of the model requires grad. {_WITHOUT_ENGINE}")
    if parameters is None:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if callable(given):
        return combined(given(list(parameters)))
    if given is not None:
        raise TypeError(f"optimizer is a {type(given).__name__}; it must be a torch optimizer")
    if "optimizer.type" not in file.values:
        raise ValueError(
            f"{file.name} has no optimizer; add one there, or pass optimizer=. {_WITHOUT_ENGINE}"
        )
    return building.build_optimizer(file, parameters, uncompiled(model))


def _scheduler(given: Any, optimizer: Optimizer, file: DsConfig) -> Any:
    if given is None:
        return building.build_schedule(file, optimizer) if "scheduler.type" in file.values else None
    scheduler = given(optimizer) if callable(given) else given
    if not callable(getattr(scheduler, "step", None)):
        raise TypeError(f"lr_scheduler is a {type(scheduler).__name__}, which has no step()")
    if getattr(scheduler, "optimizer", optimizer) not in (optimizer, *members_of(optimizer)):
        raise ValueError(
            "lr_scheduler belongs to another optimizer; pass that one as optimizer=, or pass a "
            "function from an optimizer to its scheduler"
        )
    return scheduler


def _loader(data: Any, collate_fn: Any, size: int, file: DsConfig) -> DataLoader[Any] | None:
    if data is None:
        if collate_fn is not None:
            raise ValueError("collate_fn has no effect without training_data")
        return None
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        raise TypeError(
            f"training_data is a {type(data).__name__}; it must be a dataset with indices. For "
            f"any other, build the loader yourself"
        )
    return DataLoader(
        data,
        batch_size=size,
        sampler=DistributedSampler(data),
        collate_fn=collate_fn,
        drop_last=file.values.get("dataloader_drop_last", False),
    )
