"""Noticing changes to a prepared model that the masters would know nothing about."""

from typing import NoReturn

import torch
from torch import Tensor, nn

from zpp_train._inspection import refuse_gradient_hooks
from zpp_train._torch_internals import edit_stamp


class Watch:
    """Build it, and call its methods, while the model is sharded."""

    def __init__(self, model: nn.Module, trained: set[str]) -> None:
        self._model = model
        self._flags = [(name, p, p.requires_grad) for name, p in model.named_parameters()]
        self._trained: dict[str, Tensor] = {n: p for n, p, _ in self._flags if n in trained}
        self.accept_weights()
        model.register_forward_pre_hook(self._check_flags, prepend=True)
        for module in model.modules():
            module.register_load_state_dict_pre_hook(_refuse_load)

    def accept_weights(self) -> None:
        self._stamps = {name: edit_stamp(p) for name, p in self._trained.items()}

    def check_weights(self) -> None:
        current = dict(self._model.named_parameters())
        for name, stamp in self._stamps.items():
            if name not in current or edit_stamp(current[name]) != stamp:
                raise RuntimeError(
                    f"{name} was changed after prepare(), and the next update would undo that; "
                    f"initialize, load, cast and move weights before prepare()"
                )

    def _check_flags(self, *_: object) -> None:
        if not torch.is_grad_enabled():
            return
        for name, parameter, requires_grad in self._flags:
            refuse_gradient_hooks(name, parameter)
            if parameter.requires_grad != requires_grad:
                raise RuntimeError(
                    f"requires_grad of {name} was changed after prepare(); "
                    f"freeze and unfreeze parameters before it"
                )


def _refuse_load(*_: object) -> NoReturn:
    raise RuntimeError(
        "load_state_dict() after prepare() would not reach the master weights; load before it"
    )
