"""Whole, plain parameters. A forward sends no message, so any rank can run one alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from zpp_optim._interruptions import Interruptions
from zpp_train._base.slots import Slot, find_slots, put
from zpp_train._guards.edits import EditGuard
from zpp_train._job.groups import ModelGroups
from zpp_train._layouts.layout import Layout
from zpp_train._loading.loader import WeightLoader
from zpp_train._loading.meta_parameters import install_meta_parameters, settle_frozen_layers
from zpp_train._loading.shards import Share
from zpp_train._parameters.backwards import Backward
from zpp_train._parameters.inputs import convert_inputs
from zpp_train._parameters.plan import Plan
from zpp_train._parameters.replicas import Replicas
from zpp_train._parameters.votes import Kind, Votes
from zpp_train._whole.gradients import KeptGradients, TakenGradients
from zpp_train._whole.rounds import Rounds


class WholeParameters:
    """A `Parameters`. Parameters that were not on the meta device stay the same objects."""

    share = Share(0, 1)

    def __init__(
        self,
        plan: Plan,
        loader: WeightLoader,
        groups: ModelGroups,
        layout: Layout,
        votes: Votes,
        interruptions: Interruptions,
    ) -> None:
        self._plan, self._layout, self._interruptions = plan, layout, interruptions
        loaded = plan.load(loader, groups, layout, self.share)
        for parameter, values in list(loaded.items()):
            if isinstance(values, Tensor) and not parameter.is_meta:
                parameter.data = values
                del loaded[parameter]
        self._fill(install_meta_parameters(plan.model, loaded, plan.dtype))
        settle_frozen_layers(plan.model, groups.device, plan.dtype)
        self._votes, self._is_last, self._is_reached = votes, False, False
        self.before_gradient: Callable[[], None] = lambda: None
        self._connect()
        convert_inputs(plan, groups.device, nullcontext)
        self.edits = EditGuard(plan.model, plan.index_by_slot)

    def _fill(self, values: dict[Slot, Tensor]) -> None:
        for meta, slots in find_slots(self._plan.model.modules()).items():
            if slots[0] in values:
                put(slots, nn.Parameter(values[slots[0]], meta.requires_grad))

    def _connect(self) -> None:
        config, layout = self._plan.config, self._layout
        self._replicas = replicas = Replicas(
            self._plan.trained(),
            layout,
            lambda: self.before_gradient(),
            self._after_gradient,
            takes_gradients=config.stage > 0,
        )
        is_final = layout.sharers.topology.world_size == 1 and config.precision != "fp16"
        self._gradients = gradients = (
            TakenGradients(replicas)
            if config.stage
            else KeptGradients(replicas, layout, is_final=is_final)
        )
        self._rounds = Rounds(
            replicas.bundles,
            layout,
            self._votes,
            self._interruptions,
            gradients.begin_round,
            gradients.fill,
        )

    def announce_last_backward(self) -> None:
        self._is_last = True
        self._votes.announce_last_backward()

    @contextmanager
    def following(self, backward: Backward, *, is_own: bool) -> Iterator[None]:
        if backward.is_nested:
            yield
            return
        if is_own:
            self._replicas.take_assigned()
        self._is_reached = is_own
        with self._rounds.backward(self._wants_round):
            yield

    def add_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        torch.autograd.backward(parameter, gradient.to(parameter.dtype))

    def has_gradients(self) -> bool:
        return self._replicas.has_gradients()

    def has_direct_gradients(self) -> bool:
        return False

    def were_reset(self) -> bool:
        return self._gradients.were_reset()

    def check_gradients(self) -> None:
        self._replicas.placeholders.check()

    def finish_gradients(self) -> None:
        self._replicas.take_assigned()
        if self._gradients.has_unsent():
            with self._rounds.backward(lambda: True):
                pass
        self._votes.meet(Kind.STEP)

    def has_unsent(self) -> bool:
        return self._gradients.has_unsent()

    def can_defer(self) -> bool:
        """Whoever reads a plain parameter cannot be made to wait for it."""
        return False

    def take_update(self, *, is_deferred: bool) -> None:
        self._replicas.spread()
        self.edits.accept_weights()

    def clear(self) -> None:
        self._is_last = False
        self._gradients.clear()
        self._replicas.clear()

    def meet(self, point: Kind) -> None:
        self._votes.meet(point)

    def forget_passes(self) -> None:
        """No collective is forecast."""

    def receive(self) -> None:
        """No update is ever deferred."""

    def release(self, *, keeps_flags: bool = False) -> None:
        """Nothing is ever gathered."""

    def shards_by_whole(self) -> dict[Tensor, Tensor]:
        return {}

    def accept_edits(self) -> None:
        self.edits.accept_weights()

    def accept_freezing(self, values: dict[Slot, Tensor]) -> None:
        self._fill(values)
        self._replicas.remove_hooks()
        self._connect()
        self.edits.accept_model()

    def _wants_round(self) -> bool:
        return self._is_reached and self._gradients.wants_round(is_last=self._is_last)

    def _after_gradient(self, index: int) -> None:
        self._is_reached = True
        self._gradients.arrived(index)
        if self._wants_round():
            self._rounds.open()
        self._rounds.count(index)
