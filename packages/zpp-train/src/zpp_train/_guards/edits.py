"""Noticing changes to a prepared model that the masters would know nothing about."""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from zpp_optim._checks import parameters_of
from zpp_optim._inner import is_wrapped
from zpp_train._base.fingerprints import Fingerprints
from zpp_train._base.slots import Slot
from zpp_train._base.torch_internals import edit_stamp, gradient_hook_count, local, own_tensors
from zpp_train._guards.inspection import hook_is_refused


class EditGuard:
    """Raises when the model is changed behind zpp's back.

    `trained` has the slots of the parameters that have masters. `twins` returns a map from each
    gathered parameter to its shard.

    Build it, and call its methods, while no unit is gathered.
    """

    def __init__(
        self,
        model: nn.Module,
        trained: Collection[Slot],
        twins: Callable[[], Mapping[Tensor, Tensor]] = dict,
    ) -> None:
        self._model, self._trained, self._twins = model, trained, twins
        self.accept_model()
        model.register_forward_pre_hook(self._check_flags, prepend=True)
        self._open_slots: set[Slot] | None = None
        for module in model.modules():
            module.register_load_state_dict_pre_hook(self._check_load)
        _live_guards().add(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a prepared model cannot be copied or pickled; copy it before prepare(), or load "
            "zpp_train.full_state_dict into a plain one"
        )

    @property
    def is_open(self) -> bool:
        return self._open_slots is not None

    @contextmanager
    def opened(
        self, parameters: Collection[Tensor], slots: Mapping[Tensor, list[Slot]]
    ) -> Iterator[None]:
        """While `parameters` are gathered for editing."""
        self._open_slots = {slot for parameter in parameters for slot in slots[parameter]}
        try:
            yield
        finally:
            self._open_slots = None

    def accept_model(self) -> None:
        named = list(self._model.named_parameters())
        self._flags = [(name, p, p.requires_grad) for name, p in named]
        shards = ((name, p) for name, p in named if isinstance(p, DTensor))
        self._own_hooks = [(name, shard, gradient_hook_count(shard)) for name, shard in shards]
        trained = {own_tensors(module).get(name) for module, name in self._trained}
        self._names: dict[Tensor, str] = {
            p: n for n, p in named if p.requires_grad and p in trained
        }
        self._stamps = {parameter: edit_stamp(parameter) for parameter in self._names}
        self._fingerprints = Fingerprints({name: local(p) for p, name in self._names.items()})

    def accept_weights(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Accept what zpp itself has written to these trained parameters, by default all."""
        parameters = list(self._names if parameters is None else parameters)
        self._stamps.update((parameter, edit_stamp(parameter)) for parameter in parameters)
        self._fingerprints.accept(self._names[parameter] for parameter in parameters)

    def first_edited(self) -> str | None:
        """The name of the first edited parameter. Checksums catch writes through `.data`."""
        current, changed = set(self._model.parameters()), self._fingerprints.changed()
        for parameter, name in self._names.items():
            is_same = parameter in current and name not in changed
            if not is_same or edit_stamp(parameter).is_after(self._stamps[parameter]):
                return name
        return None

    def check_weights(self) -> None:
        if name := self.first_edited():
            raise RuntimeError(changed_after_prepare(name))

    def check_structure(self) -> None:
        """Raise if a trained parameter was replaced or has other memory. Its values may differ."""
        current = set(self._model.parameters())
        for parameter, name in self._names.items():
            is_moved = edit_stamp(parameter).address != self._stamps[parameter].address
            if is_moved or parameter not in current:
                raise RuntimeError(changed_after_prepare(name))

    def check_freezing(self) -> None:
        """Raise if a parameter was edited or unfrozen. Freezing is allowed."""
        self.check_weights()
        for name, parameter, requires_grad in self._flags:
            if parameter.requires_grad and not requires_grad:
                raise ValueError(
                    f"{name} was unfrozen after prepare(), so it has no master weights"
                )

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Refuse any optimizer but zpp's, as it would update each rank's weights on their own."""
        if is_wrapped(optimizer) or self.is_open:
            return
        twins = self._twins()
        held = {twins.get(p, p) for p in parameters_of(optimizer.param_groups)}
        if name := next((name for name, p, flag in self._flags if flag and p in held), None):
            raise RuntimeError(
                f"this {type(optimizer).__name__} holds {name}, of a prepared model; give all "
                f"of its optimizers to prepare(), and step the one that prepare() returned"
            )

    def _check_flags(self, *_: object) -> None:
        if not torch.is_grad_enabled():
            return
        for name, shard, count in self._own_hooks:
            if gradient_hook_count(shard) > count:
                raise ValueError(hook_is_refused(name))
        if not any(parameter.requires_grad for _, parameter, _ in self._flags):
            return  # A loss only passes through the model, as through a GAN's critic.
        for name, parameter, requires_grad in self._flags:
            if parameter.requires_grad != requires_grad:
                raise RuntimeError(
                    f"requires_grad of {name} was changed after prepare(); "
                    f"unfreeze and choose adapters before it, and after freezing call "
                    f"zpp_train.quantize_frozen. Only a whole model can be frozen for a while"
                )

    def _check_load(self, module: nn.Module, *_: object) -> None:
        slots = [
            (module, name) for name, t in own_tensors(module).items() if isinstance(t, nn.Parameter)
        ]
        if self._open_slots is None or not self._open_slots.issuperset(slots):
            raise RuntimeError(
                "load_state_dict() after prepare() would not reach the master weights; load "
                "before it, inside `with zpp_train.gathered(model, optimizer):`, or with "
                "zpp_train.load"
            )


@functools.cache
def _live_guards() -> "weakref.WeakSet[EditGuard]":
    """The set of all guards. A global hook has each check every optimizer before its `step`."""
    guards = weakref.WeakSet[EditGuard]()

    def check(optimizer: Optimizer, *_: object) -> None:
        for guard in guards:
            guard.check_optimizer(optimizer)

    register_optimizer_step_pre_hook(check)
    return guards


def changed_after_prepare(name: str) -> str:
    return (
        f"{name} was changed after prepare(), and that change would be lost; cast and move weights "
        f"before prepare(), and edit them there or inside zpp_train.gathered(model, optimizer)"
    )
