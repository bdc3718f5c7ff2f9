"""How a unit's shards are gathered and its gradients averaged, in each layout."""

import logging
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm import Groups, WorldExchange
from zpp_train._config import Config, gradient_format, hpz_size, weight_format
from zpp_train._torch_internals import all_gather_single

_logger = logging.getLogger("zpp")


class Link(Protocol):
    """One unit's collectives, on FSDP2's flat buffers."""

    def gather(self, whole: Tensor, shards: Tensor) -> None: ...

    def reduce(self, shards: Tensor, whole: Tensor) -> None: ...


class NodeLink:
    """Exact, inside the node. All units can share one."""

    def __init__(self, groups: Groups) -> None:
        self._group = groups.node

    def unit(self, parameters: Sequence[Tensor]) -> Link:
        return self

    def gather(self, whole: Tensor, shards: Tensor) -> None:
        all_gather_single(whole.view(torch.uint8), shards.view(torch.uint8), self._group)

    def reduce(self, shards: Tensor, whole: Tensor) -> None:
        """An all-to-all lets bf16 travel as it is and be summed in fp32."""
        parts = torch.empty_like(whole)
        dist.all_to_all_single(parts, whole, group=self._group)
        first, *others = parts.view(self._group.size(), -1)
        total = first.float()
        for part in others:
            total.add_(part)
        shards.copy_(total.div_(self._group.size()))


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
