"""The units' collectives, made safe for ranks that run different units.

Note [Lockstep]
FSDP2 assumes that all ranks gather the same units in the same order. If one rank skips a block, it
hangs, or silently builds a layer from the shards of two. So the ranks that share shards vote before
each collective. Every rank then takes part in every collective that anyone asked for: with its
shard in a gather, and with whatever gradients it has in a reduction. A rank that has reached the
end of a forward or backward keeps doing so until the others are there too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from zpp_optim._interruptions import Damage, Interruptions
from zpp_train._fsdp.unit import Unit
from zpp_train._job.failures import waiting_for
from zpp_train._layouts.layout import Layout
from zpp_train._parameters.bundles import Bundle
from zpp_train._parameters.reductions import Reductions
from zpp_train._parameters.votes import Kind, Outcome, Votes

_Latest = tuple[Unit | None, Unit | None]


class Lockstep:
    """See Note [Lockstep].

    `before_gather` brings a unit's shards up to date, and `after_reduce` learns of its gradients.
    """

    def __init__(
        self,
        bundles: dict[Unit, Bundle],
        layout: Layout,
        votes: Votes,
        interruptions: Interruptions,
        before_gather: Callable[[Unit], None],
        after_reduce: Callable[[Unit], None],
        *,
        overlaps: bool,
        offloads: bool,
    ) -> None:
        self._bundles, self._layout, self._before_gather = bundles, layout, before_gather
        self._units = list(bundles)
        self._numbers = {unit: number for number, unit in enumerate(bundles)}
        self._interruptions, self._overlaps = interruptions, overlaps
        self._device: Any = torch.get_device_module(layout.sharers.device)
        # A GPU reads offloaded shards in its own time. After this event, the host may write them.
        self._uploaded = self._device.Event() if offloads else None
        self._votes, self._after_reduce, votes.voter = votes, after_reduce, self
        self.reductions = Reductions(layout.sharers, overlaps)
        # The latest two gathers of this pass, and what followed such a pair the time before.
        self._latest: _Latest = None, None
        self._followers: dict[_Latest, Unit | None] = {}

    def gather(self, unit: Unit, whole: Tensor, shards: Tensor) -> None:
        with waiting_for(f"the weights of {unit.name or 'the model'}"):
            link = self._bundles[unit].link
            with record_function("zpp::gather_unit"):
                self._ask(Kind.GATHER, unit, lambda: link.gather(whole, shards))
        if self._uploaded is not None:
            self._uploaded.record()

    def reduce(self, unit: Unit) -> None:
        with waiting_for(f"the gradients of {unit.name or 'the model'}"):
            self._ask(Kind.REDUCE, unit, lambda: self.reductions.start(self._bundles[unit]))

    @waiting_for("the other ranks to drop their hpZ copies")
    def drop_copies(self) -> None:
        """Have all ranks drop their hpZ copies."""
        self._votes.ask(Kind.DROP_COPIES, run=self._layout.drop_copies)

    def meet(self, point: Kind) -> None:
        """Serve the other ranks until all have reached `point` or a later one."""
        self._votes.meet(point)
        if self._uploaded is not None:
            self._uploaded.synchronize()

    def _ask(self, kind: Kind, unit: Unit, run: Callable[[], None]) -> None:
        self._interruptions.check(Damage.GRADIENTS)
        self._votes.ask(kind, self._numbers[unit], run)

    @torch.inference_mode(False)
    @torch.no_grad()
    def serve(self, outcome: Outcome) -> None:
        """After the vote, the other ranks count on this one's messages."""
        at_stake = Damage.GRADIENTS if self._interruptions.has_peers else Damage.NONE
        with self._interruptions.risking(at_stake, sends=True):
            self._run_all(outcome)

    def settle(self) -> None:
        """All that a vote asks is launched before the next."""

    def _run_all(self, outcome: Outcome) -> None:
        for request in outcome.work:
            if request == outcome.mine:
                outcome.run()
            elif request.kind is Kind.DROP_COPIES:
                self._layout.drop_copies()
            else:
                self._assist(request.kind, self._units[request.unit])
        if outcome.rest is not None:
            self._followers[self._latest], self._latest = None, (None, None)
            self._layout.drop_prefetched()
            self.reductions.finish()
            if outcome.rest >= Kind.END_BACKWARD:
                self._layout.exchange.end_last_backward()
        else:
            self.reductions.advance()
            self._prefetch([self._units[r.unit] for r in outcome.work if r.kind is Kind.GATHER])

    def _assist(self, kind: Kind, unit: Unit) -> None:
        """It runs on whichever stream is current, and touches what other streams use."""
        self._device.synchronize()
        if kind is Kind.REDUCE:
            self.reductions.start(self._bundles[unit])
            self._after_reduce(unit)
        else:
            self._before_gather(unit)
            shards, groups = unit.gather_input(), self._layout.sharers
            whole = groups.empty((groups.topology.ranks_per_node * len(shards),), shards.dtype)
            self._bundles[unit].link.gather(whole, shards)
        self._device.synchronize()

    def _prefetch(self, gathered: Sequence[Unit]) -> None:
        for unit in gathered:
            self._followers[self._latest], self._latest = unit, (self._latest[1], unit)
        if gathered and self._overlaps and (follower := self._followers.get(self._latest)):
            # On the stream of the gathers, which can then reuse the messages' memory at once.
            self._bundles[follower].link.prefetch(follower.gather_input)
