"""The optimizer that `Accelerator.prepare` returns."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer

from zpp_train._frontends.accelerate.bindings import Binding
from zpp_train._frontends.accelerate.loss_scale import LossScale
from zpp_train._frontends.accelerate.replication import Replication
from zpp_train._runtime.optimizer import PreparedOptimizer


class ZppOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """`optimizer` stays the script's own, by which Accelerate finds a scheduler's optimizer."""

    def __init__(self, optimizer: Optimizer, replication: Replication) -> None:
        if hasattr(optimizer, "eval"):
            raise TypeError(
                f"{type(optimizer).__name__} swaps the weights in its train() and eval(), which "
                f"would not reach the model; use an optimizer such as AdamW"
            )
        super().__init__(optimizer, device_placement=False)
        self._replication = replication
        self._binding: Binding | None = None
        self._loss_scale: LossScale | None = None
        self._has_begun = False
        self._clamps: list[tuple[Tensor, float]] = []

    @property
    def zpp_optimizer(self) -> PreparedOptimizer:
        """The one that `zpp_train.prepare` has returned."""
        return self._bound().optimizer

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        if closure is not None:
            with torch.enable_grad():
                closure()
        binding = self._begin_step()
        try:
            # Any hook makes zpp update all masters at once, before the first new weight leaves.
            hook = self.optimizer.register_step_pre_hook(self._clamp) if self._clamps else None
            with hook or nullcontext():
                binding.optimizer.step()
        finally:
            self._has_begun, self._clamps = False, []
        binding.accept_weights()
        binding.compare_edits()
        self._is_overflow = binding.optimizer.grad_norm == math.inf
        if self._loss_scale is not None:
            self._loss_scale.update(has_overflowed=self._is_overflow)
        self._replication.share_buffers()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients and self._binding is not None:
            self._binding.zero_grad(set_to_none is not False)
            self._has_begun, self._clamps = False, []

    def state_dict(self) -> NoReturn:
        raise NotImplementedError(
            "the optimizer's state is sharded over the ranks; call accelerator.save_state() on all"
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise NotImplementedError(
            "the optimizer's state is sharded over the ranks; call accelerator.load_state() on all"
        )

    def _bind(self, binding: Binding, scaler: Any) -> None:
        self._binding = binding
        if scaler is not None:
            parameters = (entry.parameter for entry in binding.trained.values())
            self._loss_scale = LossScale(scaler, parameters, binding.prepared.groups.device)

    def _bound(self) -> Binding:
        if self._binding is None:
            raise RuntimeError(
                f"this {type(self.optimizer).__name__} trains a parameter that no prepared model "
                f"has; pass every module that it trains to accelerator.prepare(), and put a lone "
                f"parameter in a module"
            )
        return self._binding

    def _begin_step(self) -> Binding:
        if not self._has_begun:
            self._bound().begin_step()
            self._has_begun = True
        return self._bound()

    def _clip_norm(self, max_norm: float) -> Tensor:
        if self._clamps:
            raise RuntimeError(
                "zpp clips values as the step applies them; call clip_grad_norm_() before "
                "clip_grad_value_()"
            )
        return self._begin_step().optimizer.clip_grad_norm_(max_norm)

    def _clip_values(self, names: Iterable[str], limit: float) -> None:
        masters = (self._bound().trained[name].master for name in names)
        self._clamps += [(master, limit) for master in masters if master is not None]

    def _clamp(self, *_: object) -> None:
        for master, limit in self._clamps:
            if master.grad is not None:
                master.grad.clamp_(-limit, limit)
