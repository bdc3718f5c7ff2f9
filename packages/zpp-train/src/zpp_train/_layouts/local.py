"""Local steps: each node is an exact `node` job of its own, and an outer exchange joins them."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from zpp_comm._outer import OuterExchange, OuterSettings
from zpp_core import Traffic
from zpp_core._fragments import Fragments
from zpp_train._base.config import Config, gradient_format, weight_format
from zpp_train._base.sizes import Sizes
from zpp_train._job.groups import ModelGroups
from zpp_train._layouts.node import NodeLayout, shares_of


class OuterStep(NamedTuple):
    """`isotropic` has the master indices of the matrices whose changes are evened out."""

    lr: float
    momentum: float
    isotropic: Collection[int]


class LocalLayout(NodeLayout):
    """A `Layout`. See Note [Local steps]."""

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        whole: Collection[int],
        config: Config,
        groups: ModelGroups,
        sizes: Sizes,
        step: OuterStep,
    ) -> None:
        assert config.local_steps is not None
        alone = dataclasses.replace(config, weights="exact", gradients="exact")
        super().__init__(shapes, whole, alone, groups.own_node(), sizes)
        self.sharers, topology, isotropic = groups, groups.topology, step.isotropic
        settings = OuterSettings(
            gradient_format(config, topology),
            weight_format(config, topology),
            step.lr,
            step.momentum,
            overlaps=config.overlap is not False,
        )
        fragments = Fragments(
            shapes, topology, config.local_steps, isotropic, sizes.bucket_elements
        )
        self.outer = OuterExchange(
            fragments, groups.between_hosts(), self.exchange.masters, isotropic, settings
        )
        if isotropic:
            groups.connect_pairs()
        self.description = (
            f"node, with {config.local_steps} local steps. {len(fragments.buckets)} fragment(s) "
            f"leave as {settings.gradients}, and return as {settings.weights} "
            f"{2 * fragments.leg} step(s) later. The outer step has the rate {settings.lr} and the "
            f"momentum {settings.momentum}, and evens out the changes of {len(isotropic)} matrices"
        )

    def weigh(self, samples: Sequence[int]) -> None:
        assert self.outer is not None
        self.outer.shares = shares_of(samples, self.outer.fragments.topology)

    @property
    def traffic(self) -> Traffic:
        assert self.outer is not None
        return self.outer.traffic
