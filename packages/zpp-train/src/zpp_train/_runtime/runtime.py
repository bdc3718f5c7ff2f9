"""A layout as the optimizer sees it: a gradient's way from backward to the new weight."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from zpp_core import Traffic
from zpp_train._base.config import hpz_size
from zpp_train._base.fingerprints import checksums
from zpp_train._base.torch_internals import local
from zpp_train._checkpoint.background import Background
from zpp_train._fsdp.backward_entries import SideExits
from zpp_train._fsdp.generation import Generation
from zpp_train._fsdp.hpz_guard import HpzGuard
from zpp_train._fsdp.internals import end_backward, is_gathered
from zpp_train._fsdp.lockstep import Lockstep, Phase
from zpp_train._fsdp.sharding import ShardedModel
from zpp_train._guards.edits import EditGuard, changed_after_prepare
from zpp_train._job.agreement import from_all_ranks
from zpp_train._job.failures import waiting_for


class Runtime:
    """A `zpp_optim.Transport`."""

    def __init__(self, model: ShardedModel, watch: EditGuard) -> None:
        self.model = model
        self._exchange = model.exchange
        self.watch, self.background = watch, Background()
        self.damaged: set[Path] = set()  # checkpoints that resume() has passed over
        self._edited: str | None = None
        self._lockstep = Lockstep(model)
        self._arrivals = model.arrivals
        self._arrivals.follow(watch)
        self._knows_last = False
        self._side_exits = SideExits(model.units)
        self.accumulation_steps = model.config.accumulation_steps
        self.backwards = 0
        self._is_in_step = self._had_plain = False
        self._stamps = self._gradient_stamps()
        masters = self._exchange.masters
        self.masters = [
            masters[0].new_empty(0) if tensor is None else masters[tensor]
            for tensor in model.tensors
        ]
        self._world_traffic = Traffic()
        self._was_gathered = False
        model.root.register_forward_pre_hook(self._before_forward, prepend=True)
        model.root.register_forward_hook(self._after_forward)
        self._guard = None
        if hpz_size(model.config, model.topology) not in (None, model.topology.world_size):
            self._guard = HpzGuard(model.units, self._lockstep.drop_copies)
            model.root.register_forward_pre_hook(self._guard.check, prepend=True)
        self._generation = Generation(model, self._lockstep, self._guard)

    @property
    def traffic(self) -> Traffic:
        return self._exchange.traffic if self.model.world is None else self._world_traffic

    def backward(self, loss: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
        if self.backwards == self.accumulation_steps:
            raise RuntimeError(
                f"this step has had its {self.backwards} backward call(s); call step(), "
                f"or correct Config.accumulation_steps"
            )
        self._withdraw_placeholders()
        self._had_plain = self.has_plain_gradients()
        if self.backwards + 1 == self.accumulation_steps:
            self.begin_last_backward()
        self._side_exits.guard(loss)
        loss.backward(gradient, retain_graph)
        self.backwards += 1
        self._settle(Phase.BACKWARD)
        self._stamps = self._gradient_stamps()

    def begin_last_backward(self) -> None:
        """Only a hint: a later backward costs bytes, and changes no result."""
        self._knows_last = True
        if self.model.config.overlap is not False:
            self._exchange.begin_last_backward()

    def has_plain_gradients(self) -> bool:
        units = self.model.units
        is_waiting = any(u.has_unreduced_gradients() or u.has_direct_gradients() for u in units)
        return self._had_plain or is_waiting or self._gradient_stamps() != self._stamps

    @waiting_for("the other ranks' gradients")
    @record_function("zpp::exchange_gradients")
    def reduce(self) -> list[Tensor | None]:
        self._settle(Phase.STEP)
        self._withdraw_placeholders()
        self._is_in_step = True
        self._arrivals.receive()
        self._exchange.defers = self._defers()
        # A unit that stayed gathered, as the root does after a forward, would keep its old weights.
        for unit in self.model.units:
            unit.release()
        self._edited = self.watch.first_edited()
        self._side_exits.forget()
        self.model.replicas.deliver_gradients()
        gradients = self._exchange.reduce()
        if self.model.world is not None:
            topology = self.model.topology
            pairs = topology.ranks_per_node * (topology.world_size - topology.ranks_per_node)
            sent, waited = self._lockstep.take_costs()
            self._world_traffic = dataclasses.replace(
                self.model.world.take_traffic(),
                control_bytes=pairs * sent,
                control_wait_seconds=waited if pairs else 0.0,
            )
        every = self.model.config.drift_check_steps
        if every and (self._exchange.applied_steps + 1) % every == 0:
            self.check_drift()
        return [None if tensor is None else gradients[tensor] for tensor in self.model.tensors]

    @waiting_for("the global norm")
    @record_function("zpp::global_norm")
    def sum(self, values: Tensor) -> Tensor:
        """An edit that only some shards show travels with it, and raises on all ranks."""
        edited, self._edited = self._edited, None
        flag = values.new_full((1,), edited is not None)
        total = self._exchange.sum(torch.cat([values, flag])).cpu()
        if total[-1]:
            raise RuntimeError(changed_after_prepare(next(filter(None, from_all_ranks(edited)))))
        return total[:-1]

    def update_order(self) -> list[int] | None:
        if self.model.groups.topology.nodes == 1 or self.model.config.overlap is False:
            return None
        places = {tensor: at for at, tensor in enumerate(self.model.tensors)}
        frozen = [at for at, tensor in enumerate(self.model.tensors) if tensor is None]
        return [*(places[tensor] for tensor in self._exchange.update_order()), *frozen]

    @waiting_for("the other ranks' updated weights")
    @record_function("zpp::send_weights")
    def updated(self, indices: Sequence[int]) -> None:
        tensors = (self.model.tensors[at] for at in indices)
        self._exchange.updated(tensor for tensor in tensors if tensor is not None)

    @waiting_for("the other ranks' updated weights")
    @record_function("zpp::send_weights")
    def publish(self) -> None:
        defers = self._exchange.defers = self._exchange.defers and self._is_in_step
        self._exchange.publish()
        self._exchange.receive(self.model.replicas.tensors)
        self.model.replicas.spread()
        if self.model.world is not None:
            self.model.world.end_step(applied=True)
        if self._guard is not None:
            self._guard.accept_update()
        if defers:
            self.watch.accept_weights(sharded=False)
            self._arrivals.expect()
        else:
            self.watch.accept_weights()

    def _defers(self) -> bool:
        """See Note [Arriving weights]. It holds all messages, as overlapping with backward does."""
        groups, overlap = self.model.groups, self.model.config.overlap
        by_default = groups.device.type == "cpu" and self._knows_last
        is_wanted = groups.topology.nodes > 1 and (by_default if overlap is None else overlap)
        return is_wanted and not self._arrivals.has_views()

    def clear(self) -> None:
        if not self._is_in_step:
            # Another rank's backward may still have gradients for our shards.
            self._settle(Phase.ZERO_GRAD)
            if self.holds_gradients():
                self.model.free_kept_weights()
            self._withdraw_placeholders(check=False)
        self._is_in_step = self._had_plain = self._knows_last = False
        self.model.replicas.clear()
        self._exchange.clear()
        if self.model.world is not None:
            self.model.world.end_step(applied=False)
        self.backwards = 0
        self._stamps = self._gradient_stamps()

    def wait_for_forwards(self) -> None:
        self._refuse_if_open()
        self._lockstep.wait_for(Phase.ZERO_GRAD)
        self._arrivals.receive()

    def pause(self) -> None:
        """Bring all ranks to where the modules hold shards, and nothing else holds weights."""
        self.wait_for_forwards()
        for unit in self.model.units:
            unit.release()

    def accept_edits(self) -> None:
        """Shards and masters have been given new values together, on all ranks."""
        if self.model.world is not None:
            self.model.world.drop_copies()
        if self._guard is not None:
            self._guard.accept_edits()
        self.watch.accept_weights()

    def set_applied_steps(self, count: int) -> None:
        self._exchange.applied_steps = count
        if self.model.world is not None:
            self.model.world.applied_steps = count

    @waiting_for("the other nodes' checksums")
    def check_drift(self) -> None:
        """The copy on each node is built step by step, so a difference would never heal."""
        topology = self.model.groups.topology
        if topology.nodes == 1:
            return
        shards = {name: local(p) for name, p in self.model.root.named_parameters()}
        sums = checksums(shards.values())
        digests = from_all_ranks(hash(tuple(sums)))
        for rank, digest in enumerate(digests):
            if digest != digests[first := rank % topology.ranks_per_node]:
                by_rank = from_all_ranks(sums if topology.rank in (first, rank) else [])
                found = zip(shards, by_rank[first], by_rank[rank], strict=True)
                name = next(name for name, ours, theirs in found if ours != theirs)
                raise RuntimeError(
                    f"nodes 0 and {rank // topology.ranks_per_node} have drifted apart: ranks "
                    f"{first} and {rank} hold different values of {name}. An edit on one node, or "
                    f"faulty hardware, does that; load the last checkpoint"
                )

    def _refuse_if_open(self) -> None:
        if self.watch.is_open:
            raise RuntimeError(
                "this cannot run inside zpp_train.gathered; call it after that block"
            )

    def holds_gradients(self) -> bool:
        units = self.model.units
        has_taken = bool(self.backwards) or any(unit.placeholders for unit in units)
        return has_taken or self.has_plain_gradients()

    def _gradient_stamps(self) -> list[object]:
        units, replicas = self.model.units, self.model.replicas
        return [*(unit.backwards for unit in units), *replicas.gradient_stamps()]

    def _withdraw_placeholders(self, *, check: bool = True) -> None:
        for unit in self.model.units:
            unit.placeholders.withdraw(check=check)

    def _before_forward(self, root: Any, *_: object) -> None:
        self._was_gathered = is_gathered(root)

    def _after_forward(self, root: Any, *_: object) -> None:
        # Otherwise an edit after an evaluation would go to the gathered copy, and be lost with it.
        if not (torch.is_grad_enabled() or self._was_gathered or self._generation.is_running):
            root.reshard()
            self.model.free_kept_weights()
        self._lockstep.wait_for(Phase.FORWARD)
        self._arrivals.receive()

    def _settle(self, phase: Phase) -> None:
        """Bring every gradient that this node has computed into the exchange."""
        self._refuse_if_open()
        if any(unit.has_unreduced_gradients() for unit in self.model.units):
            end_backward(self.model.root)
        self._lockstep.wait_for(phase)
        for unit in self.model.units:
            unit.deliver_direct_gradients()
