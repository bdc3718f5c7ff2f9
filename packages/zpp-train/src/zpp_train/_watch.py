"""Noticing changes to a prepared model that the masters would know nothing about."""

from typing import NoReturn

import torch
from torch import Tensor, nn

from zpp_train._inspection import refuse_gradient_hooks
from zpp_train._torch_internals import edit_stamp


class Watch:
    """Build it, and call its methods, while the model is sharded."""

    def __init__(self, model: nn.Module, trained: set[str]) -> None:
        self._model, self._trained = model, trained
        self.accept_model()
        model.register_forward_pre_hook(self._check_flags, prepend=True)
        for module in model.modules():
            module.register_load_state_dict_pre_hook(_refuse_load)

    def accept_model(self) -> None:
        self._flags = [(name, p, p.requires_grad) for name, p in self._model.named_parameters()]
        self._watched: dict[str, Tensor] = {
            name: parameter
            for name, parameter, requires_grad in self._flags
            if requires_grad and name in self._trained
        }
        self.accept_weights()

    def accept_weights(self) -> None:
        self._stamps = {name: edit_stamp(p) for name, p in self._watched.items()}

    def check_weights(self) -> None:
        current = dict(self._model.named_parameters())
        for name, stamp in self._stamps.items():
            if name not in current or edit_stamp(current[name]) != stamp:
                raise RuntimeError(
                    f"{name} was changed after prepare(), and that change would be lost; "
                    f"initialize, load, cast and move weights before prepare()"
                )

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


def _refuse_load(*_: object) -> NoReturn:
    raise RuntimeError(
        "load_state_dict() after prepare() would not reach the master weights; load before it"
    )
