"""What the rest of zpp-train knows of a layout."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from zpp_comm import NodeExchange
from zpp_comm._keepers import Keepers
from zpp_comm._outer import OuterExchange
from zpp_core import Partition, Traffic
from zpp_train._job.groups import ModelGroups


class Link(Protocol):
    """The collectives of some parameters. A rank's buffer has its padded shards end to end."""

    def gather(self, whole: Tensor, shards: Tensor) -> None:
        """Fill `whole` with every rank's `shards`, which may be its own part of it."""

    def prefetch(self, shards: Callable[[], Tensor]) -> None:
        """Hint that a `gather` of `shards()` comes soon. A second hint before it does nothing."""

    def reduce_in_stages(self, shards: Tensor, whole: Tensor) -> Iterator[None]:
        """Fill `shards` with the mean over ranks. It yields while data crosses a slow link."""


class Layout(Protocol):
    """Where shards and masters lie, and how they cross between nodes.

    Attributes:
        sharers: groups whose `node` is the ranks that together hold one copy of the weights.
        together: the ranks that average their gradients, and take or skip each step together.
        outer: with local steps, what joins the nodes. `exchange` then stays inside this node.
        partition: which rank owns which part of each master.
        exchange: takes the sharers' mean gradients to the masters, and new weights back.
        keepers: bring the partition's whole tensors together.
        has_own_copy: whether the weights are built from rounded differences, and so are not a cast
            of the masters.
        keeps_copies: whether gathered weights are kept, so that an edit needs `drop_copies`.
        votes_over_link: whether the sharers span nodes, so that each vote waits for the link.
        can_prefetch_all: whether all units' weights may be on their way at once, which is so if the
            messages take no more memory than the hpZ copies.
        description: the layout and its wire formats in words, for the log.
    """

    sharers: ModelGroups
    together: ModelGroups
    outer: OuterExchange | None
    partition: Partition
    exchange: NodeExchange
    keepers: Keepers
    has_own_copy: bool
    keeps_copies: bool
    votes_over_link: bool
    can_prefetch_all: bool
    description: str

    @property
    def traffic(self) -> Traffic:
        """What left this node in the last step."""

    def link(self, parameters: Sequence[Tensor]) -> Link:
        """The collectives among the sharers, for parameters of these shapes, dtypes and flags."""

    def weigh(self, samples: Sequence[int]) -> None:
        """From the next step on, weight the mean by `samples[n]` for each rank of node n."""

    def link_of_wholes(self) -> Link:
        """As `link`, but for parameters that every rank holds whole. Nothing is quantized."""

    def count_vote(self, nbytes: int, seconds: float) -> None:
        """Count a vote: each sharer sent `nbytes` to each other, and this one waited `seconds`."""

    def reduce(self) -> list[Tensor | None]:
        """The gradient of each master over the whole job, or None where no rank has one."""

    def end_step(self, *, applied: bool) -> None:
        """The gradients are used up or discarded. `applied` says that the weights have changed."""

    def drop_prefetched(self) -> None:
        """Forget what `Link.prefetch` has sent and no gather has used."""

    def drop_copies(self) -> None:
        """Forget the hpZ copies, because the weights have changed outside a step."""
