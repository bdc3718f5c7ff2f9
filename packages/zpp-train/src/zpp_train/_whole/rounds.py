"""Averaging whole gradients over the ranks of a node.

Note [Rounds]
In a *round*, every bundle crosses the node once, in a fixed order. So ranks may run different parts
of the model, and need one vote for a round and none for a bundle. A bundle leaves during backward
once each of its parameters has had as many gradients as in any earlier round. That is a forecast: a
gradient that comes later waits for the next round, which the step asks for if need be. A rank that
has reached the step joins the rounds of the others, so ranks may run different numbers of batches.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from zpp_optim._interruptions import Damage, Interruptions
from zpp_train._job.failures import waiting_for
from zpp_train._layouts.layout import Layout
from zpp_train._parameters.bundles import Bundle
from zpp_train._parameters.reductions import Reductions
from zpp_train._parameters.votes import Kind, Request, Votes, all_wait


class Rounds:
    """See Note [Rounds]. `begin` runs before each round, and `fill` before a bundle leaves."""

    def __init__(
        self,
        bundles: Mapping[Bundle, Sequence[int]],
        layout: Layout,
        interruptions: Interruptions,
        begin: Callable[[], None],
        fill: Callable[[Bundle], None],
    ) -> None:
        self._bundles, self._begin, self._fill = bundles, begin, fill
        self.votes, self._reductions = Votes(layout), Reductions(layout.sharers, overlaps=True)
        self._exchange, self._interruptions = layout.exchange, interruptions
        self._unsent: deque[Bundle] = deque()
        self._counts = Counter[int]()
        self._most: Counter[int] | None = None

    @contextmanager
    def round(self) -> Iterator[None]:
        """A round that the gradients of a backward inside it set going."""
        with waiting_for("the other ranks of its node to call backward() or step()"):
            self.votes.cast(Request(Kind.REDUCE))
        with self._running():
            yield

    def count(self, index: int) -> None:
        """The parameter with this master index has had a gradient."""
        self._counts[index] += 1
        while self._unsent and self._is_ready(self._unsent[0]):
            self._send_next()

    def meet(self, point: Kind) -> None:
        self.votes.meet(point, self._join)

    def _join(self, requests: list[Request]) -> None:
        if not all_wait(requests):
            with self._running():
                pass

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._begin()
        self._counts, self._unsent = Counter(), deque(self._bundles)
        try:
            yield
        finally:  # The other ranks are in this round even if our backward has raised.
            while self._unsent:
                self._send_next()
            if not self._interruptions.damage:
                with self._interruptions.risking(Damage.GRADIENTS, sends=True):
                    self._reductions.finish()
                    self._exchange.end_last_backward()
        if self._counts:
            self._most = self._counts | (self._most or Counter())

    def _is_ready(self, bundle: Bundle) -> bool:
        most = self._most
        return all(self._counts[at] >= (most[at] if most else 1) for at in self._bundles[bundle])

    @torch.no_grad()
    def _send_next(self) -> None:
        bundle = self._unsent.popleft()
        try:
            with (
                self._interruptions.risking(Damage.GRADIENTS, sends=True),
                waiting_for("the gradients of its node"),
            ):
                self._fill(bundle)
                self._reductions.start(bundle)
        except BaseException:
            self._unsent.clear()  # The ranks are out of step, so more messages could only hang.
            raise
