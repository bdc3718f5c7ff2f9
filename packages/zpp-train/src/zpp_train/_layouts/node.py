"""The `node` layout: each node holds a copy of the weights, and crosses the link once a step."""

from collections.abc import Callable, Collection, Iterator, Sequence

from torch import Tensor

from zpp_comm import Groups, NodeExchange
from zpp_comm._keepers import Keepers
from zpp_comm._outer import OuterExchange
from zpp_core import Partition, Topology, Traffic
from zpp_train._base.config import DTYPES, Config, gradient_format, weight_format
from zpp_train._base.sizes import Sizes
from zpp_train._job.groups import ModelGroups


class NodeLink:
    """A `Link` that is exact, and stays inside the node."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    def gather(self, whole: Tensor, shards: Tensor) -> None:
        self._groups.gather_in_node(whole, shards)

    def prefetch(self, shards: Callable[[], Tensor]) -> None:
        """There is no slow link to hide."""

    def reduce_in_stages(self, shards: Tensor, whole: Tensor) -> Iterator[None]:
        self._groups.mean_in_node(shards, whole)
        return iter(())


def shares_of(samples: Sequence[int], topology: Topology) -> tuple[float, ...]:
    """Each node's fraction of all samples, where each rank of node n has `samples[n]`."""
    totals = [each * size for each, size in zip(samples, topology.sizes, strict=True)]
    return tuple(total / sum(totals) for total in totals)


class NodeLayout:
    """A `Layout` in which only the exchange crosses between nodes. It has no hpZ copies."""

    keeps_copies = votes_over_link = can_prefetch_all = False
    outer: OuterExchange | None = None

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        whole: Collection[int],
        config: Config,
        groups: ModelGroups,
        sizes: Sizes,
    ) -> None:
        topology = groups.topology
        weights, gradients = weight_format(config, topology), gradient_format(config, topology)
        self.sharers = self.together = groups
        self.partition = Partition(
            shapes, topology, bucket_elements=sizes.bucket_elements, whole=whole
        )
        self.keepers = Keepers(self.partition, groups)
        self.exchange = NodeExchange(
            self.partition,
            groups,
            gradients=gradients,
            weights=weights,
            dtype=DTYPES[config.precision],
            offload=config.offload_optimizer,
        )
        self.has_own_copy = weights != "exact"
        self.description = f"node, with weights as {weights} and gradients as {gradients}"

    @property
    def traffic(self) -> Traffic:
        return self.exchange.traffic

    def link(self, parameters: Sequence[Tensor]) -> NodeLink:
        return NodeLink(self.sharers)

    def weigh(self, samples: Sequence[int]) -> None:
        self.exchange.shares = shares_of(samples, self.partition.topology)

    def link_of_wholes(self) -> NodeLink:
        return NodeLink(self.sharers)

    def reduce(self) -> list[Tensor | None]:
        return self.exchange.reduce()

    def count_vote(self, nbytes: int, seconds: float) -> None:
        """Votes stay inside the node."""

    def end_step(self, *, applied: bool) -> None:
        pass

    def drop_prefetched(self) -> None:
        pass

    def drop_copies(self) -> None:
        pass
