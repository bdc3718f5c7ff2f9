"""The objects that a ds_config.json describes."""

import inspect
import logging
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from zpp_optim import DynamicLossScaler, StaticLossScaler
from zpp_train._base.config import Config
from zpp_train._frontends.ds_config.muon import build_muon
from zpp_train._frontends.ds_config.reader import DsConfig
from zpp_train._frontends.ds_config.schedules import Schedule
from zpp_train._frontends.ds_config.settings import config_arguments, remarks

_logger = logging.getLogger("zpp")


def build_config(config: DsConfig, ranks: int) -> Config:
    arguments, fp16 = config_arguments(config, ranks), config.section("fp16")
    try:
        if arguments["precision"] == "fp16" and fp16.get("loss_scale"):
            arguments["loss_scaler"] = StaticLossScaler(fp16["loss_scale"])
        elif arguments["precision"] == "fp16":
            arguments["loss_scaler"] = DynamicLossScaler(
                2.0 ** fp16.get("initial_scale_power", 16),
                fp16.get("loss_scale_window", 1000),
                fp16.get("min_loss_scale", 1) or torch.finfo(torch.float32).tiny,
                fp16.get("hysteresis", 2) or 1,
                fp16.get("consecutive_hysteresis", False),
            )
        return Config(**arguments)
    except ValueError as error:
        raise ValueError(f"{config.name}: {error}") from None


def build_optimizer(config: DsConfig, parameters: Iterable[Any], model: nn.Module) -> Optimizer:
    name, params = config.values["optimizer.type"], config.section("optimizer.params")
    if name == "Muon":
        return build_muon(config, parameters, model)
    if name in ("Adam", "AdamW"):
        name = "AdamW" if params.pop("adam_w_mode", True) else name
        if not params.pop("torch_adam", False):
            params.setdefault("weight_decay", 0.0)
    kind = getattr(torch.optim, name)
    if unknown := sorted(params.keys() - inspect.signature(kind).parameters.keys()):
        raise ValueError(f"{config.name}: optimizer.params.{unknown[0]} is nothing to {name}")
    optimizer: Optimizer = kind(parameters, **params)
    return optimizer


def build_schedule(config: DsConfig, optimizer: Optimizer) -> Schedule:
    params = config.section("scheduler.params")
    if "scheduler.params.warmup_max_lr" in config.auto:
        params.setdefault("warmup_max_lr", tuple(float(g["lr"]) for g in optimizer.param_groups))
    if "scheduler.params.total_num_steps" in config.auto and "total_num_steps" not in params:
        params["total_num_steps"] = math.inf
        warn(config, 'total_num_steps is "auto" and nothing gives it, so the rate will not decay')
    try:
        return Schedule(config.values["scheduler.type"], optimizer, params)
    except ValueError as error:
        raise ValueError(f"{config.name}: {error}") from None


def report(config: DsConfig, ranks: int, *, has_monitors: bool = False, **given: object) -> None:
    """Warn of settings with no effect. `given` has the caller's own optimizer and scheduler."""
    if config.idle:
        warn(config, f"these keys have no effect: {', '.join(config.idle)}")
    for monitor in () if has_monitors else config.monitors:
        warn(config, f"{monitor} has no effect, because only the engine of initialize() logs there")
    for remark in remarks(config, ranks):
        warn(config, remark)
    for part, own in given.items():
        if own is not None and f"{part}.type" in config.values:
            warn(config, f"its {part} has no effect, because the caller gave one")


def warn(config: DsConfig, message: str) -> None:
    if dist.get_rank() == 0:
        _logger.warning("%s: %s", config.name, message)
