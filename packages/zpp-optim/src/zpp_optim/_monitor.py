"""Noticing what happens to the model's parameters between the optimizer's own calls."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from zpp_optim._guards import Absent, mark
from zpp_optim._running import running
from zpp_optim._torch_internals import suspended, versions

UNFROZEN = (
    "a parameter that was frozen when the optimizer was wrapped has a gradient; set requires_grad "
    "before wrapping, or leave that parameter out until you call add_param_group"
)


class ParameterMonitor:
    """Watches parameters for new gradients and for edits.

    `guarded` makes clipping `.grad` raise, for when it is not yet the step's gradient. A gradient
    from outside `backward` is *misscaled*, unless it was scaled by `static_scale`.
    """

    def __init__(self, static_scale: float | None, *, guarded: bool) -> None:
        self._static_scale = static_scale
        self.parameters: list[Tensor] = []
        self.trained: list[int] = []
        self._frozen: list[Tensor] = []
        self._guarded = guarded
        self._hooks: list[RemovableHandle] = []
        self._kinds: list[object] = []
        self._versions: list[int] = []
        self._addresses: list[int] = []
        self._on_gradient: Callable[[int], None] | None = None
        self._misscaled: set[int] = set()
        self._had_misscaled = False

    def add(self, parameters: Sequence[Tensor]) -> None:
        for index, parameter in enumerate(parameters, len(self.parameters)):
            self.parameters.append(parameter)
            self._kinds.append(_kind(parameter))
            if not parameter.requires_grad:
                self._frozen.append(parameter)
                continue
            self.trained.append(index)
            if parameter.grad is not None and self._static_scale != 1:
                self._misscaled.add(index)
            register = parameter.register_post_accumulate_grad_hook
            self._hooks.append(hook_weakly(register, self._notice, index))
        self._versions += versions(list(parameters))
        self._addresses += map(Tensor.data_ptr, parameters)

    @contextmanager
    def backward(self, on_gradient: Callable[[int], None] | None = None) -> Iterator[None]:
        """Gradients that arrive meanwhile come from `optimizer.backward`."""
        self._had_misscaled = self.has_misscaled()
        self._misscaled.clear()
        self._on_gradient = on_gradient
        try:
            with suspended([] if on_gradient else self._hooks):
                yield
        finally:
            self._on_gradient = None
            for parameter in self.parameters if self._guarded else ():
                mark(parameter.grad)

    def has_misscaled(self) -> bool:
        """Whether any gradient is misscaled. One that `model.zero_grad()` discarded is not."""
        gradients = (self.parameters[index].grad for index in self._misscaled)
        return self._had_misscaled or any(_has_values(g) for g in gradients)

    def has_unfrozen(self) -> bool:
        return any(p.grad is not None and p.requires_grad for p in self._frozen)

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        self._misscaled.clear()
        self._had_misscaled = False

    def edited(self) -> list[int]:
        """The trained parameters that have been written to since the last call or `accept`."""
        now = versions(self.parameters), list(map(Tensor.data_ptr, self.parameters))
        if now == (before := (self._versions, self._addresses)):
            return []
        found = [i for i in self.trained if (now[0][i], now[1][i]) != (before[0][i], before[1][i])]
        for index in found:
            if (kind := _kind(self.parameters[index])) != self._kinds[index]:
                raise RuntimeError(
                    f"a parameter was {self._kinds[index]} when the optimizer was wrapped, and is "
                    f"now {kind}; cast and move the model before wrapping"
                )
        self._versions, self._addresses = now
        return found

    def accept(self) -> None:
        self._versions = versions(self.parameters)

    def _notice(self, index: int) -> None:
        if self._on_gradient is not None:
            self._on_gradient(index)
            return
        if running.scale != self._static_scale:
            self._misscaled.add(index)
        if self._guarded:
            mark(self.parameters[index].grad)


def adopt(master: Tensor, weights: Tensor) -> None:
    """Copy edited `weights` into `master`. Unchanged elements keep the master's precision."""
    master.copy_(torch.where(master.to(weights.dtype) == weights, master, weights))


def hook_weakly(
    register: Callable[[Any], Any], method: Callable[[int], None], index: int
) -> RemovableHandle:
    """Register `method(index)` as a hook that holds its object weakly, and is removed with it."""
    reference = weakref.WeakMethod(method)
    handle: RemovableHandle = register(functools.partial(_call, reference, index))
    weakref.finalize(method.__self__, handle.remove)  # type: ignore[attr-defined]
    return handle


def _call(reference: Callable[[], Any], index: int, _: Tensor) -> None:
    if (method := reference()) is not None:
        method(index)


def _has_values(gradient: Tensor | None) -> bool:
    if gradient is None or type(gradient) is Absent:
        return False
    return gradient.is_sparse or bool(gradient.any())


def _kind(parameter: Tensor) -> str:
    shape, strides = tuple(parameter.shape), parameter.stride()
    return f"{parameter.dtype} {shape} with strides {strides} on {parameter.device}"
