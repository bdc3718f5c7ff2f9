"""How gradients reach the masters, and how the masters reach the model."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor


class Transport(Protocol):
    """How gradients reach the fp32 masters, and how the masters reach the model.

    Implement this to give `MixedPrecisionOptimizer` a sharding of your own. Every sequence has one
    entry for each of the optimizer's parameters, group after group.
    """

    @property
    def masters(self) -> Sequence[Tensor]:
        """This rank's part of each parameter, in fp32 and on any device. A part may be empty."""

    def backward(self, loss: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
        """Call `loss.backward`, and add its gradients to those gathered so far.

        Args:
            loss: the loss, which is scaled already, or a pipeline stage's output.
            gradient: is passed on to `loss.backward`.
            retain_graph: is passed on to `loss.backward`.
        """

    def has_plain_gradients(self) -> bool:
        """Look for gradients that lack the loss scale.

        Returns:
            Whether this rank has gathered gradients outside `backward`.
        """

    def reduce(self) -> Sequence[Tensor | None]:
        """Combine the gradients that the ranks have gathered.

        Returns:
            Each master's gradient, which the caller may change, or None where no rank has one.
        """

    def sum(self, values: Tensor) -> Tensor:
        """Add up a few values over the ranks that hold masters.

        Args:
            values: this rank's values, in float64.

        Returns:
            The sums, which must be the same on each rank.
        """

    def publish(self) -> None:
        """Bring the model's weights up to date with the masters."""

    def clear(self) -> None:
        """Forget the gradients gathered so far."""


@runtime_checkable
class Streaming(Protocol):
    """A transport that starts to publish some masters while others are still being updated."""

    def update_order(self) -> Sequence[int] | None:
        """The indices of all masters in the wanted order of updates, or None not to stream."""

    def updated(self, indices: Sequence[int]) -> None:
        """These masters have their new values. `publish` still follows."""
