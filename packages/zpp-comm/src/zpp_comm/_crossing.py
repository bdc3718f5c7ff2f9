"""One fragment's way over the link under local steps: to its owners, and back."""

from dataclasses import dataclass

from torch import Tensor

from zpp_comm._gradient_messages import Incoming
from zpp_comm._transfer import Transfer
from zpp_comm._weight_messages import Sent
from zpp_core import Piece


@dataclass
class Crossing:
    """A fragment in flight. See Note [Local steps].

    Once `outward` and `homeward` are both None, the fragment has *arrived*, and only waits to be
    added to the weights.

    Attributes:
        left_at: the step after which it left.
        stream: seeds its rotations.
        is_plain: whether the owners take the plain mean, and no outer step.
        values: each piece's weights when it left, and once it has arrived what to add to them.
        outward: this node's own change in the chunk that it owns, and the other nodes' messages.
        homeward: the messages that update the anchor.
    """

    fragment: int
    left_at: int
    values: dict[Piece, Tensor]
    stream: int = 0
    is_plain: bool = False
    outward: tuple[Tensor, Incoming] | None = None
    homeward: Sent | None = None

    @property
    def transfer(self) -> Transfer | None:
        leg = self.homeward if self.outward is None else self.outward[1]
        return None if leg is None else leg.transfer
