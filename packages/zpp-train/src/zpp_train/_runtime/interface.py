"""All that checkpoints, front ends and the readers of weights may know of a prepared model."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor, nn

from zpp_comm._outer import OuterExchange
from zpp_train._base.config import Config
from zpp_train._guards.edits import EditGuard
from zpp_train._job.groups import ModelGroups
from zpp_train._loading.meta_parameters import Coded
from zpp_train._loading.shards import Share
from zpp_train._runtime.catalog import Entry

STEP_COUNT = "the count of steps, which with local steps every node must take, applied or not,"


class Prepared(Protocol):
    """All ranks call the methods from `wait_for_forwards` to `synchronize` together, and also
    `accept_edits` and `check_drift`.

    Attributes:
        together: the ranks that take each step together, and so hold one set of masters: all of
            `groups`, or with local steps this node's.
        outer: with local steps, what joins the nodes.
        dtype: the dtype of the weights that the model computes with.
        has_own_copy: whether those weights are built from rounded differences, and so are not a
            cast of the masters.
        changed_frozen: frozen parameters that were trained or edited, so no base model has them.
    """

    model: nn.Module
    config: Config
    groups: ModelGroups
    together: ModelGroups
    outer: OuterExchange | None
    dtype: torch.dtype
    has_own_copy: bool
    edits: EditGuard
    changed_frozen: set[Tensor]

    @property
    def share(self) -> Share:
        """This rank's rows of each parameter."""

    @property
    def backwards(self) -> int:
        """The `optimizer.backward` calls of this step so far."""

    def begin_last_backward(self) -> None:
        """Hint that the next backward is the step's last. A wrong hint costs only bytes."""

    def has_gradients(self) -> bool:
        """Whether this rank has had a gradient in this step."""

    def has_plain_gradients(self) -> bool:
        """Whether a gradient of this step came from a backward outside `optimizer.backward`."""

    def add_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        """During a backward: take the whole gradient that a copy of `parameter` has received."""

    def wait_for_forwards(self) -> None:
        """Serve the other ranks until all are here, and wait for weights that are on their way."""

    def pause(self) -> None:
        """`wait_for_forwards`, and free all gathered weights."""

    def pause_at_checkpoint(self) -> None:
        """`pause`, and drop the forecasts, so that a resumed run rounds as the run that saved."""

    def settle(self) -> None:
        """After `pause`: let all that `outer` has on its way arrive."""

    def at_anchor(self) -> AbstractContextManager[None]:
        """Between steps: in the block all nodes have one model, which with local steps is the
        anchor. No later result changes. After an error in the block, training cannot go on.
        """

    def synchronize(self) -> None:
        """Give all nodes the same weights, unless they have them."""

    def entries(self) -> list[Entry]:
        """Each parameter, and this rank's parts of it. Call it after `pause`."""

    def shards_by_whole(self) -> Mapping[Tensor, Tensor]:
        """Map each gathered parameter, which a user may still hold, to its shard."""

    def replace_frozen(self, values: Mapping[Tensor, Tensor | Coded]) -> None:
        """After `pause`, on all ranks: put these padded shards in the place of frozen weights."""

    def accept_edits(self) -> None:
        """Accept that the entries' weights and masters have been given new values together."""

    def check_drift(self) -> None:
        """Raise on all ranks unless those that should hold the same weights do.

        An interrupted step may have left the weights and the masters half updated, which raises
        too.
        """
