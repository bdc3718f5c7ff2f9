"""The four schedules that a ds_config.json can name, with DeepSpeed's rates at every step.

DeepSpeed counts from -1, so a warm-up spends its first two steps at the least rate.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

# From a step's number to the settings of each parameter group.
Curve = Callable[[int], list[dict[str, Any]]]
Params = Mapping[str, Any]


class Schedule:
    def __init__(self, name: str, optimizer: Optimizer, params: Params) -> None:
        self.name, self.optimizer = name, optimizer
        self._curve = _CURVES[name](optimizer.param_groups, params)
        self.step(params.get("last_batch_iteration", -1))

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        settings = self._curve(last_batch_iteration)
        for group, own in zip(self.optimizer.param_groups, settings, strict=True):
            group.update(own)

    def get_last_lr(self) -> list[float]:
        return [own["lr"] for own in self._curve(self.last_batch_iteration)]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.step(state_dict["last_batch_iteration"])


def _warm_up(params: Params, then: Callable[[int, int], float]) -> Callable[[int], float]:
    """A function from a step to a fraction of the peak rate.

    After the warm-up it is `then(step, warm-up length)`.
    """
    length = max(2, params.get("warmup_num_steps", 1000))

    def height(step: int) -> float:
        if step >= length:
            return then(step, length)
        step = max(step, 0)
        return (
            step / length if params.get("warmup_type") == "linear" else math.log(step + 1, length)
        )

    return height


def _between_rates(
    groups: Sequence[Params], params: Params, height: Callable[[int], float]
) -> Curve:
    lows = _per_group(groups, params, "warmup_min_lr", 0.0)
    highs = _per_group(groups, params, "warmup_max_lr", tuple(float(g["lr"]) for g in groups))
    ranges = list(zip(lows, highs, strict=True))
    return lambda step: [{"lr": low + (high - low) * height(step)} for low, high in ranges]


def _constant(groups: Sequence[Params], params: Params) -> Curve:
    return _between_rates(groups, params, _warm_up(params, lambda *_: 1.0))


def _linear(groups: Sequence[Params], params: Params) -> Curve:
    total = _required(params, "total_num_steps")

    def fall(step: int, start: int) -> float:
        return 1.0 if total == math.inf else float(max(0, total - step) / max(1, total - start))

    return _between_rates(groups, {"warmup_max_lr": 1e-3, **params}, _warm_up(params, fall))


def _cosine(groups: Sequence[Params], params: Params) -> Curve:
    total, peaks = _required(params, "total_num_steps"), [float(g["lr"]) for g in groups]
    length = max(2, params.get("warmup_num_steps", 1000))

    def fall(step: int, start: int) -> float:
        return math.cos(math.pi / 2 * min(1, (step + 1 - start) / max(1, total - start))) ** 2

    height = _warm_up(params, fall)
    floors = params.get("warmup_min_ratio", 0), params.get("cos_min_ratio", 1e-4)

    def curve(step: int) -> list[dict[str, Any]]:
        floor = floors[step >= length]
        share = 0.0 if step < 0 else floor + (1 - floor) * height(step)
        return [{"lr": share * peak} for peak in peaks]

    return curve


def _one_cycle(groups: Sequence[Params], params: Params) -> Curve:
    up = params.get("cycle_first_step_size", 2000)
    down, up_stairs = (
        params.get("cycle_second_step_size", up),
        params.get("cycle_first_stair_count"),
    )
    down_stairs = params.get("cycle_second_stair_count", up_stairs)
    names = ("cycle_min_lr", "cycle_max_lr", "cycle_min_mom", "cycle_max_mom")
    defaults = (_required(params, names[0]), _required(params, names[1]), 0.8, 0.9)
    columns = [_per_group(groups, params, *each) for each in zip(names, defaults, strict=True)]
    has_momentum = params.get("cycle_momentum", True) and all("betas" in g for g in groups)

    def height(done: int) -> float:
        if done >= up + down:
            return 0.0
        left, side, stairs = (
            (done, up, up_stairs) if done <= up else (up + down - done, down, down_stairs)
        )
        return float(left * stairs // side / stairs if stairs else left / side)

    def curve(step: int) -> list[dict[str, Any]]:
        size, settings = params.get("decay_step_size"), []
        decays = max(0, step + 1 - up - down) / size if size else 0
        for low, high, least, most in zip(*columns, strict=True):
            rate = low + (high - low) * height(step + 1)
            momentum = least if step < 0 else most - (most - least) * height(step + 1)
            own: dict[str, Any] = {"lr": rate / (1 + decays * params.get("decay_lr_rate", 0))}
            if has_momentum:
                own["betas"] = momentum * (1 + decays * params.get("decay_mom_rate", 0)), 0.99
            settings.append(own)
        return settings

    return curve


_CURVES = {
    "WarmupLR": _constant,
    "WarmupDecayLR": _linear,
    "WarmupCosineLR": _cosine,
    "OneCycle": _one_cycle,
}


def _required(params: Params, key: str) -> Any:
    if key not in params:
        raise ValueError(f"scheduler.params.{key} needs a value")
    return params[key]


def _per_group(groups: Sequence[Params], params: Params, key: str, default: Any) -> Sequence[float]:
    value = params.get(key, default)
    if not isinstance(value, tuple):
        return [value] * len(groups)
    if len(value) != len(groups):
        raise ValueError(
            f"scheduler.params.{key} has {len(value)} values for {len(groups)} parameter group(s)"
        )
    return value
