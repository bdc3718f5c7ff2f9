"""The user's optimizer, moved from the model's parameters onto their masters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from zpp_optim._torch_internals import step_pre_hooks


class InnerOptimizer:
    """Keeps the user's object and its groups, so that schedulers made earlier keep working."""

    def __init__(self, optimizer: optim.Optimizer, masters: Sequence[Tensor]) -> None:
        self._optimizer = optimizer
        self._stepping = False
        remaining = iter(masters)
        for group in optimizer.param_groups:
            parameters, group["params"] = group["params"], []
            for parameter in parameters:
                master = next(remaining)
                group["params"].append(master)
                if state := optimizer.state.pop(parameter, None):
                    optimizer.state[master] = {
                        key: _initial_state(key, value, master) for key, value in state.items()
                    }
        self._fused = [group for group in optimizer.param_groups if _can_fuse(optimizer, group)]
        optimizer.register_step_pre_hook(self._refuse_direct_step)

    def step(self) -> None:
        for group in self._fused:
            group["fused"] = not self._has_late_momentum(group)
        self._stepping = True
        try:
            self._optimizer.step()
        finally:
            self._stepping = False

    def _has_late_momentum(self, group: dict[str, Any]) -> bool:
        """Fused SGD fails on a step in which only some parameters are new to it."""
        if not group.get("momentum"):
            return False
        state = self._optimizer.state
        return len({bool(state.get(p)) for p in group["params"] if p.grad is not None}) > 1

    def _refuse_direct_step(self, *_: object) -> None:
        if not self._stepping:
            raise RuntimeError(
                "this optimizer was handed to zpp and would update nothing; "
                "call step() on the optimizer that zpp returned"
            )


def is_wrapped(optimizer: optim.Optimizer) -> bool:
    """Whether `optimizer` is either side of a wrapping."""
    owners = [getattr(hook, "__self__", None) for hook in step_pre_hooks(optimizer)]
    return any(isinstance(x, InnerOptimizer) for x in (*owners, *vars(optimizer).values()))


def _initial_state(key: str, value: object, master: Tensor) -> object:
    """Adagrad fills its state when it is built, with one value for all elements."""
    if key == "step" or not isinstance(value, Tensor):
        return value
    return value.reshape(-1)[: master.numel()].to(master.device, torch.float32, copy=True)


def _can_fuse(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    devices = {
        optim.Adam: {"cpu", "cuda"},
        optim.AdamW: {"cpu", "cuda"},
        optim.SGD: {"cpu", "cuda"},
        optim.Adagrad: {"cpu"},
    }.get(type(optimizer))
    if devices is None or any(master.device.type not in devices for master in group["params"]):
        return False
    return group["fused"] is None and group["foreach"] is None and not group["differentiable"]
