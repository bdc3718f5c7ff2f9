"""How gradients reach the masters, and how the masters reach the model."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor


class Transport(Protocol):
    """Every sequence has one entry for each of the optimizer's parameters, group after group."""

    @property
    def masters(self) -> Sequence[Tensor]:
        """This rank's part of each parameter, in fp32 and on any device. A part may be empty."""

    def backward(self, loss: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
        """Call `loss.backward` with these, and add its gradients to those gathered so far."""

    def has_plain_gradients(self) -> bool:
        """Whether this rank has gathered gradients outside `backward`, without its scale."""

    def reduce(self) -> Sequence[Tensor | None]:
        """Each master's gradient, which the caller may change; None where no rank has one."""

    def sum(self, values: Tensor) -> Tensor:
        """The sum of a few float64 values over the ranks that hold masters, the same on each."""

    def publish(self) -> None:
        """Bring the model's weights up to date with the masters."""

    def clear(self) -> None:
        """Forget the gradients gathered so far."""


@runtime_checkable
class Streaming(Protocol):
    """A transport that starts to publish some masters while others are still being updated."""

    def update_order(self) -> Sequence[int] | None:
        """The indices of all masters, those first that it wants first; or None for no streaming."""

    def updated(self, indices: Sequence[int]) -> None:
        """These masters have their new values. `publish` still follows."""
