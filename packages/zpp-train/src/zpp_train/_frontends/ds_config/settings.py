"""What a ds_config.json comes to on a given job."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zpp_train._frontends.ds_config.keys import ACCUMULATION, BATCH, HALF_RATES, MICRO_BATCH, ZERO
from zpp_train._frontends.ds_config.reader import DsConfig


@dataclass(frozen=True)
class Batch:
    micro_batch: int
    accumulation_steps: int
    ranks: int

    @property
    def samples(self) -> int:
        return self.micro_batch * self.accumulation_steps * self.ranks


def filled(config: DsConfig, given: Mapping[str, tuple[str, Any]]) -> DsConfig:
    """Fill in `given`, which maps keys to (name, value). A value in the file must agree."""
    values = dict(config.values)
    for key, (name, value) in given.items():
        if not _are_close(values.setdefault(key, value), value):
            raise ValueError(
                f"{config.name} has {key} = {values[key]}, but {name} is {value}; make them "
                f'agree, or write "auto" in the config'
            )
    return dataclasses.replace(config, values=values)


def batch_of(config: DsConfig, ranks: int) -> Batch:
    total, micro, steps = (config.values.get(key) for key in (BATCH, MICRO_BATCH, ACCUMULATION))
    if total is None:
        return Batch(micro or 1, steps or 1, ranks)
    if steps is None and micro is not None and micro <= total < micro * ranks:
        # The file was written for fewer ranks. Keep the step's size, which decides the result.
        micro = None
    steps = steps or (total // (micro * ranks) if micro else 1)
    batch = Batch(micro or total // (steps * ranks), steps, ranks)
    if batch.samples != total:
        given = (key for key in (MICRO_BATCH, ACCUMULATION) if key in config.values)
        factors = "".join(f"{key} ({config.values[key]}) × " for key in given)
        relation = "equal" if {MICRO_BATCH, ACCUMULATION} <= config.values.keys() else "divide by"
        raise ValueError(
            f"{config.name}: {BATCH} is {total}; it must {relation} {factors}{ranks} rank(s)"
        )
    return batch


def config_arguments(config: DsConfig, ranks: int) -> dict[str, Any]:
    """The arguments for `Config`, apart from the loss scaler and the accumulation."""
    zero, own = config.section(ZERO), config.section("zpp")
    switches = {kind: zero.get(f"zero_quantized_{kind}") for kind in ("weights", "gradients")}
    hpz, mics = (min(zero.get(k, 0), ranks) for k in ("zero_hpz_partition_size", "mics_shard_size"))
    stage = 3 if zero.get("stage") == 3 else 2
    has_layout = "layout" in own or "zpp.layout" in config.auto
    is_local = "local_steps" in own
    of_zeropp = [f"zero_quantized_{kind}" for kind, switch in switches.items() if switch]
    of_zeropp += ["zero_hpz_partition_size"] * (hpz > 1)
    is_world = not mics and bool(of_zeropp or (stage == 3 and not is_local))
    if is_local and is_world and not has_layout:
        raise ValueError(
            f"{config.name}: zpp.local_steps needs the node layout, but {ZERO}.{of_zeropp[0]} "
            f"chooses the world layout; remove ZeRO++'s keys, since local steps quantize anyway"
        )
    layout = own.get("layout", "world" if is_world and not has_layout else "node")
    if has_layout and "stage" not in zero:
        stage = 3
    arguments = {"layout": layout, "precision": _precision(config), "stage": stage}
    for (kind, switch), format in zip(switches.items(), ("int8", "int4"), strict=True):
        if f"zpp.{kind}" in config.auto or ((has_layout or is_local) and switch is None):
            arguments[kind] = "auto"
        else:
            arguments[kind] = "exact" if not switch else format if layout == "world" else "auto"
    if layout == "world" and (hpz or not has_layout) and "zpp.hpz" not in config.auto:
        arguments["hpz"] = hpz if hpz > 1 else False
    if mics and layout == "node":
        if ranks % mics:
            raise ValueError(f"{config.name}: mics_shard_size is {mics}; it must divide {ranks}")
        arguments["ranks_per_node"] = mics
    if zero.get("zero_quantized_nontrainable_weights"):
        arguments["frozen"] = "int8"
    if zero.get("offload_optimizer.device") == "cpu":
        arguments["offload_optimizer"] = True
    if zero.get("offload_param.device") == "cpu" and own.get("stage", stage) == 3:
        arguments |= {"offload_optimizer": True, "offload_parameters": True}
    arguments["max_grad_norm"] = config.values.get("gradient_clipping", 1.0) or None
    return arguments | own


def remarks(config: DsConfig, ranks: int) -> list[str]:
    """Warnings for each place where this job differs from what the file says."""
    found, zero, arguments = [], config.section(ZERO), config_arguments(config, ranks)
    micro = batch_of(config, ranks).micro_batch
    if config.values.get(MICRO_BATCH, micro) != micro:
        found.append(
            f"on {ranks} ranks, {BATCH} {config.values[BATCH]} leaves micro-batches of {micro}, "
            f"not {config.values[MICRO_BATCH]}; a loader of your own must use that size"
        )
    peak = config.values.get("scheduler.params.warmup_max_lr")
    for key in HALF_RATES:
        if isinstance(peak, float) and config.values.get(key, peak) != peak:
            found.append(f"{key} has no effect, because warmup_max_lr is the peak of every group")
    unused = {
        "offload_param": zero.get("offload_param.device") == "cpu" and arguments["stage"] != 3,
        "mics_shard_size": zero.get("mics_shard_size") and arguments["layout"] != "node",
        "zero_hpz_partition_size": zero.get("zero_hpz_partition_size", 1) > 1
        and (arguments["layout"], arguments["stage"]) != ("world", 3),
    }
    place = f"stage {arguments['stage']} of the {arguments['layout']} layout"
    return found + [f"{key} has no effect in {place}" for key, is_so in unused.items() if is_so]


def _precision(config: DsConfig) -> str:
    halves = [half for half in ("bf16", "fp16") if config.values.get(f"{half}.enabled")]
    own = config.values.get("zpp.precision")
    if len(named := {*halves, *([own] if own else [])}) > 1:
        raise ValueError(f"{config.name}: {' and '.join(sorted(named))} are both on; choose one")
    return next(iter(named), "fp32")


def _are_close(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) or isinstance(second, tuple):
        return bool(first == second)
    return math.isclose(first, second)
