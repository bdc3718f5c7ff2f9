"""How gradients reach the masters, and how the masters reach the model."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Transport(Protocol):
    """Every sequence has one entry for each of the optimizer's parameters, group after group."""

    @property
    def masters(self) -> Sequence[Tensor]:
        """This rank's part of each parameter, flat and in fp32. A part may be empty."""

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of `loss` to those gathered so far."""

    def reduce(self) -> Sequence[Tensor | None]:
        """Each master's gradient, which the caller may change; None where no rank has one."""

    def sum(self, value: Tensor) -> float:
        """The sum of a float64 scalar over the ranks that hold masters, the same on each."""

    def publish(self) -> None:
        """Bring the model's weights up to date with the masters."""

    def clear(self) -> None:
        """Forget the gradients gathered so far."""


class LocalTransport:
    """One process holds all the masters, and finds the gradients in `.grad`."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self.masters = [
            _flat_copy(parameter if parameter.requires_grad else parameter.new_empty(0))
            for parameter in parameters
        ]

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def reduce(self) -> list[Tensor | None]:
        for parameter, master in zip(self._parameters, self.masters, strict=True):
            if parameter.grad is not None and parameter.numel() != master.numel():
                raise RuntimeError(
                    "a parameter that was frozen when the optimizer was wrapped has a gradient; "
                    "set requires_grad before wrapping"
                )
        return [None if p.grad is None else _flat_copy(p.grad) for p in self._parameters]

    def sum(self, value: Tensor) -> float:
        return value.item()

    def publish(self) -> None:
        for parameter, master in zip(self._parameters, self.masters, strict=True):
            if parameter.grad is not None:
                parameter.detach().copy_(master.view(parameter.shape))

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


def _flat_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).to(torch.float32, copy=True)
