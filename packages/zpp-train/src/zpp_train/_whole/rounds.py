"""Averaging whole gradients over the ranks of a node.

Note [Rounds]
In a *round*, the ranks of a node average every bundle once, in a fixed order. So ranks may run
different parts of the model, and need one vote for a round and none for a bundle. A bundle leaves
during backward once each of its parameters has had as many gradients as in any earlier round. That
is only a guess: a gradient that comes later waits for the next round, which the step asks for if
need be. A rank that has reached the step joins the rounds of the others, so ranks may run different
numbers of batches.

A round begins with a backward's first gradient. It ends with that backward, or before the next vote
of another model.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from zpp_optim._interruptions import Damage, Interruptions
from zpp_train._job.failures import waiting_for
from zpp_train._layouts.layout import Layout
from zpp_train._parameters.bundles import Bundle
from zpp_train._parameters.reductions import Reductions
from zpp_train._parameters.votes import Kind, Outcome, Votes


class Rounds:
    """See Note [Rounds]. `begin` runs before each round, and `fill` before a bundle leaves."""

    def __init__(
        self,
        bundles: Mapping[Bundle, Sequence[int]],
        layout: Layout,
        votes: Votes,
        interruptions: Interruptions,
        begin: Callable[[], None],
        fill: Callable[[Bundle], None],
    ) -> None:
        self._bundles, self._begin, self._fill = bundles, begin, fill
        self._votes, self._reductions = votes, Reductions(layout.sharers, overlaps=True)
        self._exchange, self._interruptions = layout.exchange, interruptions
        self._device: Any = torch.get_device_module(layout.sharers.device)
        self._unsent: deque[Bundle] = deque()
        self._counts = Counter[int]()
        self._most: Counter[int] | None = None
        self._is_open = self._may_open = False
        votes.voter = self

    @contextmanager
    def backward(self, wants_round: Callable[[], bool]) -> Iterator[None]:
        """Wraps one backward, which has at most one round. Another rank may begin that round."""
        self._counts, self._may_open = Counter(), True
        try:
            yield
        finally:  # The other ranks count on this round even if our backward has raised.
            if wants_round() and not self._interruptions.damage:
                self.open()
            self._may_open = False
            self._close()
        if self._counts:
            self._most = self._counts | (self._most or Counter())

    def open(self) -> None:
        if self._may_open:
            self._may_open = False
            with waiting_for("the other ranks of its node to call backward() or step()"):
                self._votes.ask(Kind.ROUND)

    def count(self, index: int) -> None:
        """Count a gradient for this master index, and send the bundles that are now ready."""
        self._counts[index] += 1
        while self._unsent and self._is_ready(self._unsent[0]):
            self._send_next()

    def serve(self, outcome: Outcome) -> None:
        for request in outcome.work:
            self._is_open, self._may_open, self._unsent = True, False, deque(self._bundles)
            if request == outcome.mine:
                self._begin()
            else:
                with self._on_any_stream():
                    self._begin()
                    self._close()

    def settle(self) -> None:
        if self._is_open:
            with self._on_any_stream():
                self._close()

    @contextmanager
    def _on_any_stream(self) -> Iterator[None]:
        """Synchronize around the block, since another model's vote may run it on any stream."""
        self._device.synchronize()
        yield
        self._device.synchronize()

    def _close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        while self._unsent:
            self._send_next()
        if not self._interruptions.damage:
            with self._interruptions.risking(Damage.GRADIENTS, sends=True):
                self._reductions.finish()
                self._exchange.end_last_backward()

    def _is_ready(self, bundle: Bundle) -> bool:
        most = self._most
        return all(self._counts[at] >= (most[at] if most else 1) for at in self._bundles[bundle])

    @torch.inference_mode(False)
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
