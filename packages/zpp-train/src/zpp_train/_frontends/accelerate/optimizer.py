"""The optimizer that `Accelerator.prepare` returns.

Note [Partners]
A model that zpp takes whole has one step for all its optimizers, which are *partners*. Whichever
partner's `step()` comes first updates the whole model, and the others' calls only confirm it. So a
script may clear gradients or step a scheduler between those calls. The first partner holds the
state of the step.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer

from zpp_train._frontends.accelerate.arguments import WHOLE_MODELS
from zpp_train._frontends.accelerate.bindings import Binding
from zpp_train._frontends.accelerate.loss_scale import LossScale
from zpp_train._frontends.accelerate.replication import Replication
from zpp_train._frontends.schedulers import silence_order_warning
from zpp_train._runtime.optimizer import PreparedOptimizer


class ZppOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Wraps the script's own `optimizer`, by which Accelerate matches schedulers to optimizers."""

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
        # See Note [Partners]. `_unconfirmed_rates` are this optimizer's rates in a step that a
        # partner has taken, until this one's `step()` confirms it.
        self._partners: Sequence[ZppOptimizer] = ()
        self._unconfirmed_rates: list[float] | None = None

    @property
    def zpp_optimizer(self) -> PreparedOptimizer:
        """The optimizer that `zpp_train.prepare` returned."""
        return self._bound().optimizer

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        if self._unconfirmed_rates is not None:
            self._confirm()
            return
        if closure is not None:
            with torch.enable_grad():
                closure()
        self._first()._step()
        for partner in self._partners:
            partner._is_overflow = self._first()._is_overflow
            partner._unconfirmed_rates = None if partner is self else partner._rates()

    def synchronize(self) -> None:
        """With local steps, give all nodes the mean of their weights, and rank 0's buffers.

        All ranks call it, between steps. If the nodes agree already, it does nothing.
        """
        if not (binding := self._bound()).is_agreed:
            binding.adopt_edits()
            binding.compare_edits()
            binding.optimizer.synchronize()
            binding.accept_weights()
            self._replication.share_buffers()

    def set_batch_size(self, samples: int) -> None:
        """As `zpp_optimizer.set_batch_size`, for loaders that the accelerator has not prepared."""
        self.zpp_optimizer.set_batch_size(samples)

    def _step(self) -> None:
        binding = self._begin_step()
        try:
            # Hook only if needed: any step hook stops the update from overlapping with sending
            # weights.
            hook = self.optimizer.register_step_pre_hook(self._clamp) if self._clamps else None
            with hook or nullcontext():
                binding.optimizer.step()
        finally:
            self._has_begun, self._clamps = False, []
        binding.accept_weights()
        binding.compare_edits()
        has_overflowed = binding.optimizer.grad_norm == math.inf
        # Schedulers and scripts count steps by this flag. With local steps it stays False, since a
        # node overflows alone and must keep to the others' schedule.
        self._is_overflow: bool = has_overflowed and binding.prepared.outer is None
        if self._loss_scale is not None:
            self._loss_scale.update(has_overflowed=has_overflowed)
        self._replication.share_buffers(binding.prepared.together.everyone)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients and self._binding is not None:
            self._binding.zero_grad(set_to_none is not False)
            self._first()._has_begun, self._first()._clamps = False, []

    def state_dict(self) -> NoReturn:
        raise NotImplementedError(
            "the optimizer's state is sharded over the ranks; call accelerator.save_state() on all"
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise NotImplementedError(
            "the optimizer's state is sharded over the ranks; call accelerator.load_state() on all"
        )

    def _bind(self, binding: Binding, scaler: Any, partners: Sequence["ZppOptimizer"]) -> None:
        self._binding, self._partners = binding, partners if len(partners) > 1 else ()
        if binding.prepared.outer is not None:
            silence_order_warning(self.optimizer)
        if scaler is not None and self is self._first():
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

    def _first(self) -> "ZppOptimizer":
        return self._partners[0] if self._partners else self

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.param_groups]

    def _confirm(self) -> None:
        rates, self._unconfirmed_rates = self._unconfirmed_rates, None
        if rates != self._rates():
            raise RuntimeError(
                f"the rate of this {type(self.optimizer).__name__} was changed after another "
                f"optimizer's step() had updated the whole model; set all rates before the first"
            )

    def _check_confirmed(self) -> None:
        for partner in self._partners:
            if partner._unconfirmed_rates is not None:
                raise RuntimeError(
                    f"the step() of this model's {type(partner.optimizer).__name__} is missing. "
                    f"With {WHOLE_MODELS}, a model's optimizers all step together, after any "
                    f"clipping; to step them apart, use precision='fp32' and a stage below 3"
                )

    def _begin_step(self) -> Binding:
        self._check_confirmed()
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
        masters = (self._bound().trained[name].held for name in names)
        self._clamps += [(master, limit) for master in masters if master is not None]

    def _clamp(self, *_: object) -> None:
        for master, limit in self._clamps:
            if master.grad is not None:
                master.grad.clamp_(-limit, limit)
