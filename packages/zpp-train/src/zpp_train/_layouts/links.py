"""How a unit's shards are gathered and its gradients averaged, in each layout."""

import logging
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from zpp_comm import Groups, WorldExchange
from zpp_train._base.config import Config, gradient_format, hpz_size, weight_format

_logger = logging.getLogger("zpp")


class Link(Protocol):
    """One unit's collectives, on FSDP2's flat buffers."""

    def gather(self, whole: Tensor, shards: Tensor) -> None: ...

    def reduce(self, shards: Tensor, whole: Tensor) -> None: ...


class NodeLink:
    """Exact, inside the node. All units can share one."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    def unit(self, parameters: Sequence[Tensor]) -> Link:
        return self

    def gather(self, whole: Tensor, shards: Tensor) -> None:
        self._groups.gather_in_node(whole, shards)

    def reduce(self, shards: Tensor, whole: Tensor) -> None:
        self._groups.mean_in_node(shards, whole)


def world_exchange(config: Config, groups: Groups) -> WorldExchange:
    topology = groups.topology
    for name, is_idle, place in (
        ("weights", topology.world_size == 1, "rank"),
        ("gradients", topology.nodes == 1, "node"),
    ):
        if is_idle and getattr(config, name) not in ("auto", "exact") and topology.rank == 0:
            _logger.warning("Config.%s has no effect in the world layout on one %s", name, place)
    return WorldExchange(
        groups,
        weights=weight_format(config, topology),
        gradients=gradient_format(config, topology),
        hpz=hpz_size(config, topology),
    )
