"""Clipping the gradients of any parameters that a script names, through their optimizers."""

import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from zpp_optim._guards import take
from zpp_train._frontends.accelerate.optimizer import ZppOptimizer

# The same small constant as torch.nn.utils.clip_grad_norm_.
_EPSILON = 1e-6


def clip_norm(
    optimizers: Sequence[ZppOptimizer], parameters: Sequence[Tensor], max_norm: float
) -> Tensor:
    chosen = _by_optimizer(optimizers, parameters)
    for optimizer, names in chosen.items():
        for name, entry in optimizer._bound().trained.items():
            if name not in names and entry.parameter.grad is not None:
                raise ValueError(
                    f"clip_grad_norm_() leaves out {name}, but zpp clips all gradients of an "
                    f"optimizer together; pass them all, or train that part with its own optimizer"
                )
    if len(chosen) == 1:
        return next(iter(chosen))._clip_norm(max_norm)
    norms = [optimizer._clip_norm(math.inf) for optimizer in chosen]
    total = torch.stack(norms).norm() if norms else torch.zeros(())
    if (factor := max_norm / (total.item() + _EPSILON)) < 1:
        for optimizer, norm in zip(chosen, norms, strict=True):
            if norm.isfinite():  # An optimizer whose norm is not finite skips its step anyway.
                optimizer._clip_norm(max(factor * (norm.item() + _EPSILON), sys.float_info.min))
    return total


def clip_values(
    optimizers: Sequence[ZppOptimizer], parameters: Sequence[Tensor], limit: float
) -> None:
    for optimizer, names in _by_optimizer(optimizers, parameters).items():
        optimizer._clip_values(names, limit)


def with_own_gradients(
    optimizers: Sequence[ZppOptimizer], parameters: Sequence[Tensor]
) -> list[Tensor]:
    """Those of `parameters` with a local gradient, to clip before a step's last micro-batch.

    Under DDP too, clipping at that point sees only this rank's gradients.
    """
    found = []
    for optimizer, names in _by_optimizer(optimizers, parameters).items():
        binding = optimizer._bound()
        if binding.prepared.config.stage or binding.prepared.config.precision == "fp16":
            raise RuntimeError(
                "this micro-batch is not the step's last, and its gradients cannot be clipped; "
                "clip under `if accelerator.sync_gradients:`"
            )
        found += [entry.parameter for name, entry in binding.trained.items() if name in names]
    return [parameter for parameter in found if take(parameter) is not None]


def _by_optimizer(
    optimizers: Sequence[ZppOptimizer], parameters: Sequence[Tensor]
) -> dict[ZppOptimizer, set[str]]:
    """For each optimizer, the names of the `parameters` that it trains."""
    chosen, rest = {}, set(parameters)
    for optimizer in optimizers:
        binding = optimizer._bound()
        own = {p: name for p, name in binding.names().items() if name in binding.trained}
        if found := rest & own.keys():
            chosen[optimizer] = {own[parameter] for parameter in found}
            rest -= found
    for parameter in parameters:
        if parameter in rest and parameter.grad is not None:
            raise ValueError(
                f"a parameter of shape {tuple(parameter.shape)} has a gradient, but no prepared "
                f"optimizer trains it; freeze it, or leave it out of the clipping"
            )
    return chosen
