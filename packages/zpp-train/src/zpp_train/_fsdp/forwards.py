"""The ways into a sharded model: calling it, calling one of its modules, and `generate`."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method

from zpp_train._base.hooks import never_compiled
from zpp_train._base.torch_internals import is_in_backward
from zpp_train._fsdp.calls import Calls
from zpp_train._fsdp.unit import Unit
from zpp_train._fsdp.wholes import Whole
from zpp_train._guards.edits import EditGuard
from zpp_train._parameters.votes import Kind

_SHARD_IN_FORWARD = (
    "in stage 3 a unit's parameters are whole only while that unit is called, and elsewhere they "
    "are shards. Give prepare() units= that hold all that their forward uses, or choose "
    "Config(stage=2)"
)


class Host(Protocol):
    edits: EditGuard

    def before_forward(self) -> None: ...

    def before_gather(self, unit: Unit) -> None: ...

    def after_forward(self, point: Kind | None) -> None:
        """Wait for the other ranks at `point`, which is None if this forward gathered nothing."""


class Forwards:
    """Keeps the model's own unit, the last of `units`, gathered while any of its code runs."""

    def __init__(self, units: Sequence[Unit], calls: Calls, host: Host) -> None:
        self._root, self._calls, self._host = units[-1], calls, host
        model, blocks = self._root.module, {unit.module for unit in units[:-1]}
        self._run_root_hooks = _hooks_alone(model)
        self._outermost: nn.Module | None = None
        self._was_gathered = self._is_generating = False
        inner = {m for block in blocks for m in block.modules() if m is not block}
        parts = [m for m in model.modules() if m not in inner and any(True for _ in m.parameters())]
        self._has_blocks = {part for part in parts if not blocks.isdisjoint(part.modules())}
        for module in parts:
            module.register_forward_pre_hook(self._before, prepend=True)
            module.register_forward_hook(self._after)
            module.register_forward_hook(self._finally, always_call=True)

    def forget(self) -> None:
        """Forget the running forward, since Ctrl-C ends one without calling its hooks."""
        self._outermost = None

    @contextmanager
    def generating(self) -> Iterator[None]:
        if self._is_generating:  # A wrapper's generate has called its model's.
            yield
            return
        self._host.before_forward()
        was_gathered = self._root.is_gathered
        self._gather_root()
        self._is_generating = True
        try:
            yield
        finally:
            self._is_generating = False
            if not was_gathered:
                self._root.release()
        self._host.after_forward(Kind.END_GENERATE)

    # In nested module calls, these three hooks skip their uncompiled work, and so break no graph.

    def _before(self, module: nn.Module, *_: object) -> None:
        if self._outermost is None:
            self._begin(module)

    def _after(self, module: nn.Module, *_: object) -> None:
        if self._outermost is module:
            self._end(module)

    def _finally(self, module: nn.Module, *_: object) -> None:
        if self._outermost is module:
            self._close(module)

    @never_compiled
    def _begin(self, module: nn.Module) -> None:
        is_model, self._was_gathered = module is self._root.module, self._root.is_gathered
        is_recomputed = is_in_backward() and (self._was_gathered or not self._root.members)
        if not is_model and (self._is_generating or is_recomputed or self._host.edits.is_open):
            return
        self._host.before_forward()
        if not is_model:
            self._gather_root()
            self._calls.begin(self._root)
        self._outermost = module

    @never_compiled
    def _end(self, module: nn.Module) -> None:
        is_model = module is self._root.module
        has_gathered = is_model or module in self._has_blocks or not self._was_gathered
        self._close(module)
        self._host.after_forward(Kind.END_FORWARD if has_gathered else None)
        # With no backward to come, free the root now: a later edit of a parameter would otherwise
        # go to the gathered copy, and be lost with it.
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        if not (trains or self._was_gathered or self._is_generating):
            self._root.release()

    @never_compiled
    def _close(self, module: nn.Module) -> None:
        self._outermost = None
        if module is not self._root.module:
            self._calls.end(self._root)
        if (error := sys.exception()) and "mixed torch.Tensor and DTensor" in str(error):
            error.args = (f"{_SHARD_IN_FORWARD}. torch says: {error}",)

    def _gather_root(self) -> None:
        if not self._root.is_gathered:
            self._host.before_gather(self._root)
            self._root.mark(Whole)
            self._root.check_gathered(flags=False)
            with torch.inference_mode(False), torch.no_grad():
                self._run_root_hooks()
            self._root.follow_gather()


def _hooks_alone(model: nn.Module) -> Callable[[], Any]:
    """Return a function that runs FSDP2's forward hooks of `model`, without the forward itself."""
    vars(model)["zpp_nothing"] = lambda _: None
    register_fsdp_forward_method(model, "zpp_nothing")
    # On GPUs, the hooks of torch 2.11 fail on a call without arguments.
    return functools.partial(vars(model).pop("zpp_nothing"), None)
