"""A layout as the optimizer sees it: a gradient's way from backward to the new weight."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from zpp_core import Traffic
from zpp_train._config import hpz_size
from zpp_train._fsdp_internals import end_backward, is_gathered
from zpp_train._generation import Generation
from zpp_train._hpz_guard import HpzGuard
from zpp_train._lockstep import Lockstep, Phase
from zpp_train._sharding import ShardedModel
from zpp_train._side_exits import SideExits
from zpp_train._watch import Watch


class ShardedTransport:
    """A `zpp_optim.Transport`."""

    def __init__(self, model: ShardedModel, watch: Watch) -> None:
        self.model = model
        self._exchange = model.exchange
        self.watch = watch
        self._lockstep = Lockstep(model.groups, model.units, model.world)
        self._side_exits = SideExits(model.units)
        self.accumulation_steps = model.config.accumulation_steps
        self._backwards = 0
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
        if self._backwards == self.accumulation_steps:
            raise RuntimeError(
                f"this step has had its {self._backwards} backward call(s); call step(), "
                f"or correct Config.accumulation_steps"
            )
        self._withdraw_placeholders()
        self._had_plain = self.has_plain_gradients()
        if self._backwards + 1 == self.accumulation_steps:
            self._exchange.begin_last_backward()
        self._side_exits.guard(loss)
        loss.backward(gradient, retain_graph)
        self._backwards += 1
        self._settle(Phase.BACKWARD)
        self._stamps = self._gradient_stamps()

    def has_plain_gradients(self) -> bool:
        units = self.model.units
        is_waiting = any(u.has_unreduced_gradients() or u.has_direct_gradients() for u in units)
        return self._had_plain or is_waiting or self._gradient_stamps() != self._stamps

    def reduce(self) -> list[Tensor | None]:
        self._settle(Phase.STEP)
        self._withdraw_placeholders()
        self._is_in_step = True
        # A unit that stayed gathered, as the root does after a forward, would keep its old weights.
        for unit in self.model.units:
            unit.release()
        self.watch.check_weights()
        self._side_exits.forget()
        self.model.replicas.deliver_gradients()
        gradients = self._exchange.reduce()
        if self.model.world is not None:
            topology = self.model.topology
            pairs = topology.ranks_per_node * (topology.world_size - topology.ranks_per_node)
            self._world_traffic = dataclasses.replace(
                self.model.world.take_traffic(), control_bytes=pairs * self._lockstep.take_count()
            )
        return [None if tensor is None else gradients[tensor] for tensor in self.model.tensors]

    def sum(self, values: Tensor) -> Tensor:
        return self._exchange.sum(values)

    def publish(self) -> None:
        self._exchange.publish()
        self.model.replicas.spread()
        if self.model.world is not None:
            self.model.world.end_step(applied=True)
        if self._guard is not None:
            self._guard.accept_update()
        self.watch.accept_weights()

    def clear(self) -> None:
        if not self._is_in_step:
            # Another rank's backward may still have gradients for our shards.
            self._settle(Phase.ZERO_GRAD)
            if self.holds_gradients():
                self.model.free_kept_weights()
            self._withdraw_placeholders(check=False)
        self._is_in_step = self._had_plain = False
        self.model.replicas.clear()
        self._exchange.clear()
        if self.model.world is not None:
            self.model.world.end_step(applied=False)
        self._backwards = 0
        self._stamps = self._gradient_stamps()

    def wait_for_forwards(self) -> None:
        self._lockstep.wait_for(Phase.ZERO_GRAD)

    def holds_gradients(self) -> bool:
        units = self.model.units
        return bool(self._backwards) or any(unit.placeholders for unit in units)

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

    def _settle(self, phase: Phase) -> None:
        """Bring every gradient that this node has computed into the exchange."""
        if any(unit.has_unreduced_gradients() for unit in self.model.units):
            end_backward(self.model.root)
        self._lockstep.wait_for(phase)
        for unit in self.model.units:
            unit.deliver_direct_gradients()
