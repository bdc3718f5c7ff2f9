"""Tensors that raise when used, for code that would otherwise do nothing.

Above stage 0, gradients wait for the step in the exchange's buffers. With `.grad` left as None,
torch's `clip_grad_norm_` would silently clip nothing, and `model.zero_grad()` would leave no trace.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from torch import Tensor, nn

from zpp_optim._guards import absent_gradient
from zpp_train._base.hooks import weakly

REPLACED = (
    "this parameter was replaced by prepare() or quantize_frozen(); take parameters from the model "
    "afterwards"
)


class Retired(nn.Parameter):
    """What a parameter becomes once another has replaced it and taken its values."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(REPLACED)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a parameter that zpp has replaced>"


class Placeholders:
    """Placeholders for `.grad` of `parameters`, each removed just before a gradient arrives."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._made = {parameter: absent_gradient(parameter) for parameter in self._parameters}
        self._standing: set[Tensor] = set()
        self._hooks = [
            parameter.register_hook(weakly(self._make_way, position))
            for position, parameter in enumerate(self._parameters)
        ]

    def __bool__(self) -> bool:
        return bool(self._standing)

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._standing

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._standing)

    def stand_for(self, parameters: Iterable[Tensor]) -> None:
        """Put a placeholder in each `.grad` that is None, unless the user has reset it to None."""
        for parameter in parameters:
            if parameter not in self._standing and parameter.grad is None:
                self.leave_in(parameter)

    def leave_in(self, parameter: Tensor) -> None:
        parameter.grad = self._made[parameter]
        self._standing.add(parameter)

    def check(self) -> None:
        for parameter in self._standing:
            self._check(parameter)

    def withdraw(self) -> None:
        while self._standing:
            self._standing.pop().grad = None

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _make_way(self, position: int, gradient: Tensor) -> None:
        if (parameter := self._parameters[position]) in self._standing:
            self._check(parameter)
            self._standing.remove(parameter)
            parameter.grad = None

    def _check(self, parameter: Tensor) -> None:
        if parameter.grad is not self._made[parameter]:
            raise RuntimeError(
                "a .grad was reset or replaced between backward and step, but zpp still holds that "
                "gradient. Discard all gradients with model.zero_grad() or optimizer.zero_grad(); "
                "to change single ones, choose Config(stage=0)"
            )


def are_all_reset(*groups: Placeholders) -> bool:
    standing = [parameter for group in groups for parameter in group]
    return bool(standing) and all(parameter.grad is None for parameter in standing)
