"""The backward calls of one step, whether the optimizer runs them or the user does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto

from torch import Tensor

from zpp_optim._interruptions import Interruptions, Refusal
from zpp_train._parameters.backwards import Backward, follow_backwards, followers
from zpp_train._parameters.parameters import Parameters
from zpp_train._parameters.plan import Plan

CLIPPED = (
    "clip_grad_norm_() has averaged this step's gradients, so they can no longer change; call it "
    "after the step's last backward, just before step()"
)


class Phase(Enum):
    """Where a step is. `clear` ends every step, applied or not."""

    COLLECTING = auto()
    LAST_BACKWARD = auto()  # The last backward is announced, so gradients may leave the node.
    CLIPPED = auto()  # The gradients have been averaged and measured ahead of the step.
    UPDATING = auto()


class Accumulation:
    """A `Follower` of backwards, which knows the step's last one.

    Attributes:
        steps: `Config.accumulation_steps`.
        own: how many backwards of this step the optimizer has run.
        discard: the optimizer's method that drops the gradients. The reference is weak, since a
            model may outlive its optimizer.
    """

    def __init__(self, plan: Plan, parameters: Parameters, interruptions: Interruptions) -> None:
        self._plan, self._parameters, self._interruptions = plan, parameters, interruptions
        self.steps, self.ends_last = plan.config.accumulation_steps, plan.config.stage == 3
        self.discard: Callable[[], Callable[[], None] | None] = lambda: None
        self._is_own = self._clipped_any = False
        # The backward that is running, until it has brought its first gradient.
        self._fresh: Backward | None = None
        self.clear()
        parameters.before_gradient = self._before_gradient
        follow_backwards(self)

    def clear(self) -> None:
        self.phase, self._has_plain = Phase.COLLECTING, False
        self.own = self._plain = 0

    def backward(self, loss: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
        self._refuse_if_clipped()
        if self.own == self.steps and not self._parameters.has_gradients():
            self.own = 0  # In stage 0, the user has reset `.grad`.
        if self.own == self.steps:
            raise RuntimeError(
                f"this step has had its {self.own} backward call(s); call step(), "
                f"or correct Config.accumulation_steps"
            )
        if self.own + 1 == self.steps:
            self.begin_last_backward()
        self._parameters.check_gradients()
        self._has_plain, self._is_own = self.has_plain_gradients(), True
        try:
            loss.backward(gradient, retain_graph)
        finally:
            self._is_own = False
        self.own += 1

    def begin_last_backward(self) -> None:
        self._interruptions.check()
        self._refuse_if_clipped()
        self.phase = Phase.LAST_BACKWARD
        if self._plan.config.overlap is not False:
            self._parameters.announce_last_backward()

    def has_plain_gradients(self) -> bool:
        return self._has_plain or self._parameters.has_direct_gradients()

    def hold(self) -> None:
        """Note that the gradients are averaged, and that user code runs before the update."""
        self.phase, self._clipped_any = Phase.CLIPPED, self._parameters.has_gradients()

    def follow_reset(self) -> None:
        """After `model.zero_grad()`, which only resets each `.grad`, discard what zpp holds."""
        # After an interrupted step, only `optimizer.zero_grad()` may discard the gradients.
        if self._interruptions.damage:
            return
        # After clipping, zpp holds averaged copies of the gradients, even in stage 0.
        holds_copies = self.phase is Phase.CLIPPED and self._clipped_any
        is_void = holds_copies and not self._parameters.has_gradients()
        if (is_void or self._parameters.were_reset()) and (discard := self.discard()):
            discard()

    @contextmanager
    def following(self, backward: Backward) -> Iterator[None]:
        if not backward.is_nested:
            self.follow_reset()
            self._fresh = backward
        try:
            with self._parameters.following(backward, is_own=self._is_own):
                yield
        finally:
            if not backward.is_nested:
                self._fresh = None

    def _before_gradient(self) -> None:
        if self._is_own:
            return
        self._refuse_if_clipped()
        backward, self._fresh, self._has_plain = self._fresh, None, True
        if backward is None:
            return
        self._interruptions.check()
        self._plain += 1
        if self.own + self._plain == self.steps:
            # If two models' gradients left at once, nodes might launch them in different orders.
            others = (f for f in followers() if isinstance(f, Accumulation) and f is not self)
            if not any(other._may_overlap_in(backward) for other in others):
                self.begin_last_backward()

    def _may_overlap_in(self, backward: Backward) -> bool:
        if self._is_own or self.steps is None:
            return self._is_own
        own = (*self._plan.model.parameters(), *self._parameters.shards_by_whole())
        return not backward.leaves().isdisjoint(own)

    def _refuse_if_clipped(self) -> None:
        if self.phase is Phase.CLIPPED:
            raise Refusal(CLIPPED)
