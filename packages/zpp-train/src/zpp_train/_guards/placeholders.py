"""Tensors that raise when used, for code that would otherwise do nothing.

Gradients wait for the step in the exchange's buffers. With `.grad` left as None,
`clip_grad_norm_` would clip nothing and `model.zero_grad()` would discard nothing, both silently.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn


class Retired(nn.Parameter):
    """What a parameter becomes once sharding has replaced it and taken its values."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "this parameter was replaced by prepare(); take parameters from the model afterwards"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a parameter that prepare() replaced>"


class Placeholder(Tensor):
    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "zpp keeps gradients outside .grad until the step; clip them with "
            "Config.max_grad_norm, read their norm in optimizer.grad_norm, and discard them with "
            "optimizer.zero_grad()"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that zpp holds>"


class Placeholders:
    """Stands in `.grad` of each parameter whose gradient has been taken."""

    def __init__(self) -> None:
        self._made: dict[Tensor, Tensor] = {}
        self._standing: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._standing)

    def leave_in(self, parameter: Tensor) -> None:
        if parameter not in self._made:
            zero = torch.zeros((), dtype=parameter.dtype, device=parameter.device)
            self._made[parameter] = zero.expand(parameter.shape).as_subclass(Placeholder)
        parameter.grad = self._made[parameter]
        self._standing.append(parameter)

    def withdraw(self, *, check: bool = True) -> None:
        if check and any(p.grad is not self._made[p] for p in self._standing):
            raise RuntimeError(
                "a .grad was reset between backward and step, as by model.zero_grad(), but zpp "
                "still holds that gradient; discard gradients with optimizer.zero_grad()"
            )
        for parameter in self._standing:
            parameter.grad = None
        self._standing.clear()
