"""Whole, plain parameters. A forward sends no message, so any rank can run one alone."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch import Tensor, nn

from zpp_optim._interruptions import Interruptions
from zpp_train._base.slots import Slot, find_slots, put
from zpp_train._guards.edits import EditGuard
from zpp_train._job.groups import ModelGroups
from zpp_train._layouts.layout import Layout
from zpp_train._loading.loader import WeightLoader
from zpp_train._loading.meta_parameters import install_meta_parameters, settle_frozen_layers
from zpp_train._loading.shards import Share
from zpp_train._parameters.inputs import convert_inputs
from zpp_train._parameters.plan import Plan
from zpp_train._parameters.replicas import Replicas
from zpp_train._parameters.votes import Kind
from zpp_train._whole.gradients import KeptGradients, TakenGradients
from zpp_train._whole.rounds import Rounds


class WholeParameters:
    """A `Parameters`. Those that came with their values stay the same objects."""

    share = Share(0, 1)

    def __init__(
        self,
        plan: Plan,
        loader: WeightLoader,
        groups: ModelGroups,
        layout: Layout,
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
        self._is_collecting = self._has_plain = False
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
            self._plan.trained(), layout, self._on_gradient, takes_gradients=config.stage > 0
        )
        is_final = layout.sharers.topology.world_size == 1 and config.precision != "fp16"
        self._gradients = gradients = (
            TakenGradients(replicas)
            if config.stage
            else KeptGradients(replicas, layout, is_final=is_final)
        )
        self._rounds = Rounds(
            replicas.bundles, layout, self._interruptions, gradients.begin_round, gradients.fill
        )

    def announce_last_backward(self) -> None:
        self._rounds.votes.announce_last_backward()

    @contextmanager
    def collecting(self, loss: Tensor, *, is_last: bool) -> Iterator[None]:
        self.check_gradients()
        self._replicas.take_assigned()
        is_round = self._gradients.wants_round(is_last=is_last)
        self._is_collecting = True
        try:
            with self._rounds.round() if is_round else nullcontext():
                yield
        finally:
            self._is_collecting = False

    def has_gradients(self) -> bool:
        return self._replicas.has_gradients()

    def has_plain_gradients(self) -> bool:
        return self._has_plain

    def check_gradients(self) -> None:
        self._replicas.placeholders.check()

    def finish_gradients(self) -> None:
        self._replicas.take_assigned()
        if self._gradients.has_unsent():
            with self._rounds.round():
                pass
        self._rounds.meet(Kind.STEP)

    def has_unsent(self) -> bool:
        return self._gradients.has_unsent()

    def can_defer(self) -> bool:
        """Whoever reads a plain parameter cannot be made to wait for it."""
        return False

    def take_update(self, *, is_deferred: bool) -> None:
        self._replicas.spread()
        self.edits.accept_weights()

    def clear(self) -> None:
        self._has_plain = False
        self._gradients.clear()
        self._replicas.clear()

    def meet(self, point: Kind) -> None:
        self._rounds.meet(point)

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

    def _on_gradient(self, index: int) -> None:
        self._has_plain |= not self._is_collecting
        self._gradients.arrived(index)
        self._rounds.count(index)
