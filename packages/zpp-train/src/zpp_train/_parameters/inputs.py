"""Bringing the model's arguments to its device and dtype. Those of its blocks are left alone.

FSDP2's mixed precision is not used for this, since in torch 2.11 it would also cast the codes and
scales of frozen weights.
"""

import copy
import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from zpp_quant import FrozenLayer
from zpp_train._parameters.plan import Plan

_logger = logging.getLogger("zpp")
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# These raise if their input has another dtype than their weights.
_STRICT_LAYERS = (
    *(nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.PReLU, nn.MultiheadAttention),
    *(nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell),
)


def convert_inputs(
    plan: Plan, device: torch.device, generating: Callable[[], AbstractContextManager[object]]
) -> None:
    """Hook the model, and run each `generate` method inside `generating`."""
    dtype = None if plan.dtype == torch.float32 else plan.dtype
    running: list[_Conversion] = []
    is_first = dtype is not None

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        nonlocal is_first
        running.append(_Conversion(args, kwargs, device, dtype))
        if not torch.compiler.is_compiling() and is_first:
            # Check only once, since reading values makes the host wait for the GPU.
            is_first = False
            running[-1].warn_of_large_values((args, kwargs))
        return running[-1].arguments

    def after(*_: object) -> None:
        if running:
            running.pop().write_back()

    plan.model.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
    plan.model.register_forward_hook(after, always_call=True)
    convert = functools.partial(_Conversion, device=device, dtype=plan.dtype)
    for module in plan.model.modules():
        if dtype is not None and _is_strict(module):
            module.register_forward_pre_hook(functools.partial(_narrowed, dtype))
        if callable(getattr(type(module), "generate", None)):
            vars(module)["generate"] = _wrapped(module.generate, convert, generating)


class _Conversion:
    """One call's arguments. A container in which no tensor changes stays the very same object."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> None:
        # If any argument already has `dtype`, the caller has cast deliberately, so cast nothing.
        has_chosen = dtype is not None and any(t.dtype == dtype for t in _tensors((args, kwargs)))
        self._device, self._dtype = device, None if has_chosen else dtype
        self._copies: list[tuple[Any, Any, dict[Any, Any]]] = []
        self.arguments: _Arguments = (
            tuple(self._converted(value) for value in args),
            {name: self._converted(value) for name, value in kwargs.items()},
        )

    def warn_of_large_values(self, given: _Arguments) -> None:
        """Warn if the cast moves a value by over 0.5, which would spoil time steps or positions."""
        if (dtype := self._dtype) is None:
            return
        floats = (t.detach() for t in _tensors(given) if t.is_floating_point() and t.dim() < 3)
        errors = ((t.to(dtype) - t).nan_to_num(posinf=0, neginf=0) for t in floats)
        if any((error.abs() > 0.5).any() for error in errors):
            _logger.warning(
                "the cast to %s has moved values of the model's arguments by more than 0.5; to "
                "keep the others as they are, cast the data yourself",
                dtype,
            )

    def write_back(self) -> None:
        """Give the caller's containers what the model has done to their copies."""
        for original, copied, given in self._copies:
            before, after = _items(original), _items(copied)
            kept = {key for key in given if key in after and after[key] is given[key]}
            if not len(kept) == len(given) == len(after):
                _assign(original, {k: before[k] if k in kept else v for k, v in after.items()})

    def _converted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self._device, self._dtype if value.is_floating_point() else None)
        if isinstance(value, PackedSequence):  # Its batch sizes stay on the host.
            return value.to(self._converted(value.data[:0]))
        before = _items(value)
        after = {key: self._converted(item) for key, item in before.items()}
        if all(after[key] is item for key, item in before.items()):
            return value
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(after.values())
        _assign(copied := copy.copy(value), after)
        self._copies.append((value, copied, after))
        return copied


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _assign(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, dict):
        for key in container.keys() - items.keys():
            del container[key]
        for key, item in items.items():
            container[key] = item
    else:
        for key, item in items.items():
            object.__setattr__(container, key, item)  # The dataclass may be frozen.


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    else:
        for item in _items(value).values():
            yield from _tensors(item)


def _is_strict(module: nn.Module) -> bool:
    """A subclass with a forward of its own may want its input in fp32."""
    kind = type(module)
    is_known = any(kind.forward is layer.forward for layer in _STRICT_LAYERS)
    is_known |= kind.__name__ == "Conv1D"  # Hugging Face's
    is_known |= isinstance(module, FrozenLayer) and isinstance(module, nn.Linear | nn.Embedding)
    return is_known and next(module.parameters(recurse=False), None) is not None


def _narrowed(dtype: torch.dtype, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Cast a layer's fp32 and fp64 inputs to `dtype`, so that a model written for fp32 runs."""
    return tuple(
        x.to(dtype)
        if isinstance(x, Tensor)
        and x.dtype in (torch.float32, torch.float64)
        and x.dtype != next(layer.parameters()).dtype  # The model may have cast the layer.
        and not torch.is_autocast_enabled(x.device.type)
        else x
        for x in args
    )


def _wrapped(
    generate: Any,
    convert: Callable[[tuple[Any, ...], dict[str, Any]], _Conversion],
    generating: Callable[[], AbstractContextManager[object]],
) -> Callable[..., Any]:
    """Wrap `generate`, which may run parts of the model without ever calling the model itself."""
    has_option = "synced_gpus" in inspect.signature(generate).parameters

    @functools.wraps(generate)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        conversion = convert(args, kwargs)
        args, kwargs = conversion.arguments
        # Hugging Face would keep the ranks in step with collectives of its own. zpp needs none, and
        # a rank that waited in one could not serve the others.
        if has_option or "synced_gpus" in kwargs:
            kwargs["synced_gpus"] = False
        with generating():
            result = generate(*args, **kwargs)
        conversion.write_back()
        return result

    return wrapped
