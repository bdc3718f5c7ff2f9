"""The private torch names that this package relies on."""

from collections.abc import Iterable

import torch
from torch import Tensor


def norms_in_float64(tensors: list[Tensor]) -> Iterable[Tensor]:
    return torch._foreach_norm(tensors, 2, dtype=torch.float64)


def multiply(tensors: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def step_pre_hooks(optimizer: torch.optim.Optimizer) -> Iterable[object]:
    return optimizer._optimizer_step_pre_hooks.values()


def holds_hooks(attribute: str) -> bool:
    """Whether this attribute of an optimizer is one of the base class's tables of hooks."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")
