"""Noticing changes to a prepared model that the masters would know nothing about."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zpp_train._base.fingerprints import bits_of, sums_of
from zpp_train._base.slots import Slot
from zpp_train._base.torch_internals import edit_stamp, local, own_tensors
from zpp_train._guards.inspection import refuse_gradient_hooks


class EditGuard:
    """Build it, and call its methods, while the model is sharded."""

    def __init__(self, model: nn.Module, trained: set[str]) -> None:
        self._model, self._trained = model, trained
        self.accept_model()
        model.register_forward_pre_hook(self._check_flags, prepend=True)
        self._open_slots: set[Slot] | None = None
        for module in model.modules():
            module.register_load_state_dict_pre_hook(self._check_load)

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
        self._flags = [(name, p, p.requires_grad) for name, p in self._model.named_parameters()]
        self._watched: dict[str, Tensor] = {
            name: parameter
            for name, parameter, requires_grad in self._flags
            if requires_grad and name in self._trained
        }
        self._bits = {name: bits_of(local(p)) for name, p in self._watched.items()}
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._sums: dict[str, int] = {}
        self.accept_weights()

    @property
    def shards(self) -> dict[str, Tensor]:
        """The trained parameters that are sharded."""
        return {name: p for name, p in self._watched.items() if isinstance(p, DTensor)}

    def accept_weights(self, *, sharded: bool | None = None) -> None:
        """All of them, or only those that are `sharded` or not."""
        names = [n for n, p in self._watched.items() if sharded in (None, isinstance(p, DTensor))]
        self._stamps.update((name, edit_stamp(self._watched[name])) for name in names)
        self._sums.update(zip(names, sums_of([self._bits[n] for n in names]), strict=True))

    def first_edited(self) -> str | None:
        """A write through `.data` leaves no trace but in the values."""
        current = dict(self._model.named_parameters())
        sums = sums_of(list(self._bits.values()))
        for (name, stamp), now in zip(self._stamps.items(), sums, strict=True):
            if name not in current or edit_stamp(current[name]) != stamp or self._sums[name] != now:
                return name
        return None

    def check_weights(self) -> None:
        if name := self.first_edited():
            raise RuntimeError(changed_after_prepare(name))

    def check_structure(self) -> None:
        """Values may have changed, but each parameter is still the tensor that FSDP2 reads."""
        current = dict(self._model.named_parameters())
        for name, stamp in self._stamps.items():
            if name not in current or edit_stamp(current[name])[-1] != stamp[-1]:
                raise RuntimeError(changed_after_prepare(name))

    def check_freezing(self) -> None:
        """Nothing has changed, except that parameters may have been frozen."""
        self.check_weights()
        for name, parameter, requires_grad in self._flags:
            if parameter.requires_grad and not requires_grad:
                raise ValueError(
                    f"{name} was unfrozen after prepare(), so it has no master weights"
                )

    def _check_flags(self, *_: object) -> None:
        if not torch.is_grad_enabled():
            return
        for name, parameter, requires_grad in self._flags:
            refuse_gradient_hooks(name, parameter)
            if parameter.requires_grad != requires_grad:
                raise RuntimeError(
                    f"requires_grad of {name} was changed after prepare(); "
                    f"unfreeze and choose adapters before it, and after freezing call "
                    f"zpp_train.quantize_frozen"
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


def changed_after_prepare(name: str) -> str:
    return (
        f"{name} was changed after prepare(), and that change would be lost; cast and move weights "
        f"before prepare(), and edit them there or inside zpp_train.gathered(model, optimizer)"
    )
