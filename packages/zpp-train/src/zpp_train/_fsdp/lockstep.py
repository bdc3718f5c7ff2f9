"""The units' collectives, made safe for ranks that run different units.

Note [Lockstep]
FSDP2 assumes that all ranks gather the same units in the same order. If one rank skips a block, it
hangs, or silently builds a layer from the shards of two. So the ranks that share shards vote before
each collective. Every rank then takes part in every collective that anyone asked for: with its
shard in a gather, and with whatever gradients it has in a reduction. A rank that has reached the
end of a forward or backward keeps voting and taking part until the others are there too.

Where votes would cross the link, most are left out. See Note [Forecasts].

Note [Unfinished passes]
An exception can leave a forward or backward with messages in flight, and with collectives that the
other ranks still expect. If the script then deleted the model, each rank would collect it at its
own time, and free memory that a stream or a peer still uses. So a model stays alive until its pass
is ended, which a later vote or the next `prepare` does on all ranks together.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from zpp_optim._interruptions import Damage, Interruptions
from zpp_train._fsdp.forecast import Forecast
from zpp_train._fsdp.unit import Unit
from zpp_train._job.failures import waiting_for
from zpp_train._layouts.layout import Layout
from zpp_train._parameters.bundles import Bundle
from zpp_train._parameters.reductions import Reductions
from zpp_train._parameters.votes import Kind, Outcome, Remark, Request, Votes

_Latest = tuple[Unit | None, Unit | None]


class Lockstep:
    """See Note [Lockstep].

    `before_gather` brings a unit's shards up to date. `after_reduce` is called for a unit whose
    reduction may have brought this rank the gradients of other ranks.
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
        # Offloaded shards are uploaded asynchronously. The host may write them only after this
        # event.
        self._uploaded = self._device.Event() if offloads else None
        self._votes, self._after_reduce, votes.voter = votes, after_reduce, self
        self.reductions = Reductions(layout.sharers, overlaps)
        # To guess what to prefetch: the last two units gathered in this pass, and for each such
        # pair the unit that was gathered next the time before.
        self._latest: _Latest = None, None
        self._followers: dict[_Latest, Unit | None] = {}
        self._forecast = Forecast()
        # The units of a forecast whose weights have yet to be sent ahead.
        self._unfetched: deque[Unit] = deque()
        # Units whose forecast reduction this rank joined with no gradient. The next vote tells
        # whether any rank sent gradients.
        self._joined: list[Unit] = []

    def gather(self, unit: Unit, whole: Tensor, shards: Tensor) -> None:
        with waiting_for(f"the weights of {_called(unit)}"):
            link = self._bundles[unit].link
            with record_function("zpp::gather_unit"):
                self._ask(Kind.GATHER, unit, lambda: link.gather(whole, shards))
        if self._uploaded is not None:
            self._uploaded.record()

    def reduce(self, unit: Unit) -> None:
        with waiting_for(f"the gradients of {_called(unit)}"):
            self._ask(Kind.REDUCE, unit, lambda: self.reductions.start(self._bundles[unit]))

    @waiting_for("the other ranks to drop their hpZ copies")
    def drop_copies(self) -> None:
        """Have all ranks drop their hpZ copies."""
        self._votes.ask(Kind.DROP_COPIES, run=self._layout.drop_copies)

    def announce_last_backward(self) -> None:
        self._votes.announce_last_backward()
        if self._is_in_last_backward:  # A node of one rank begins it without a vote.
            _unfinished[self._votes.number] = self

    @property
    def _is_in_last_backward(self) -> bool:
        return self._layout.exchange._reduction.is_in_last_backward

    def meet(self, point: Kind) -> None:
        """Serve the other ranks until all have reached `point` or a later one."""
        self._votes.meet(point)
        if self._uploaded is not None:
            self._uploaded.synchronize()

    def forget_passes(self) -> None:
        """Drop the history of passes. All ranks call it after `meet`. See Note [Forecasts]."""
        self._forecast = Forecast()

    def _ask(self, kind: Kind, unit: Unit, run: Callable[[], None]) -> None:
        self._interruptions.check(Damage.GRADIENTS)
        mine = Request(kind, self._votes.number, self._numbers[unit])
        if not self._follow_forecast(mine, run):
            self._votes.ask(kind, mine.unit, run)

    def serve(self, outcome: Outcome) -> None:
        if outcome.work:
            _unfinished[self._votes.number] = self
        with self._sending():
            self._learn(outcome)
            self._fetch_all(outcome.work)
            for request in outcome.work:
                if request == outcome.mine:
                    outcome.run()
                else:
                    self._assist(request)
                    if request.kind is Kind.REDUCE:
                        self._after_reduce(self._units[request.unit])
            if outcome.rest is None:
                self.reductions.advance()
                self._fetch_next(outcome.work)
            else:
                self._end_pass(outcome.rest)

    def settle(self) -> None:
        self._follow_forecast(None, lambda: None)

    @contextmanager
    def _sending(self) -> Iterator[None]:
        """Wraps collectives that the other ranks expect, so an exception records the damage."""
        at_stake = Damage.GRADIENTS if self._interruptions.has_peers else Damage.NONE
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            self._interruptions.risking(at_stake, sends=True),
        ):
            yield

    def _learn(self, outcome: Outcome) -> None:
        if Remark.MISSED in outcome.remarks:
            self._forecast.note_miss()
        for unit in self._joined if Remark.SENT_GRADIENTS in outcome.remarks else ():
            self._after_reduce(unit)
        self._joined.clear()
        if outcome.rest is None and self._layout.votes_over_link:
            is_ours = outcome.is_unanimous and outcome.work
            self._forecast.note_vote(outcome.work[0] if is_ours else None)
            if self._forecast.ahead and self._overlaps and self._layout.can_prefetch_all:
                self._unfetched.extend(self._gathered((*outcome.work, *self._forecast.ahead)))

    def _follow_forecast(self, mine: Request | None, run: Callable[[], None]) -> bool:
        """Carry out the forecast as far as `mine`, and say whether `mine` was part of it."""
        while self._forecast.ahead:
            request = self._forecast.ahead.popleft()
            with self._sending():
                self._fetch_all([request])
                if request.kind is Kind.REDUCE:
                    if self._bundles[unit := self._units[request.unit]].has_gradients:
                        self._votes.remarks |= Remark.SENT_GRADIENTS
                    else:
                        self._joined.append(unit)
                if request == mine:
                    run()
                else:
                    self._votes.remarks |= Remark.MISSED
                    self._assist(request)
                self.reductions.advance(at_once=True)
                self._fetch_next([request])
            if request == mine:
                return True
        return False

    def _end_pass(self, point: Kind) -> None:
        self._forecast.end_pass()
        self._followers[self._latest], self._latest = None, (None, None)
        self._layout.drop_prefetched()
        self.reductions.finish()
        if point >= Kind.END_BACKWARD:
            self._layout.exchange.end_last_backward()
        if not self._is_in_last_backward:
            _unfinished.pop(self._votes.number, None)

    def _assist(self, request: Request) -> None:
        """Take part in a collective that only other ranks, or a wrong forecast, asked for.

        This runs on whichever stream is current, but touches tensors that other streams use. So the
        device is synchronized before and after.
        """
        if request.kind is Kind.DROP_COPIES:
            return self._layout.drop_copies()
        unit = self._units[request.unit]
        self._device.synchronize()
        if request.kind is Kind.REDUCE:
            self.reductions.start(self._bundles[unit])
        else:
            self._before_gather(unit)
            shards, groups = unit.gather_input(), self._layout.sharers
            whole = groups.empty((groups.topology.ranks_per_node * len(shards),), shards.dtype)
            self._bundles[unit].link.gather(whole, shards)
        self._device.synchronize()

    # Prefetches start only at a gather, so normally on FSDP2's all-gather stream, which later uses
    # and frees the messages.

    def _fetch_all(self, work: Sequence[Request]) -> None:
        """Before the first gather of a forecast, prefetch the weights for all of its gathers."""
        while self._unfetched and self._gathered(work):
            self._fetch(self._unfetched.popleft())

    def _fetch_next(self, work: Sequence[Request]) -> None:
        """After a gather, prefetch the weights of the unit that came next the time before."""
        for unit in (gathered := self._gathered(work)):
            self._followers[self._latest], self._latest = unit, (self._latest[1], unit)
        if gathered and self._overlaps and (follower := self._followers.get(self._latest)):
            self._fetch(follower)

    def _fetch(self, unit: Unit) -> None:
        self._bundles[unit].link.prefetch(unit.gather_input)

    def _gathered(self, requests: Sequence[Request]) -> list[Unit]:
        return [self._units[each.unit] for each in requests if each.kind is Kind.GATHER]


def _called(unit: Unit) -> str:
    """The name of a block in an `nn.Sequential` is a number, which alone would read as a rank."""
    return f"module {unit.name!r}" if unit.name else "the model"


# By the model's number. See Note [Unfinished passes].
_unfinished: dict[int, Lockstep] = {}


def end_unfinished_passes(group: dist.ProcessGroup | None) -> None:
    """All ranks of `group` call it together."""
    job = group or dist.group.WORLD
    for number in sorted(n for n, each in _unfinished.items() if each._votes.job is job):
        if number in _unfinished and not _unfinished[number]._interruptions.damage:
            _unfinished[number].meet(Kind.PAUSE)
        _unfinished.pop(number, None)
