"""Local steps: each node is an exact `node` job of its own, and an outer exchange joins them."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from zpp_comm._outer import OuterExchange, OuterSettings
from zpp_core import Topology, Traffic
from zpp_core._fragments import Fragments
from zpp_train._base.config import Config, gradient_format, weight_format
from zpp_train._base.sizes import Sizes
from zpp_train._elastic.exchange import ElasticExchange
from zpp_train._elastic.member import Member
from zpp_train._job.groups import ModelGroups
from zpp_train._layouts.node import NodeLayout, shares_of


class OuterStep(NamedTuple):
    """`nesterov` gives the rate and the momentum for a number of nodes.

    `isotropic` has the master indices of the matrices whose changes are evened out.
    """

    nesterov: Callable[[int], tuple[float, float]]
    isotropic: Collection[int]


class LocalLayout(NodeLayout):
    """A `Layout`. See Note [Local steps]. With a `member`, `groups` are one node's."""

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        whole: Collection[int],
        config: Config,
        groups: ModelGroups,
        sizes: Sizes,
        step: OuterStep,
        member: Member | None,
    ) -> None:
        alone = dataclasses.replace(config, weights="exact", gradients="exact")
        super().__init__(shapes, whole, alone, groups.own_node(), sizes)
        self.sharers, isotropic = groups, step.isotropic
        plan = functools.partial(_plan, shapes, config, sizes, step)
        fragments, settings = plan(groups.topology)
        masters = self.exchange.masters
        if member is None:
            between = groups.between_hosts()
            self.outer = OuterExchange(fragments, between, masters, isotropic, settings)
        else:
            every = config.drift_check_steps
            self.outer = ElasticExchange(plan, groups, masters, isotropic, member, every)
            fragments, settings = plan(Topology(2, groups.topology.ranks_per_node))
        if isotropic:
            groups.connect_pairs()
        self.description = (
            f"node, with {config.local_steps} local steps. On {fragments.topology.nodes} node(s), "
            f"{len(fragments.buckets)} fragment(s) "
            f"leave as {settings.gradients}, and return as {settings.weights} "
            f"{2 * fragments.leg} step(s) later. The outer step has the rate {settings.lr} and the "
            f"momentum {settings.momentum}, and evens out the changes of {len(isotropic)} matrices"
        )

    def weigh(self, samples: Sequence[int]) -> None:
        assert self.outer is not None
        if isinstance(self.outer, ElasticExchange):
            self.outer.set_samples(samples[0] * self.sharers.topology.ranks_per_node)
        else:
            self.outer.shares = shares_of(samples, self.outer.fragments.topology)

    @property
    def traffic(self) -> Traffic:
        assert self.outer is not None
        return self.outer.traffic


def _plan(
    shapes: Sequence[Sequence[int]],
    config: Config,
    sizes: Sizes,
    step: OuterStep,
    topology: Topology,
) -> tuple[Fragments, OuterSettings]:
    assert config.local_steps is not None
    fragments = Fragments(
        shapes, topology, config.local_steps, step.isotropic, sizes.bucket_elements
    )
    return fragments, OuterSettings(
        gradient_format(config, topology),
        weight_format(config, topology),
        *step.nesterov(topology.nodes),
        overlaps=config.overlap is not False,
    )
