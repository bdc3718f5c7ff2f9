"""The private torch names that this package relies on."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

foreach_copy = torch._foreach_copy_
foreach_multiply = torch._foreach_mul_
foreach_norm = torch._foreach_norm
flatten: Callable[[list[Tensor]], Tensor] = torch._utils._flatten_dense_tensors
without_subclasses = torch._C.DisableTorchFunctionSubclass


def edit_stamp(parameter: Tensor) -> tuple[int, int]:
    """Changes when the parameter is written in place or its memory is replaced."""
    return parameter._version, parameter.data_ptr()


def step_hooks(optimizer: Optimizer) -> list[object]:
    tables = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [hook for table in tables for hook in table.values()]


def holds_hooks(attribute: str) -> bool:
    """Whether this attribute of an optimizer is one of the base class's tables of hooks."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")
