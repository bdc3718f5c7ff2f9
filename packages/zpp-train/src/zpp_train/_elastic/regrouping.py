"""The outer exchange of a node whose peers change.

Note [Momentum without owners]
A new group cuts the fragments anew, and a lost node takes its range of the outer state with it. So
the outer masters start again from the anchor. The momentum follows from what every node sees: a
Nesterov step moves the anchor by `lr * (g + μ m)`, where `m = μ m' + g`. Eliminating the mean
change `g` gives `m = (μ m' + move / lr) / (1 + μ)`. Each node keeps that for all of its shards.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm._crossing import Crossing
from zpp_comm._outer import OuterExchange, OuterSettings, difference
from zpp_core import Piece, Topology
from zpp_core._fragments import Fragments
from zpp_train._elastic.link import Broken
from zpp_train._elastic.mesh import CROSSINGS, Mesh
from zpp_train._job.groups import ModelGroups

Plan = Callable[[Topology], tuple[Fragments, OuterSettings]]


class RegroupingExchange(OuterExchange):
    """An `OuterExchange` that can move to another mesh. `groups` span only this node.

    Checkpoints see a job of one node, which owns all of the outer state.
    """

    def __init__(
        self, plan: Plan, groups: ModelGroups, weights: Sequence[Tensor], isotropic: Collection[int]
    ) -> None:
        fragments, settings = plan(groups.topology)
        super().__init__(fragments, groups, weights, isotropic, settings)
        self._plan, self._node = plan, groups
        self._momenta = [torch.zeros_like(shard) for shard in weights]
        self._mesh: Mesh | None = None

    def owned_state(self, tensor: int) -> tuple[list[Piece], Tensor, Tensor]:
        anchor = self.anchors[tensor]
        return [Piece(tensor, 0, 0, 0, len(anchor))], anchor, self._momenta[tensor]

    def resume(self, steps: int, arrived: Callable[[int], Tensor]) -> None:
        """Go on from a checkpoint. Crossings end with their group, so add `arrived` at once."""
        self.steps = steps
        for tensor, shard in enumerate(self._weights):
            shard += arrived(tensor)
            self.changed.add(tensor)

    def _regroup(self, mesh: Mesh) -> None:
        """Cut the fragments anew for `mesh`, whose nodes must already have the same anchor."""
        self._mesh, view = mesh, copy.copy(self._node)
        view.topology, view.link = mesh.topology, cast(dist.ProcessGroup, mesh)
        fragments, settings = self._plan(mesh.topology)
        self._lay_out(fragments, view, settings)
        self.shares = (1.0,)
        for tensor, (anchor, momentum) in enumerate(zip(self.anchors, self._momenta, strict=True)):
            for piece in self._owned(tensor):
                self._masters[piece.in_row] = anchor[piece.in_shard]
                self._momentum[piece.in_row] = momentum[piece.in_shard]

    def _leave(self) -> None:
        """Stop sending, and finish only the crossings whose results all owners have sent back.

        The other nodes do the same, so all come to the same anchor. What an unfinished crossing
        would have sent is still in the nodes' weights, and leaves with that fragment's next one.
        """
        if self._mesh is not None:
            self._mesh.stop_sending()
            self._mesh = None
        while self._crossings:
            if self._crossings[0].outward is not None:
                self._crossings.popleft()
                continue
            with suppress(Broken):
                self._finish_oldest()
        # The node's ranks may have finished different crossings, but must publish the same tensors.
        self.changed.update(range(len(self._weights)))

    def _shares_at(self, step: int) -> Sequence[float]:
        raise NotImplementedError

    def _send(self, fragment: int, *, is_plain: bool) -> None:
        self._label(self.steps, fragment, is_plain, leg=0)
        super()._send(fragment, is_plain=is_plain)

    def _turn(self, crossing: Crossing) -> None:
        if crossing.outward is None:
            return
        self._label(crossing.left_at, crossing.fragment, crossing.is_plain, leg=1)
        self.shares = self._shares_at(crossing.left_at)
        try:
            super()._turn(crossing)
        finally:
            self.shares = (1.0,)

    def _arrive(self, crossing: Crossing) -> None:
        if crossing.homeward is None:
            return
        before = {p: self.anchors[p.tensor][p.in_shard].clone() for p in crossing.values}
        try:
            super()._arrive(crossing)
        except Broken:  # Drop the crossing: waiting for it again would skip the missing message.
            crossing.homeward, crossing.values = None, {}
            raise
        lr, keeps = self._settings.lr, self._settings.momentum
        for piece, anchor in before.items():  # See Note [Momentum without owners].
            move = difference(anchor, self.anchors[piece.tensor][piece.in_shard])
            momentum = self._momenta[piece.tensor][piece.in_shard]
            momentum.mul_(keeps).add_(move, alpha=1 / lr).div_(1 + keeps)

    def _label(self, step: int, fragment: int, is_plain: bool, leg: int) -> None:
        assert self._mesh is not None
        crossing = (step * len(self.fragments.buckets) + fragment) * 2 + is_plain
        self._mesh.label, self._mesh.steps = CROSSINGS + 2 * crossing + leg, self.steps
