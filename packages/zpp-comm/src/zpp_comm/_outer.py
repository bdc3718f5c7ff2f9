"""Local steps, as the network sees them.

Note [Local steps]
Each node trains its own fp32 weights. All nodes also hold one bit-identical *anchor*, and each owns
a range of the *outer masters* and their momentum. Once in a round, at its own step, each fragment
crosses:

1. Each node sends its *change*, the anchor less its weights, to the owners. Training goes on.
2. One leg later, an owner takes a Nesterov step on the mean change, and sends the difference
   between its outer masters and the anchor. Every node adds that to the anchor.
3. Another leg later, each node adds the new anchor less what it had when the fragment left. So it
   keeps what it has learned meanwhile.

A *leg* is the fixed number of steps that each direction is given. Only the third action touches the
weights, and it happens at a fixed step. So the first two may complete earlier, as they do before a
checkpoint, and no result depends on when a message arrives.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zpp_comm._crossing import Crossing
from zpp_comm._gradient_messages import GradientMessages
from zpp_comm._groups import Groups
from zpp_comm._isotropy import Isotropy
from zpp_comm._reduction import BUCKETS_IN_FLIGHT
from zpp_comm._transfer import Meter, drain
from zpp_comm._weight_messages import WeightMessages
from zpp_core import Piece, Traffic
from zpp_core._fragments import Fragments


class OuterSettings(NamedTuple):
    """The formats of the two legs, the Nesterov step, and whether legs overlap with training."""

    gradients: str
    weights: str
    lr: float
    momentum: float
    overlaps: bool


class OuterExchange:
    """See Note [Local steps]. All ranks call the methods together, starting with `restart`.

    `weights` are this rank's flat fp32 shards, by tensor. The changes of the `isotropic` tensors,
    each of which must lie in one fragment, are sent with equal singular values.

    All that crosses between nodes is a `Transfer` on `groups.link`, which may have all ranks by
    their rank in the topology. Only `_send` uses collectives, and only inside the node.

    Attributes:
        shares: each node's weight in the mean, which `_turn` reads. By default it is the node's
            fraction of the ranks.
        steps: the count of `advance` calls.
        is_agreed: whether all nodes have the anchor as their weights.
        changed: the tensors whose weights this has written. The caller empties it.
    """

    def __init__(
        self,
        fragments: Fragments,
        groups: Groups,
        weights: Sequence[Tensor],
        isotropic: Collection[int],
        settings: OuterSettings,
    ) -> None:
        self._weights, self._isotropic, self._meter = weights, frozenset(isotropic), Meter()
        self.anchors = [torch.empty_like(shard) for shard in weights]
        self._is_trained = [True] * len(weights)
        self._crossings: deque[Crossing] = deque()
        self._sent: Any = Counter()
        self.steps, self.is_agreed, self.changed = 0, True, set[int]()
        self._lay_out(fragments, groups, settings)
        weakref.finalize(self, drain, self._crossings)

    def _lay_out(self, fragments: Fragments, groups: Groups, settings: OuterSettings) -> None:
        """Build all that depends on the set of nodes. The outer state starts as zeros."""
        self.fragments, self._groups, self._settings = fragments, groups, settings
        self._masters, self._momentum = self._weights[0].new_zeros(2, fragments.row_size)
        self._pieces: list[list[Piece]] = [[] for _ in self._weights]
        for piece in (piece for bucket in fragments.buckets for piece in bucket.pieces):
            self._pieces[piece.tensor].append(piece)
        self._isotropy = Isotropy(fragments, groups, self._isotropic)
        self.shares: Sequence[float] = fragments.topology.shares
        self._wires = [
            GradientMessages(fragments, bucket, groups, self._meter, settings.gradients)
            for bucket in fragments.buckets
        ]
        anchors = dict(enumerate(self.anchors))
        self._messages = WeightMessages(
            fragments, groups, self._meter, settings.weights, torch.float32, self._masters, anchors
        )

    @property
    def traffic(self) -> Traffic:
        """Since the start of the last `advance`."""
        self._sent.update(self._meter.take())
        return Traffic(**self._sent)

    def restart(self) -> None:
        """Make the weights, which must be equal on all nodes, the anchor. The momentum stays."""
        drain(self._crossings)
        self._crossings.clear()
        for tensor, (anchor, shard) in enumerate(zip(self.anchors, self._weights, strict=True)):
            anchor.copy_(shard)
            for piece in self._owned(tensor):
                self._masters[piece.in_row] = shard[piece.in_shard]
        self.is_agreed = True

    def advance(self) -> None:
        """Move the fragments on. Skipped steps call it too, so that all nodes count alike."""
        self._meter.take()
        self.steps, self.is_agreed, self._sent = self.steps + 1, False, Counter()
        leg = self.fragments.leg
        for fragment in self.fragments.leaving(self.steps):
            self._send(fragment, is_plain=False)
        if not self._settings.overlaps:
            self._complete_legs()
        for crossing in self._crossings:
            if self.steps - crossing.left_at >= leg:
                self._turn(crossing)
        while self._crossings and self.steps - self._crossings[0].left_at >= 2 * leg:
            self._finish_oldest()

    def settle(self) -> None:
        """Let all that is on its way arrive. It changes no weight, and no later result."""
        self._complete_legs()

    def _complete_legs(self) -> None:
        for run in (self._turn, self._arrive):
            for crossing in self._crossings:
                run(crossing)

    def synchronize(self) -> None:
        """Give every node the mean of their weights, as nearly as the formats can send it."""
        self._complete_legs()
        while self._crossings:
            self._finish_oldest()
        for fragment in range(len(self._wires)):
            self._send(fragment, is_plain=True)
            if len(self._crossings) > BUCKETS_IN_FLIGHT // 2:
                self._turn(self._crossings[-1 - BUCKETS_IN_FLIGHT // 2])
            if len(self._crossings) > BUCKETS_IN_FLIGHT:
                self._finish_oldest()
        self._complete_legs()
        self._crossings.clear()
        for tensor, (anchor, shard) in enumerate(zip(self.anchors, self._weights, strict=True)):
            if self._is_trained[tensor]:
                shard.copy_(anchor)
                self.changed.add(tensor)
        self.is_agreed = True

    def visit_anchor(self) -> Callable[[], None]:
        """After `settle`: make the anchor this node's weights, until the result is called.

        Meanwhile the nodes agree, and take no step. Afterwards all is as it was, bit for bit.
        """
        own = [shard.to("cpu", copy=True) for shard in self._weights]
        crossings, was_agreed = list(self._crossings), self.is_agreed

        def take(values: Sequence[Tensor], *, is_agreed: bool) -> None:
            self.is_agreed = is_agreed
            for tensor in filter(self._is_trained.__getitem__, range(len(values))):
                self._weights[tensor].copy_(values[tensor])
                self.changed.add(tensor)

        def go_back() -> None:
            self._crossings.extend(crossings)
            take(own, is_agreed=was_agreed)

        self._crossings.clear()
        take(self.anchors, is_agreed=True)
        return go_back

    def leave_out(self, tensors: Collection[int]) -> None:
        """Stop training `tensors`, while the nodes agree. A fragment with no others is not sent."""
        for tensor in tensors:
            self._is_trained[tensor] = False

    # What a checkpoint needs. Pieces are given in the order of the fragments.

    def owned_state(self, tensor: int) -> tuple[list[Piece], Tensor, Tensor]:
        """This rank's pieces, and views of their outer masters and momentum, end to end."""
        pieces = self._owned(tensor)
        in_row = slice(pieces[0].row_start, pieces[-1].in_row.stop) if pieces else slice(0)
        return pieces, self._masters[in_row], self._momentum[in_row]

    def arrived(self, tensor: int) -> dict[Piece, Tensor]:
        """After `settle`: what has still to be added to the weights."""
        waiting = {p: values for each in self._crossings for p, values in each.values.items()}
        return {piece: waiting[piece] for piece in self._pieces[tensor] if piece in waiting}

    def resume(self, steps: int, arrived: Callable[[int], Tensor]) -> None:
        """After `restart`, restore the fragments that were in flight after step `steps`.

        `arrived` gives what has still to be added to a tensor's shard. The saving job may have had
        other fragments, so any part that would not be in flight in this job is added at once.
        """
        self.steps, waiting = steps, dict[Piece, Crossing]()
        for step in range(steps - 2 * self.fragments.leg + 1, steps + 1):
            for fragment in self.fragments.leaving(step):
                self._crossings.append(crossing := Crossing(fragment, step, {}))
                waiting.update(dict.fromkeys(self.fragments.buckets[fragment].pieces, crossing))
        for tensor in filter(self._is_trained.__getitem__, range(len(self._weights))):
            values = arrived(tensor)
            self.changed.add(tensor)
            for piece in self._pieces[tensor]:
                if piece in waiting:
                    waiting[piece].values[piece] = values[piece.in_shard].clone()
                else:
                    self._weights[tensor][piece.in_shard] += values[piece.in_shard]

    def _owned(self, tensor: int) -> list[Piece]:
        return [p for p in self._pieces[tensor] if p.node == self.fragments.topology.node]

    def _send(self, fragment: int, *, is_plain: bool) -> None:
        bucket, groups = self.fragments.buckets[fragment], self._groups
        if not (tensors := [t for t in bucket.tensors if self._is_trained[t]]):
            return
        pieces = [piece for piece in bucket.pieces if self._is_trained[piece.tensor]]
        evened = {
            t: difference(self.anchors[t], self._weights[t]).to(groups.device)
            for t in tensors
            if t in self._isotropic and not is_plain
        }
        self._isotropy.apply(evened)
        sizes = [chunk.size for chunk in bucket.chunks]
        chunks = groups.empty((sum(sizes),), torch.float32).zero_().split_with_sizes(sizes)
        for piece in pieces:
            tensor, part = piece.tensor, piece.in_shard
            start = piece.row_start - bucket.chunks[piece.node].row_start
            chunks[piece.node][start : start + piece.size] = (
                evened[tensor][part]
                if tensor in evened
                else difference(self.anchors[tensor][part], self._weights[tensor][part])
            )
        stream = (2 * self.steps + is_plain) * len(self._wires) + fragment
        sent = self._wires[fragment].send(chunks, stream)
        own_change = chunks[self.fragments.topology.node].clone()
        values = {p: self._weights[p.tensor][p.in_shard].clone() for p in pieces if not is_plain}
        crossing = Crossing(fragment, self.steps, values, stream, is_plain, (own_change, sent))
        self._crossings.append(crossing)

    def _turn(self, crossing: Crossing) -> None:
        """The owner's step, between the two legs."""
        if crossing.outward is None:
            return
        bucket, (mean, sent) = self.fragments.buckets[crossing.fragment], crossing.outward
        self._wires[crossing.fragment].average(sent, mean, self.shares)
        mean = mean.to(self._masters.device)
        if not crossing.is_plain:
            momentum = self._momentum[bucket.in_row].mul_(self._settings.momentum).add_(mean)
            mean.add_(momentum, alpha=self._settings.momentum).mul_(self._settings.lr)
        self._masters[bucket.in_row] -= mean
        crossing.homeward = self._messages.send(
            crossing.fragment, self._is_trained, crossing.stream
        )
        crossing.outward = None

    def _arrive(self, crossing: Crossing) -> None:
        if crossing.homeward is None:
            return
        crossing.homeward.transfer.wait()
        self._messages.read(crossing.homeward)
        crossing.homeward = None
        for piece, before in crossing.values.items():
            crossing.values[piece] = difference(self.anchors[piece.tensor][piece.in_shard], before)

    def _finish_oldest(self) -> None:
        self._arrive(crossing := self._crossings[0])
        self._crossings.popleft()
        for piece, values in crossing.values.items():
            self._weights[piece.tensor][piece.in_shard] += values
        tensors = self.fragments.buckets[crossing.fragment].tensors
        self.changed.update(filter(self._is_trained.__getitem__, tensors))


def difference(first: Tensor, second: Tensor) -> Tensor:
    """`first - second`, but 0 for equal infinities, which a mask may hold on purpose."""
    return (first - second).masked_fill_(first == second, 0)
