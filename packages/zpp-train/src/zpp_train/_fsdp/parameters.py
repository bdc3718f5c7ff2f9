"""Parameters that are sharded over a node (in `world`, all ranks), and gathered unit by unit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zpp_optim._interruptions import Damage, Interruptions
from zpp_train._base.slots import Slot
from zpp_train._base.torch_internals import guard_compiled_hooks, is_in_backward, local
from zpp_train._fsdp import internals
from zpp_train._fsdp.calls import Calls
from zpp_train._fsdp.forwards import Forwards
from zpp_train._fsdp.gradients import UnitGradients
from zpp_train._fsdp.hpz_guard import HpzGuard
from zpp_train._fsdp.lockstep import Lockstep
from zpp_train._fsdp.pending_weights import PendingWeights
from zpp_train._fsdp.probe import check_fsdp
from zpp_train._fsdp.unit import Member, Unit
from zpp_train._guards.edits import EditGuard
from zpp_train._guards.placeholders import are_all_reset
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

_LOSS_ON_SHARDS = (
    "the loss has a term that was computed from parameters outside their unit's call, where in "
    "stage 3 they are shards. Compute it before the forward, inside "
    "`with zpp_train.gathered(model, optimizer):`, or choose Config(stage=2)"
)


class ShardedParameters:
    """A `Parameters`, the `Owner` of its units and the `Host` of its forwards."""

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
        model, sharers, offloads = plan.model, layout.sharers, plan.config.offload_parameters
        self.share = Share(sharers.topology.local_rank, sharers.topology.ranks_per_node)
        # Only operations on the shards themselves, such as full_tensor(), use the mesh's group.
        mesh = sharers.new_mesh(sharers.node_host if offloads else sharers.node)
        check_fsdp(mesh, groups.device)
        values = install_meta_parameters(
            model, plan.load(loader, groups, layout, self.share), plan.dtype
        )
        settle_frozen_layers(model, groups.device, plan.dtype)
        names = {module: name for name, module in model.named_modules()}
        self._units = [Unit(m, names[m], mesh, values, self, offloads=offloads) for m in plan.units]
        self._votes, self._is_reached, self._has_run = votes, False, False
        self.before_gradient: Callable[[], None] = lambda: None
        guard_compiled_hooks()
        self._track_shards()
        self._connect()
        self._calls = Calls(self._units)
        self._forwards = Forwards(self._units, self._calls, self)
        convert_inputs(plan, groups.device, self._forwards.generating)
        self.edits = EditGuard(model, plan.index_by_slot, self.shards_by_whole)
        self._pending = PendingWeights(
            self._trained(sharded=True), layout, self.edits, interruptions
        )

    def _trained(self, *, sharded: bool) -> dict[int, Tensor]:
        return {
            at: p for at, p in self._plan.trained().items() if isinstance(p, DTensor) == sharded
        }

    def _track_shards(self) -> None:
        """Point the exchange at the shards, which FSDP2 has moved. The loaded masters are kept."""
        exchange = self._layout.exchange
        for index, shard in self._trained(sharded=True).items():
            masters = exchange.masters[index].clone()
            # `.data` hides the exchange's writes from autograd's version counter, which would
            # otherwise invalidate the views that `to_local` has given out.
            exchange.track(index, local(shard).data)
            exchange.masters[index].copy_(masters)

    def _connect(self) -> None:
        plan, layout = self._plan, self._layout
        self._gradients = UnitGradients(
            self._units, plan.index_by_slot, plan.dtype, layout, self._reduce
        )
        self._lockstep = Lockstep(
            self._gradients.bundles,
            layout,
            self._votes,
            self._interruptions,
            self.before_gather,
            self._gradients.hold,
            overlaps=plan.config.overlap is not False,
            offloads=plan.config.offload_parameters,
        )
        self._replicas = Replicas(
            self._trained(sharded=False), layout, self._note_gradient, takes_gradients=True
        )
        self._guard_copies()

    def _guard_copies(self) -> None:
        units = self._units if self._layout.keeps_copies else ()
        shards = (member.shard for unit in units for member in unit.members)
        self._hpz = HpzGuard(shards, self._lockstep.drop_copies)

    # What the units call.

    def before_gather(self, unit: Unit) -> None:
        self._pending.receive(self._gradients.indices[unit])

    def allocate(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._pending.make_visible()
        return self._layout.sharers.empty(size, dtype)

    def gather(self, unit: Unit, whole: Tensor, shards: Tensor) -> None:
        self._lockstep.gather(unit, whole, shards)

    def take_gradient(self, unit: Unit, member: Member, gradient: Tensor) -> None:
        self._note_gradient()
        self._gradients.take(unit, member, gradient)

    def _note_gradient(self) -> None:
        self.before_gradient()
        self._reach()

    def _reach(self) -> None:
        self._is_reached = True

    def _reduce(self, unit: Unit) -> None:
        self._lockstep.reduce(unit)

    # What the forwards call.

    def before_forward(self) -> None:
        self._interruptions.check(Damage.GRADIENTS)
        self._hpz.check()
        self._has_run = True

    def after_forward(self, point: Kind | None) -> None:
        if point is not None:
            self._lockstep.meet(point)
            self._pending.receive()
        if not is_in_backward():
            self._gradients.show()

    # The step.

    def announce_last_backward(self) -> None:
        self._lockstep.announce_last_backward()

    @contextmanager
    def following(self, backward: Backward, *, is_own: bool) -> Iterator[None]:
        if any(isinstance(each, DTensor) for each in backward.inputs):
            backward.inputs = tuple(self._used_for(backward))
        if backward.is_nested:
            with self._calls.following(backward, self._reach):
                yield
            return
        self._gradients.hide()
        self._is_reached = is_own
        with ExitStack() as stack:
            stack.callback(self._after_backward)
            if stack.enter_context(self._calls.following(backward, self._reach)) or is_own:
                stack.enter_context(self._votes.leading())
                self._calls.gather_kept()
            try:
                yield
            except BaseException as error:
                if self._is_reached:
                    self._forget_pass()
                if "mixed torch.Tensor and DTensor" in str(error):
                    raise RuntimeError(_LOSS_ON_SHARDS) from error
                raise
            if self._is_reached:
                self._end_backward(backward, is_own=is_own)

    def add_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        for unit in self._units:
            for member in unit.members:
                if member.shard is parameter:
                    return self.take_gradient(unit, member, gradient)
        torch.autograd.backward(parameter, gradient.to(parameter.dtype))

    def has_gradients(self) -> bool:
        return self._gradients.has_any() or self._replicas.has_gradients()

    def has_direct_gradients(self) -> bool:
        return self._gradients.has_direct()

    def were_reset(self) -> bool:
        self._gradients.hide()
        were_reset = are_all_reset(self._gradients.placeholders, self._replicas.placeholders)
        self._gradients.show()
        return were_reset

    def check_gradients(self) -> None:
        self._gradients.placeholders.check()
        self._replicas.placeholders.check()

    def finish_gradients(self) -> None:
        self._gradients.close_all()
        self._lockstep.meet(Kind.STEP)
        self._gradients.deliver_direct()
        self._pending.receive()
        self._replicas.take_assigned()
        for bundle in self._replicas.bundles:
            self._lockstep.reductions.start(bundle)
        self._lockstep.reductions.finish()
        # A unit that stayed gathered, as the root does after a forward, would keep its old weights.
        self._forget_pass()
        self.release()
        self._calls.end_step()
        self._forwards.forget()

    def has_unsent(self) -> bool:
        return self._gradients.has_direct()

    def can_defer(self) -> bool:
        return not self._pending.has_views()

    def take_update(self, *, is_deferred: bool) -> None:
        self._calls.count_update()
        self._replicas.spread()
        self._hpz.accept_update()
        if is_deferred:
            self.edits.accept_weights(self._replicas.parameters.values())
            self._pending.expect()
        else:
            self.edits.accept_weights()

    def clear(self) -> None:
        self._gradients.clear()
        self._replicas.clear()

    def meet(self, point: Kind) -> None:
        self._lockstep.meet(point)

    def forget_passes(self) -> None:
        self._lockstep.forget_passes()

    def receive(self) -> None:
        self._pending.receive()

    def release(self, *, keeps_flags: bool = False) -> None:
        for unit in self._units:
            if keeps_flags:
                unit.keep_flags()
            unit.release()

    def shards_by_whole(self) -> dict[Tensor, Tensor]:
        members = (member for unit in self._units for member in unit.members)
        return {member.whole: member.shard for member in members if member.whole is not None}

    def accept_edits(self) -> None:
        self._calls.count_update()
        self._guard_copies()
        self.edits.accept_weights()

    def accept_freezing(self, values: dict[Slot, Tensor]) -> None:
        self._hpz.check()
        for unit in self._units:
            unit.follow_freezing(values)
        self._gradients.placeholders.remove_hooks()
        self._replicas.remove_hooks()
        self._connect()
        self.edits.accept_model()
        self._pending.shards = self._trained(sharded=True)

    def _used_for(self, backward: Backward) -> Iterator[Any]:
        """Yield `backward.inputs`, with shards swapped for the gathered parameters in the graph."""
        leaves = backward.leaves()
        wholes = {s: whole for whole, s in self.shards_by_whole().items() if whole in leaves}
        for each in backward.inputs:
            yield wholes.get(each, each)
            if each in wholes and each in leaves:
                if not backward.accumulates:
                    raise RuntimeError(_LOSS_ON_SHARDS)
                yield each

    def _end_backward(self, backward: Backward, *, is_own: bool) -> None:
        self._gradients.close_all()
        if not backward.has_met:  # Each rank waits once, however many models its loss has.
            backward.has_met = True
            self._lockstep.meet(Kind.END_BACKWARD)
        if not is_own and self._gradients.has_direct():
            self.before_gradient()
        self._gradients.deliver_direct()

    def _after_backward(self) -> None:
        self._gradients.show()
        for unit in self._units if self._is_reached else ():
            unit.mark_if_freed()

    def _forget_pass(self) -> None:
        self._gradients.hide()
        self._gradients.placeholders.withdraw()  # FSDP2 resets each shard's `.grad`.
        if self._has_run:
            internals.forget_pass(self._plan.model)
        self._gradients.show()
