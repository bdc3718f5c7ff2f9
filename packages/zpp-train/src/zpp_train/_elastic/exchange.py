"""Local steps among nodes that leave and join: when a node goes to a meeting, and what follows.

Note [Changing the group]
A node leaves its group when a wait fails or a link has closed, and at the end of a round if another
node is waiting to join. Leaving closes the node's links, so the others follow. Its ranks vote after
each call that may wait, so they leave together. After the meeting, all nodes take the anchor of the
*lead*, the node with the most steps. Nodes that were in the lead's group run the steps that they
lack, and the others skip them.
"""

import logging
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import IntEnum

from torch import Tensor

from zpp_train._elastic.handover import Handover, Part
from zpp_train._elastic.link import Broken
from zpp_train._elastic.member import Member
from zpp_train._elastic.mesh import Mesh, fill
from zpp_train._elastic.news import tell_of_group
from zpp_train._elastic.regrouping import Plan, RegroupingExchange
from zpp_train._elastic.roster import Roster
from zpp_train._job.groups import ModelGroups

_logger = logging.getLogger("zpp.nodes")


class _Need(IntEnum):
    """What a rank wants after a call. The node acts on the highest value among its ranks.

    MEETING first completes the crossings in flight. ESCAPE does not, since the group is broken.
    """

    NONE = 0
    MEETING = 1
    ESCAPE = 2


class ElasticExchange(RegroupingExchange):
    """See Note [Changing the group]. The node first meets the others at the end of its first step.

    Attributes:
        job: as in `Status`.
        late_facts: further facts that all nodes must share. A load may change them, so they are
            compared only at the first meeting.
        skipped_steps: how many of `steps` this node has not taken. The caller sets it back to 0.
    """

    def __init__(
        self,
        plan: Plan,
        groups: ModelGroups,
        weights: Sequence[Tensor],
        isotropic: Collection[int],
        member: Member,
        drift_check_steps: int | None,
    ) -> None:
        super().__init__(plan, groups, weights, isotropic)
        self.member, self._drift_check_steps = member, drift_check_steps
        self.late_facts: Mapping[str, object] | None = {}
        self.job, self.skipped_steps, self._has_new_samples = "", 0, False
        self._samples: int | None = None
        self._roster: Roster | None = None
        # The group's first step, and for each node the step since which it has trained.
        self._start, self._since, self._own_since = 0, [0], 0
        # This runs before the base class's finalizer, which waits for the crossings.
        weakref.finalize(self, member.close)

    def set_samples(self, samples: int) -> None:
        """Set the samples in one step of the whole node. A change causes a meeting."""
        self._has_new_samples |= samples != self._samples
        self._samples = samples

    def restart(self) -> None:
        """Leave the group. The next meeting shows whether all nodes have the same new weights."""
        self._crossings.clear()
        if self._mesh is not None:
            self._leave()
        super().restart()

    def advance(self) -> None:
        with self.member.pulse.between_steps():
            self.is_agreed, before = False, self.steps
            if self._mesh is None:
                self._meet()
            # The meeting has moved the count forward. The step that just ended is one of those, so
            # the caller has one fewer to skip.
            if self.steps > before:
                self.skipped_steps -= 1
                return
            need = self._vote(super().advance, self._need_after_step)
            if need is _Need.MEETING:
                self._vote(self._complete_legs)
            if need is not _Need.NONE:
                self._meet()
            self._report()

    def settle(self) -> None:
        """Complete the crossings for a save. Never meet here, which could change `steps`."""
        if self._vote(self._complete_legs) is _Need.ESCAPE:
            self._leave()

    def synchronize(self) -> None:
        if self._mesh is None or self.steps < self._start or not self._take_mean():
            self._meet(wants_mean=True)

    def _send(self, fragment: int, *, is_plain: bool) -> None:
        if is_plain or self.steps > self._start:
            super()._send(fragment, is_plain=is_plain)

    def _shares_at(self, step: int) -> Sequence[float]:
        """Each node's weight in the mean: its fraction of the samples in the round up to `step`."""
        assert self._roster is not None
        steps = [min(step - since, self.fragments.local_steps) for since in self._since]
        samples = [a * b for a, b in zip(self._roster.samples, steps, strict=True)]
        samples = samples if any(samples) else self._roster.samples
        return [count / sum(samples) for count in samples]

    def _vote(
        self, action: Callable[[], object], wish: Callable[[], _Need] = lambda: _Need.NONE
    ) -> _Need:
        try:
            action()
            need = wish()
        except Broken:
            need = _Need.ESCAPE
        if need is _Need.ESCAPE:
            # Leave before the vote: this node's other ranks may be blocked until the peers see that
            # and leave too.
            self.member.leave()
        return _Need(self.member.highest(need))

    def _need_after_step(self) -> _Need:
        assert self._mesh is not None
        self._mesh.steps = self.steps
        if self._mesh.is_broken():
            return _Need.ESCAPE
        if self.member.has_drifted():
            _logger.warning(
                "the nodes' anchors have drifted apart, as faulty hardware can make them; all now "
                "take those of one node"
            )
            return _Need.MEETING
        ends_round = self.steps > self._start and self.steps % self.fragments.local_steps == 0
        is_wanted = self._has_new_samples or (ends_round and self.member.is_called())
        return _Need.MEETING if is_wanted else _Need.NONE

    def _report(self) -> None:
        self.member.tell(steps=self.steps)
        every = self._drift_check_steps
        if every and self.steps % every == 0 and self.steps > self._start and len(self._since) > 1:
            moving = {
                t for c in self._crossings for t in self.fragments.buckets[c.fragment].tensors
            }
            resting = [tensor for tensor in range(len(self.anchors)) if tensor not in moving]
            self.member.tell(anchor=[self.steps, sum(self._handover().checksums(resting))])

    def _take_mean(self) -> bool:
        def exchange() -> None:
            assert self._mesh is not None
            self._mesh.steps = self.steps
            self._mesh.meet_to_synchronize()
            RegroupingExchange.synchronize(self)

        self.is_agreed = self._vote(exchange) is _Need.NONE
        return self.is_agreed

    def _meet(self, *, wants_mean: bool = False) -> None:
        if self.late_facts is not None:
            self.member.admit(self.late_facts)
            self.late_facts = None
        while True:
            self._leave()
            self._has_new_samples = False
            mesh = self.member.meet(
                job=self.job,
                steps=self.steps,
                since=self._own_since,
                samples=self._samples,
                wants_mean=wants_mean,
            )
            if self._enter(mesh) and (not mesh.roster.wants_mean or self._take_mean()):
                return

    def _enter(self, mesh: Mesh) -> bool:
        parts: list[Part] = []
        if self.member.highest(mesh.has_gaps):
            return False
        if self._vote(lambda: parts.extend(self._handover().run(mesh))) is not _Need.NONE:
            return False
        for part in parts:
            fill(part.out, part.data)
            if part.tensor < len(self._weights):
                self._weights[part.tensor][part.in_shard] = part.out
        roster, lead = mesh.roster, mesh.roster.lead
        # A node of the lead's group is further behind only if it has loaded an older checkpoint.
        longest = 2 * self.fragments.local_steps
        keeps_up = [
            node.steps == lead.steps
            or (node.is_mate_of(lead) and lead.steps - node.steps <= longest)
            for node in roster.nodes
        ]
        since = zip(roster.nodes, keeps_up, strict=True)
        self._since = [min(node.since, lead.steps) if kept else lead.steps for node, kept in since]
        self._start, self._own_since = lead.steps, self._since[own := mesh.topology.node]
        for momentum in () if keeps_up[own] else self._momenta:
            momentum.zero_()
        if roster.wants_mean or not keeps_up[own]:
            self.skipped_steps += lead.steps - self.steps
            self.steps = lead.steps
        received = sum(self.member.from_ranks(sum(len(part.data) for part in parts)))
        if self._node.topology.rank == 0:
            tell_of_group(self._roster, roster, own, received)
        self._roster, self.job = roster, lead.job or roster.name
        self._regroup(mesh)
        self.member.note_success()
        self.member.tell(steps=self.steps)
        return True

    def _handover(self) -> Handover:
        return Handover(self.member, self.fragments, self.anchors, self.member.buffers())
