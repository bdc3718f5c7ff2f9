"""The `world` layout, which is ZeRO++: all ranks together hold one copy of the weights.

The code for shards, masters and votes sees all ranks as one node. Only each unit's `Link`, and the
routing of small messages, know of the real nodes.
"""

import dataclasses
import logging
import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from zpp_comm import NodeExchange, WorldExchange
from zpp_comm._keepers import Keepers
from zpp_comm._outer import OuterExchange
from zpp_core import Partition, Topology, Traffic
from zpp_train._base.config import DTYPES, Config, gradient_format, weight_format
from zpp_train._base.sizes import Sizes
from zpp_train._job.groups import ModelGroups
from zpp_train._layouts.layout import Link
from zpp_train._layouts.node import NodeLink

_logger = logging.getLogger("zpp")


class _WeightedLink(NodeLink):
    """A `Link` over all ranks for the few unsharded parameters, whose gradients are in fp32."""

    # This rank's number of samples, divided by the mean number over all ranks.
    weight = 1.0

    def reduce_in_stages(self, shards: Tensor, whole: Tensor) -> Iterator[None]:
        return super().reduce_in_stages(shards, whole.mul_(self.weight))


class WorldLayout:
    """A `Layout`. Its exchange only adds up gradients, holds the masters and finds the norm."""

    has_own_copy = False
    outer: OuterExchange | None = None

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        whole: Collection[int],
        config: Config,
        groups: ModelGroups,
        sizes: Sizes,
    ) -> None:
        self._topology = topology = groups.topology
        weights, gradients = weight_format(config, topology), gradient_format(config, topology)
        hpz = config.hpz or None
        self._world = WorldExchange(groups, weights=weights, gradients=gradients, hpz=hpz)
        self.sharers, self.together = groups.as_one_node(), groups
        self.partition = Partition(
            shapes, self.sharers.topology, bucket_elements=sizes.bucket_elements, whole=whole
        )
        self._wholes = _WeightedLink(self.sharers)
        self.keepers = Keepers(self.partition, self.sharers)
        self.exchange = NodeExchange(
            self.partition,
            self.sharers,
            gradients="exact",
            weights="exact",
            dtype=DTYPES[config.precision],
            offload=config.offload_optimizer,
        )
        self.keeps_copies = self._world._in_group is not None
        self.votes_over_link = topology.nodes > 1
        self.can_prefetch_all = hpz is True or (hpz is not None and hpz <= topology.ranks_per_node)
        holders = "node" if hpz is True else f"{hpz} ranks"
        copies = f"an hpZ copy on every {holders}" if self.keeps_copies else "no hpZ copy"
        self.description = f"world, with weights as {weights}, gradients as {gradients}, {copies}"
        self._of_units = Traffic()
        self._vote_bytes, self._vote_seconds = 0, 0.0
        _warn_of_idle_formats(config, topology)
        if whole and topology.nodes > 1 and topology.rank == 0:
            _logger.warning(
                "the optimizer needs whole tensors, which the world layout gathers across the link "
                "in fp32, three times a step; in the node layout they cost no bytes"
            )

    @property
    def traffic(self) -> Traffic:
        """The units' traffic, plus the exchange's: the flags of used tensors, and the norm."""
        units, small = self._of_units, self.exchange.traffic
        return dataclasses.replace(
            units,
            control_bytes=units.control_bytes + small.control_bytes,
            control_wait_seconds=units.control_wait_seconds + small.control_wait_seconds,
        )

    def link(self, parameters: Sequence[Tensor]) -> Link:
        return self._world.unit(parameters)

    def link_of_wholes(self) -> Link:
        return self._wholes

    def weigh(self, samples: Sequence[int]) -> None:
        topology = self._topology
        total = sum(each * size for each, size in zip(samples, topology.sizes, strict=True))
        self._world._share = samples[topology.node] / total
        self._wholes.weight = samples[topology.node] * topology.world_size / total

    def count_vote(self, nbytes: int, seconds: float) -> None:
        in_node = self._topology.ranks_per_node
        if pairs := in_node * (self._topology.world_size - in_node):
            self._vote_bytes += pairs * nbytes
            self._vote_seconds += seconds

    def reduce(self) -> list[Tensor | None]:
        gradients, traffic = self.exchange.reduce(), self._world.take_traffic()
        to_keepers, from_keepers = self._keepers_bytes(gradients)
        self._of_units = dataclasses.replace(
            traffic,
            gradient_bytes=traffic.gradient_bytes + to_keepers,
            weight_bytes=traffic.weight_bytes + to_keepers + from_keepers,
            control_bytes=self._vote_bytes,
            control_wait_seconds=self._vote_seconds,
        )
        self._vote_bytes, self._vote_seconds = 0, 0.0
        return gradients

    def _keepers_bytes(self, gradients: Sequence[Tensor | None]) -> tuple[int, int]:
        """What leaves this node in a gather of the whole tensors, and in a scatter."""
        ours, gathered, scattered = self._topology.ranks_of(self._topology.node), 0, 0
        for tensor, keeper in self.keepers.keeper_of.items():
            if gradients[tensor] is not None:
                first, last = (self.keepers.span(tensor, rank) for rank in (ours[0], ours[-1]))
                if keeper in ours:
                    scattered += math.prod(self.partition.shapes[tensor]) - last.stop + first.start
                else:
                    gathered += last.stop - first.start
        return gathered * torch.float32.itemsize, scattered * torch.float32.itemsize

    def end_step(self, *, applied: bool) -> None:
        self._world.end_step(applied=applied)
        self._world.applied_steps = self.exchange.applied_steps  # which a load may have set

    def drop_prefetched(self) -> None:
        self._world.drop_prefetched()

    def drop_copies(self) -> None:
        self._world.drop_copies()


def _warn_of_idle_formats(config: Config, topology: Topology) -> None:
    for name, is_idle, place in (
        ("weights", topology.world_size == 1, "rank"),
        ("gradients", topology.nodes == 1, "node"),
    ):
        if is_idle and getattr(config, name) not in ("auto", "exact") and topology.rank == 0:
            _logger.warning("Config.%s has no effect in the world layout on one %s", name, place)
