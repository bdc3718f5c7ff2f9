"""Bringing the arguments of a forward, or of `generate`, to the model's dtype and device."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from zpp_train._base.torch_internals import map_tensors
from zpp_train._parameters.plan import Plan

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def convert_inputs(
    plan: Plan, device: torch.device, generating: Callable[[], AbstractContextManager[object]]
) -> None:
    """Hook the model and its units, and run each `generate` method inside `generating`.

    It is not FSDP2's mixed precision, which in torch 2.11 would cast codes and scales too.
    """
    dtype = None if plan.dtype == torch.float32 else plan.dtype
    for unit in plan.units if dtype else [plan.model]:
        hook = functools.partial(_converted, dtype, device if unit is plan.model else None)
        unit.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    convert = functools.partial(_converted, plan.dtype, device, plan.model)
    for module in plan.model.modules():
        if callable(getattr(type(module), "generate", None)):
            vars(module)["generate"] = _wrapped(module.generate, convert, generating)


def _converted(
    dtype: torch.dtype | None,
    device: torch.device | None,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Arguments:
    def convert(argument: object) -> object:
        """An argument in which no tensor changes is passed on as the very same object."""
        has_changed = False

        def each(tensor: Tensor) -> Tensor:
            nonlocal has_changed
            result = tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)
            has_changed |= result is not tensor
            return result

        result = map_tensors(each, argument)
        return result if has_changed else argument

    return tuple(map(convert, args)), {name: convert(value) for name, value in kwargs.items()}


def _wrapped(
    generate: Any,
    convert: Callable[[tuple[Any, ...], dict[str, Any]], _Arguments],
    generating: Callable[[], AbstractContextManager[object]],
) -> Callable[..., Any]:
    """`generate` may run parts of the model without ever calling the model itself."""
    # Hugging Face would keep the ranks in step with collectives of its own, which zpp never needs.
    has_option = "synced_gpus" in inspect.signature(generate).parameters
    defaults = {"synced_gpus": False} if has_option else {}

    @functools.wraps(generate)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = convert(args, kwargs)
        with generating():
            return generate(*args, **defaults | kwargs)

    return wrapped
