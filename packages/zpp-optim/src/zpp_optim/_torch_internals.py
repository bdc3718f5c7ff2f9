"""The private torch names that this package relies on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

foreach_copy = torch._foreach_copy_
foreach_multiply = torch._foreach_mul_
foreach_norm = torch._foreach_norm
flatten: Callable[[list[Tensor]], Tensor] = torch._utils._flatten_dense_tensors
leaves = tree_leaves
without_subclasses = torch._C.DisableTorchFunctionSubclass


class Watching(TorchDispatchMode):
    """`note` gets the tensors that each operation reads and returns. A collective raises."""

    def __init__(self, note: Callable[[list[Tensor], list[Tensor]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("it sends messages itself; take its class for a single device")
        result = func(*args, **kwargs or {})
        sides = leaves((args, kwargs)), leaves(result)
        self._note(*([each for each in side if isinstance(each, Tensor)] for side in sides))
        return result


def by_device_and_dtype(tensors: list[Tensor]) -> list[list[Tensor]]:
    groups: Any = torch._C._group_tensors_by_device_and_dtype([tensors], False) if tensors else {}  # type: ignore[list-item]
    return [alike for (alike,), _ in groups.values()]


def versions(tensors: list[Tensor]) -> list[int]:
    """Each tensor's count of writes in place."""
    return [tensor._version for tensor in tensors]


@contextmanager
def suspended(handles: list[RemovableHandle]) -> Iterator[None]:
    """Remove the hooks for the block. That is much cheaper than idle calls, or registering anew."""
    tables: list[Any] = [handle.hooks_dict_ref() for handle in handles]
    hooks = [table.pop(handle.id) for table, handle in zip(tables, handles, strict=True)]
    try:
        yield
    finally:
        for table, handle, hook in zip(tables, handles, hooks, strict=True):
            table[handle.id] = hook


def passes_through_fp16(loss: Tensor) -> bool:
    """Whether the backward of `loss` has an fp16 gradient anywhere."""
    pending: list[Any] = [loss.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if any(each.dtype == torch.float16 for each in node._input_metadata):
                return True
            # A node that Python has seen frees its children recursively, which overflows the C
            # stack in a long graph. Through a dict, Python frees them at a bounded depth.
            node.metadata["zpp_children"] = children = node.next_functions
            pending.extend(child for child, _ in children)
    return False


def epoch_of(scheduler: object) -> int | None:
    """The scheduler's `last_epoch`. A `ChainedScheduler` has none, so its members are asked."""
    for each in (scheduler, *getattr(scheduler, "_schedulers", ())):
        if (epoch := getattr(each, "last_epoch", None)) is not None:
            return int(epoch)
    return None


def step_hooks(optimizer: Optimizer) -> list[object]:
    tables = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [hook for table in tables for hook in table.values()]


def holds_hooks(attribute: str) -> bool:
    """Whether this attribute of an optimizer is one of the base class's tables of hooks."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")
