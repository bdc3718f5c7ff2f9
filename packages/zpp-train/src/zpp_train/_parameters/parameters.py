"""What the step knows of how a node holds its parameters."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from zpp_train._base.slots import Slot
from zpp_train._guards.edits import EditGuard
from zpp_train._loading.shards import Share
from zpp_train._parameters.backwards import Backward
from zpp_train._parameters.votes import Kind


class Parameters(Protocol):
    """Brings each gradient from autograd to the layout's exchange, and new weights to the model.

    Attributes:
        share: the part of each parameter that this rank keeps between uses.
        edits: notices changes that did not come from zpp.
        before_gradient: is called before each gradient is taken, and may refuse it.
    """

    share: Share
    edits: EditGuard
    before_gradient: Callable[[], None]

    def announce_last_backward(self) -> None:
        """Let the next backward's gradients leave the node, once all its ranks have called it."""

    def following(self, backward: Backward, *, is_own: bool) -> AbstractContextManager[None]:
        """Surrounds every backward of the process. With `is_own`, the model's optimizer runs it."""

    def add_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        """During a backward: take the whole gradient that a copy of `parameter` has received."""

    def has_gradients(self) -> bool:
        """Whether this rank has had a gradient since `clear`."""

    def has_direct_gradients(self) -> bool:
        """Whether autograd has put a gradient directly on a shard, bypassing `before_gradient`."""

    def were_reset(self) -> bool:
        """Whether the user has reset every `.grad`, while zpp still holds the gradients."""

    def check_gradients(self) -> None:
        """Raise if a `.grad` that zpp holds was reset. It sends and changes nothing."""

    def finish_gradients(self) -> None:
        """Bring all of the node's gradients into the exchange. All ranks call it, for a step."""

    def has_unsent(self) -> bool:
        """Whether a gradient has come or changed since `finish_gradients`."""

    def can_defer(self) -> bool:
        """Whether the model may be handed back before its new weights have arrived."""

    def take_update(self, *, is_deferred: bool) -> None:
        """Bring the weights that the exchange has published into the model. All ranks call it."""

    def clear(self) -> None:
        """Forget this rank's gradients, after `finish_gradients` or `meet`."""

    def meet(self, point: Kind) -> None:
        """Serve the other ranks of the node until all are here."""

    def forget_passes(self) -> None:
        """After `meet`: let no earlier forward or backward influence how later ones round."""

    def receive(self) -> None:
        """Wait for the new weights of a deferred update."""

    def release(self, *, keeps_flags: bool = False) -> None:
        """Free gathered weights. `keeps_flags` keeps a `requires_grad` that was set on them."""

    def shards_by_whole(self) -> Mapping[Tensor, Tensor]:
        """Map each gathered parameter, which a user may still hold, to its shard."""

    def accept_edits(self) -> None:
        """Accept that weights and masters have been given new values together, on all ranks."""

    def accept_freezing(self, values: dict[Slot, Tensor]) -> None:
        """Adapt to newly frozen parameters. `values` fill the slots of new codes and scales."""
