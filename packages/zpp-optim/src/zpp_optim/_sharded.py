"""Stages 1 and 2: every rank has the whole model, and a part of the masters and their gradients.

Note [Gradient rounds]
In a *round*, every bucket of gradients leaves once, in a fixed order, with zeros for what a rank
does not have. Stage 1 has one round, in the step. Stage 2 has one in each `optimizer.backward`,
where a bucket leaves as soon as it is full, and frees its gradients. What comes after its bucket
has left, or from a plain `loss.backward()`, waits for the next round.

The ranks *meet* before a round and at the step, and say where they are. One that is at the step
joins the rounds of those that still run backwards, so their counts may differ.
"""

from collections import deque
from collections.abc import Sequence
from enum import IntEnum

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_optim._guards import absent_gradient, take
from zpp_optim._interruptions import Damage, Interruptions, Refusal
from zpp_optim._monitor import UNFROZEN, ParameterMonitor, hook_weakly
from zpp_optim._parallel import sum_over
from zpp_optim._segment import Finish, Segment, flat_view

_BUCKETS_IN_FLIGHT = 2


class _Flag(IntEnum):
    """The flags that ranks all-reduce with MAX when they meet. See Note [Gradient rounds]."""

    IN_BACKWARD = 0
    HAS_GRADIENTS = 1
    UNFROZEN = 2
    GRAD_WAS_RESET = 3
    DISCARDS = 4
    MINUS_DISCARDS = 5


class ShardedTransport:
    def __init__(
        self,
        group: dist.ProcessGroup,
        model_groups: Sequence[dist.ProcessGroup],
        stage: int,
        bucket_elements: int,
        static_scale: float | None,
        interruptions: Interruptions,
    ) -> None:
        self._interruptions = interruptions
        self.masters: list[Tensor] = []
        self._group, self._model_groups = group, model_groups
        self._stage, self._bucket_elements = stage, bucket_elements
        self._monitor = ParameterMonitor(static_scale, guarded=True)
        self._parameters = self._monitor.parameters
        self._segment_of: dict[int, Segment] = {}
        self._segments: list[Segment] = []
        self._buckets: list[tuple[Segment, int]] = []
        self._in_flight: deque[Finish] = deque()
        self._sent = self._discards = 0
        self._arrived: set[int] = set()
        self._used: set[int] = set()
        self._standing: dict[int, Tensor] = {}
        self._was_reset = self._had_round = self._is_in_step = False

    def add(self, parameters: Sequence[Tensor]) -> None:
        """Shard `parameters`, after broadcasting their values from the group's first rank."""
        first, by_dtype = len(self.masters), dict[torch.dtype, dict[int, Tensor]]()
        for index, parameter in reversed(list(enumerate(parameters, first))):  # as backward goes
            with flat_view(parameter) as weights:
                if len(weights):
                    data = weights.as_strided(weights.shape, (1,)).view(torch.uint8)
                    dist.broadcast(data, group=self._group, group_src=0)
            if parameter.requires_grad:
                by_dtype.setdefault(parameter.dtype, {})[index] = parameter
                if self._stage == 2:
                    hook_weakly(parameter.register_hook, self._withdraw, index)
        self._monitor.add(parameters)
        for alike in by_dtype.values():
            self._segments.append(Segment(alike, self._group, self._bucket_elements))
            self._segment_of.update(dict.fromkeys(alike, self._segments[-1]))
        for index, parameter in enumerate(parameters, first):
            segment, empty = self._segment_of.get(index), parameter.new_empty(0).float()
            self.masters.append(empty if segment is None else segment.masters[index])
        buckets = [(s, number) for s in self._segments for number in range(len(s.buckets))]
        # A bucket is full when backward reaches the earliest of its parameters.
        self._buckets = sorted(buckets, key=lambda b: -min(b[0].buckets[b[1]], default=0))

    def ranges(self) -> list[list[list[int]]]:
        return [
            [[piece.in_shard.start, piece.in_shard.stop] for piece in segment.owned(index)]
            if (segment := self._segment_of.get(index))
            else []
            for index in range(len(self.masters))
        ]

    def backward(self, loss: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
        if self._stage == 1:
            with self._monitor.backward():
                loss.backward(gradient, retain_graph)
            return
        self._meet(in_backward=True)
        try:
            with self._monitor.backward(self._on_gradient):
                loss.backward(gradient, retain_graph)
        finally:
            with self._interruptions.risking(Damage.GRADIENTS, sends=True):
                self._finish_round()
            for index in self._used:
                self._collect(index)
                parameter = self._parameters[index]
                parameter.grad = self._standing[index] = absent_gradient(parameter)

    def has_plain_gradients(self) -> bool:
        return self._monitor.has_misscaled()

    def adopt_edits(self) -> None:
        for index in self._monitor.edited():
            self._segment_of[index].adopt(index, self._parameters[index])

    def reduce(self) -> list[Tensor | None]:
        while (flags := self._meet(in_backward=False))[_Flag.IN_BACKWARD]:
            self._finish_round()
        if flags[_Flag.HAS_GRADIENTS]:
            self._finish_round()
        self._is_in_step = True
        return [
            self._segment_of[index].gradients[index] if used else None
            for index, used in enumerate(flags[len(_Flag) :])
        ]

    def sum(self, values: Tensor) -> Tensor:
        return sum_over([self._group, *self._model_groups], values)

    def publish(self) -> None:
        for segment, number in self._buckets:
            self._launch(segment.send_weights(number))
        self._drain()
        self._monitor.accept()

    def clear(self) -> None:
        self._discards = 0 if self._is_in_step else self._discards + self._had_round
        if self._had_round:
            self._in_flight.clear()  # An interrupted round may have left collectives here.
            self._arrived.clear()
            self._sent = 0
            for segment in self._segments:
                segment.clear()
        self._monitor.clear()
        self._used.clear()
        self._standing.clear()
        self._was_reset = self._had_round = self._is_in_step = False

    def _meet(self, *, in_backward: bool) -> list[int]:
        """All-reduce the `_Flag`s, followed by a used flag for each parameter.

        See Note [Gradient rounds].
        """
        for index in list(self._standing):
            self._withdraw(index)
        waiting = {i for i in self._monitor.trained if self._parameters[i].grad is not None}
        mine = {
            _Flag.IN_BACKWARD: in_backward,
            _Flag.HAS_GRADIENTS: bool(waiting) or any(s.has_staged for s in self._segments),
            _Flag.UNFROZEN: self._monitor.has_unfrozen(),
            _Flag.GRAD_WAS_RESET: self._was_reset,
            _Flag.DISCARDS: self._discards,
            _Flag.MINUS_DISCARDS: -self._discards,
        }
        used = [index in waiting or index in self._used for index in range(len(self.masters))]
        shared = self.masters[0].new_tensor([*mine.values(), *used], dtype=torch.int32)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
        flags: list[int] = shared.tolist()
        if flags[_Flag.UNFROZEN]:
            raise Refusal(UNFROZEN)
        if flags[_Flag.GRAD_WAS_RESET]:
            raise Refusal(
                "a .grad was reset between backward and step, as by model.zero_grad() or DDP, but "
                "stage 2 had sent that gradient already; use optimizer.zero_grad(), and no DDP"
            )
        if flags[_Flag.DISCARDS] != -flags[_Flag.MINUS_DISCARDS]:
            self.clear()
            self._discards = 0
            raise Refusal(
                "only some ranks discarded gradients with zero_grad(), so all have been discarded; "
                "in stage 2, call it on every rank, after equally many backward calls"
            )
        return flags

    def _withdraw(self, index: int) -> None:
        """Take the placeholder out of `.grad` before autograd writes there, or note a reset."""
        if (stand_in := self._standing.pop(index, None)) is not None:
            if self._parameters[index].grad is stand_in:
                self._parameters[index].grad = None
            else:
                self._was_reset = True

    def _collect(self, index: int) -> None:
        if (gradient := take(self._parameters[index])) is not None:
            self._segment_of[index].stage(index, gradient.detach())
            self._parameters[index].grad = None
            self._used.add(index)

    def _on_gradient(self, index: int) -> None:
        self._collect(index)
        self._arrived.add(index)
        while self._sent < len(self._buckets):
            segment, number = self._buckets[self._sent]
            if any(self._is_due(member) for member in segment.buckets[number]):
                break
            self._send_next()

    def _is_due(self, index: int) -> bool:
        return index not in self._arrived and self._parameters[index].requires_grad

    def _send_next(self) -> None:
        segment, number = self._buckets[self._sent]
        finish = segment.send_gradients(number)
        # Counted before the wait: if backward raises, `_finish_round` goes on with the next bucket.
        self._sent += 1
        self._launch(finish)

    def _finish_round(self) -> None:
        self._had_round = True
        while self._sent < len(self._buckets):
            segment, number = self._buckets[self._sent]
            for index in segment.buckets[number]:
                self._collect(index)
            self._send_next()
        self._drain()
        self._arrived.clear()
        self._sent = 0

    def _launch(self, finish: Finish) -> None:
        self._in_flight.append(finish)
        if len(self._in_flight) >= _BUCKETS_IN_FLIGHT:
            self._in_flight.popleft()()

    def _drain(self) -> None:
        while self._in_flight:
            self._in_flight.popleft()()
