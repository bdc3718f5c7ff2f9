"""The ranks that share shards tell each other what they want next, in one integer on the host.

Note [Last backward]
In a step's last backward, buckets of gradients are sent to other nodes in between the collectives
inside the node. NCCL needs all of the node's ranks to launch the two kinds in the same order. So a
vote also says whether a rank has announced its last backward, and the overlap begins, and ends, at
a vote.

Note [Several models]
Ranks that take different paths may need the collectives of different models. So all models that are
sharded over the same ranks vote in one process group, that of the newest model, and a request names
its model. A model in the `world` layout is *wider* than one in `node`, and they vote in different
groups. Only during the wider model's backward do the narrower ones vote in its group.
"""

import functools
import operator
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum, IntFlag, auto
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.profiler import record_function

from zpp_optim._interruptions import Damage, Interruptions, Refusal
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import Lease, ModelGroups
from zpp_train._layouts.layout import Layout

# A vote is an int64 with four digits in base `_BASE`: a request's kind, model and unit, and the
# model whose last backward is announced, or 0. Below them are the bits of a `Remark`.
_BYTES, _BASE, _REMARK_BITS = 8, 1 << 18, 2


class Kind(IntEnum):
    """What a rank votes for.

    The kinds up to `STEP` are points at which it waits, in the order of a step. The rest are work
    that it asks all ranks to do, and they do it in this order.
    """

    END_FORWARD = auto()
    END_GENERATE = auto()
    END_BACKWARD = auto()
    PAUSE = auto()
    STEP = auto()
    DROP_COPIES = auto()  # Before GATHER, so that no gather of the same vote uses a stale copy.
    GATHER = auto()
    REDUCE = auto()
    ROUND = auto()


_WAITS = {
    Kind.END_FORWARD: "end their forward",
    Kind.END_GENERATE: "end generate()",
    Kind.END_BACKWARD: "end their backward",
    Kind.PAUSE: "call save(), load() or zero_grad() too, as every rank must",
    Kind.STEP: "call step()",
}


class Remark(IntFlag):
    """A rank's report on the collectives that ran without a vote. See Note [Forecasts]."""

    NONE = 0
    MISSED = auto()  # The rank joined a forecast collective that it had not asked for.
    SENT_GRADIENTS = auto()  # The rank had gradients for a forecast reduction.


class Request(NamedTuple):
    kind: Kind
    model: int
    unit: int


class Outcome(NamedTuple):
    """What a vote asks of one model.

    Attributes:
        work: the requests, in the order in which all ranks carry them out.
        mine: this rank's own request, for which `run` is to be called.
        rest: the earliest point at which a rank waits, or None if any rank has asked for work.
        is_unanimous: whether every rank made the same request.
        remarks: the union of all ranks' remarks.
    """

    work: Sequence[Request]
    mine: Request
    run: Callable[[], None]
    rest: Kind | None
    is_unanimous: bool
    remarks: Remark


class Voter(Protocol):
    def serve(self, outcome: Outcome) -> None: ...

    def settle(self) -> None:
        """Finish the forecast or round that an earlier vote began, as the other ranks expect."""


class _Place(NamedTuple):
    """Where votes are cast. The lease keeps the groups open."""

    groups: ModelGroups
    lease: Lease


class Votes:
    """One model's part in the votes. All ranks build it together, and then set `voter`.

    Attributes:
        job: the group of all ranks that train the model.
        number: names the model in a `Request`.
        remarks: go with the next vote of the ranks that share this model's shards.
    """

    voter: Voter

    def __init__(self, layout: Layout, lease: Lease, interruptions: Interruptions) -> None:
        self._layout, self.number = layout, 1 + lease.number % (_BASE - 1)
        self.remarks, self._interruptions = Remark.NONE, interruptions
        topology = layout.sharers.topology
        self._size, self._sizes = topology.ranks_per_node, topology.sizes
        # A node of one rank votes if another node does, since a wider model may join their votes.
        self._is_alone = max(self._sizes) == 1
        self.job = lease.groups.everyone or dist.group.WORLD
        self._has_announced = self._is_busy = False
        self._place = _Place(layout.sharers, lease)
        self._wider: _Place | None = None
        _models[self.number] = self
        for other in self._company().values():
            if other._sizes == self._sizes:
                other._place = self._place

    def announce_last_backward(self) -> None:
        """See Note [Last backward]."""
        has_wider = any(len(votes._sizes) == 1 for votes in self._company().values())
        if has_wider and 1 in self._sizes and not self._is_alone:
            # No overlap: a node of one rank would launch its buckets before a wider model's
            # collectives, and larger nodes would launch theirs after them.
            return
        if self._size == 1:
            self._layout.exchange.begin_last_backward()
        else:
            self._has_announced = True

    def ask(self, kind: Kind, unit: int = 0, run: Callable[[], None] = lambda: None) -> Kind | None:
        """Vote, and do what any rank has asked of any model. It returns `Outcome.rest`."""
        company, mine = self._company(), Request(kind, self.number, unit)
        _settle(company)
        requests, remarks = ([mine], Remark.NONE) if self._is_alone else self._cast(mine, company)
        rest = requests[0].kind if requests[-1].kind in _WAITS else None
        _check(requests, company)
        size = (self._wider or self._place).groups.topology.ranks_per_node
        # Serving a model may begin a forecast or a round, which `_settle` ends before the next
        # model is served. So serve the requested models after the others, and rounds last of all.
        named = {request.model: 1 + (request.kind is Kind.ROUND) for request in requests}
        for number in sorted(company, key=lambda number: (named.get(number, 0), number)):
            votes = company[number]
            if number in named or (votes._is_busy and votes._size <= size):
                _settle(company)
                votes._is_busy = rest is None or rest < Kind.END_BACKWARD
                work = [r for r in requests if r.model == number and r.kind not in _WAITS]
                votes.voter.serve(Outcome(work, mine, run, rest, len(requests) == 1, remarks))
        return rest

    def meet(self, point: Kind) -> None:
        """Serve the other ranks until all have reached `point` or a later one."""
        with waiting_for(f"the ranks that share its shards to {_WAITS[point]}"):
            while (rest := self.ask(point)) is None or rest < point:
                pass

    @contextmanager
    def leading(self) -> Iterator[None]:
        """During a backward through this model, have narrower models vote in its group.

        See Note [Several models].
        """
        is_whole_job = self._layout.sharers.topology.nodes == 1
        narrower = [v for v in self._company().values() if is_whole_job and v._size < self._size]
        for votes in narrower:
            votes._wider = self._place
        try:
            yield
        finally:
            for votes in narrower:
                votes._wider = None

    def _company(self) -> dict[int, "Votes"]:
        """The models whose requests may come in a vote of this one. See Note [Several models]."""
        if self._is_alone:
            return {self.number: self}
        return {n: v for n, v in _models.items() if v.job is self.job and not v._is_alone}

    def _cast(self, request: Request, company: dict[int, "Votes"]) -> tuple[list[Request], Remark]:
        started, place, own = time.perf_counter(), self._wider or self._place, Remark.NONE
        for votes in company.values():
            if votes._place is place:
                own, votes.remarks = own | votes.remarks, Remark.NONE
        announced = min((n for n, votes in company.items() if votes._has_announced), default=0)
        wish = (request.kind * _BASE + request.model) * _BASE + request.unit
        with (
            self._interruptions.risking(Damage.GRADIENTS, sends=True),
            torch.inference_mode(False),
            record_function("zpp::lockstep"),
        ):
            ballots = place.groups.from_node((wish * _BASE + announced) << _REMARK_BITS | own)
        numbers = {ballot >> _REMARK_BITS for ballot in ballots}
        self._layout.count_vote(_BYTES, time.perf_counter() - started)
        requests = [
            Request(Kind(wish // _BASE**2), wish // _BASE % _BASE, wish % _BASE)
            for wish in sorted({number // _BASE for number in numbers})
        ]
        if all(each.kind in (Kind.PAUSE, Kind.STEP) for each in requests):
            self._has_announced = False
        elif announced and all(number % _BASE == announced for number in numbers):
            company[announced]._has_announced = False
            company[announced]._layout.exchange.begin_last_backward()
        return requests, Remark(functools.reduce(operator.or_, ballots) % (1 << _REMARK_BITS))


_models = weakref.WeakValueDictionary[int, Votes]()


def _settle(company: dict[int, Votes]) -> None:
    for votes in company.values():
        if votes._is_busy:
            votes.voter.settle()


def _check(requests: Sequence[Request], company: dict[int, Votes]) -> None:
    if any(request.model not in company for request in requests):
        raise RuntimeError(
            "another rank still runs a prepared model that this rank has deleted; call its "
            "optimizer.zero_grad() on all ranks before you delete it"
        )
    if len(requests) > 1 and all(each.kind in (Kind.PAUSE, Kind.STEP) for each in requests):
        raise Refusal(
            "some ranks called step() while others called zero_grad(), save(), load(), "
            "gathered(), full_state_dict() or the like, or did so for another model; all ranks "
            "must call these in the same order, so none belongs under `if rank == 0`"
        )
