"""Parameters that are sharded over the ranks of a node, and gathered one unit at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from zpp_optim._interruptions import Damage, Interruptions
from zpp_train._base.slots import Slot
from zpp_train._base.torch_internals import local
from zpp_train._fsdp import internals
from zpp_train._fsdp.backward_entries import BackwardEntryHooks
from zpp_train._fsdp.gradients import UnitGradients
from zpp_train._fsdp.hpz_guard import HpzGuard
from zpp_train._fsdp.lockstep import Lockstep
from zpp_train._fsdp.pending_weights import PendingWeights
from zpp_train._fsdp.probe import check_fsdp
from zpp_train._fsdp.unit import Member, Unit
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


class ShardedParameters:
    """A `Parameters`, and the `Owner` of its units. The few special parameters stay whole."""

    def __init__(
        self,
        plan: Plan,
        loader: WeightLoader,
        groups: ModelGroups,
        layout: Layout,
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
        self._root, self._run_root_hooks = self._units[-1], _hooks_alone(model)
        self._is_collecting = self._has_plain = self._has_run = False
        self._was_gathered = self._is_generating = False
        self._track_shards()
        self._connect()
        self._entries = BackwardEntryHooks([unit for unit in self._units if unit.members])
        model.register_forward_pre_hook(self._before_forward, prepend=True)
        model.register_forward_hook(self._after_forward)
        convert_inputs(plan, groups.device, self._generating)
        self.edits = EditGuard(model, plan.index_by_slot)
        self._pending = PendingWeights(
            self._trained(sharded=True), layout, self.edits, interruptions
        )

    def _trained(self, *, sharded: bool) -> dict[int, Tensor]:
        return {
            at: p for at, p in self._plan.trained().items() if isinstance(p, DTensor) == sharded
        }

    def _track_shards(self) -> None:
        """The shards have moved to FSDP2's memory. The masters stay as they were loaded."""
        exchange = self._layout.exchange
        for index, shard in self._trained(sharded=True).items():
            masters = exchange.masters[index].clone()
            # A write that autograd counted would spoil the views that `to_local` has given out.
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
            self._interruptions,
            self.before_gather,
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

    def _note_gradient(self, *_: object) -> None:
        self._has_plain |= not self._is_collecting

    def _reduce(self, unit: Unit) -> None:
        self._lockstep.reduce(unit)

    # The model's forward and generate.

    def _before_forward(self, *_: object) -> None:
        self._interruptions.check(Damage.GRADIENTS)
        self._hpz.check()
        self._was_gathered, self._has_run = self._root.is_gathered, True

    def _after_forward(self, *_: object) -> None:
        self._lockstep.meet(Kind.END_FORWARD)
        self._pending.receive()
        # Otherwise an edit after an evaluation would go to the gathered copy, and be lost with it.
        if not (torch.is_grad_enabled() or self._was_gathered or self._is_generating):
            self._root.release()

    @contextmanager
    def _generating(self) -> Iterator[None]:
        if self._is_generating:  # A wrapper's generate has called its model's.
            yield
            return
        self._before_forward()
        if not (was_gathered := self._was_gathered):
            self.before_gather(self._root)
            with torch.inference_mode(False), torch.no_grad():
                self._run_root_hooks()
            self._root.follow_gather()
        self._is_generating = True
        try:
            yield
        finally:
            self._is_generating = False
            if not was_gathered:
                self._root.release()
        self._lockstep.meet(Kind.END_GENERATE)

    # The step.

    def announce_last_backward(self) -> None:
        self._lockstep.votes.announce_last_backward()

    @contextmanager
    def collecting(self, loss: Tensor, *, is_last: bool) -> Iterator[None]:
        self.check_gradients()
        self._has_plain = self.has_plain_gradients()
        self._entries.guard(loss)
        self._is_collecting = True
        try:
            yield
        except BaseException:
            self._forget_pass()
            raise
        finally:
            self._is_collecting = False
        self._settle(Kind.END_BACKWARD)

    def has_gradients(self) -> bool:
        return self._gradients.has_any() or self._replicas.has_gradients()

    def has_plain_gradients(self) -> bool:
        return self._has_plain or self._gradients.has_direct()

    def check_gradients(self) -> None:
        self._gradients.placeholders.check()
        self._replicas.placeholders.check()

    def finish_gradients(self) -> None:
        self._settle(Kind.STEP)
        self._pending.receive()
        self._replicas.take_assigned()
        for bundle in self._replicas.bundles:
            self._lockstep.reductions.start(bundle)
        self._lockstep.reductions.finish()
        # A unit that stayed gathered, as the root does after a forward, would keep its old weights.
        self._forget_pass()
        self.release()
        self._entries.forget()

    def has_unsent(self) -> bool:
        return self._gradients.has_direct()

    def can_defer(self) -> bool:
        return not self._pending.has_views()

    def take_update(self, *, is_deferred: bool) -> None:
        self._replicas.spread()
        self._hpz.accept_update()
        if is_deferred:
            self.edits.accept_weights(self._replicas.parameters.values())
            self._pending.expect()
        else:
            self.edits.accept_weights()

    def clear(self) -> None:
        self._has_plain = False
        self._gradients.clear()
        self._replicas.clear()

    def meet(self, point: Kind) -> None:
        self._lockstep.meet(point)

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

    def _settle(self, point: Kind) -> None:
        """Bring every gradient of a sharded parameter that the node has into the exchange."""
        self._gradients.close_all()
        self._lockstep.meet(point)
        self._gradients.deliver_direct()

    def _forget_pass(self) -> None:
        self._gradients.placeholders.withdraw()  # FSDP2 resets each shard's `.grad`.
        if self._has_run:
            internals.forget_pass(self._plan.model)


def _hooks_alone(model: nn.Module) -> Callable[[], Any]:
    """A function that does what FSDP2 does around a call of the model, and runs nothing."""
    vars(model)["zpp_nothing"] = lambda: None
    register_fsdp_forward_method(model, "zpp_nothing")
    method: Callable[[], Any] = vars(model).pop("zpp_nothing")
    return method
