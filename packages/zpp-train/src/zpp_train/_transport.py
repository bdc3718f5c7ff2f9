"""The `node` layout as the optimizer sees it: a gradient's way from backward to the new weight."""

import torch
from torch import Tensor

from zpp_comm import Groups
from zpp_train._fsdp_internals import end_backward
from zpp_train._lockstep import Lockstep, Phase
from zpp_train._sharding import ShardedModel
from zpp_train._side_exits import SideExits
from zpp_train._watch import Watch


class NodeTransport:
    """A `zpp_optim.Transport`."""

    def __init__(
        self, model: ShardedModel, groups: Groups, watch: Watch, accumulation_steps: int | None
    ) -> None:
        self._model = model
        self._exchange = model.exchange
        self._watch = watch
        self._lockstep = Lockstep(groups, model.units)
        self._side_exits = SideExits(model.units)
        self._accumulation_steps = accumulation_steps
        self._backwards = 0
        self._is_in_step = False
        self.masters = [
            torch.empty(0, dtype=torch.float32, device=groups.device)
            if tensor is None
            else self._exchange.masters[tensor]
            for tensor in model.tensors
        ]
        model.root.register_forward_hook(self._after_forward)

    def backward(self, loss: Tensor) -> None:
        if self._backwards == self._accumulation_steps:
            raise RuntimeError(
                f"this step has had its {self._backwards} backward call(s); call step(), "
                f"or correct Config.accumulation_steps"
            )
        self._withdraw_placeholders()
        if self._backwards + 1 == self._accumulation_steps:
            self._exchange.begin_last_backward()
        self._side_exits.guard(loss)
        loss.backward()
        self._backwards += 1
        self._settle(Phase.BACKWARD)

    def reduce(self) -> list[Tensor | None]:
        self._settle(Phase.STEP)
        self._withdraw_placeholders()
        self._is_in_step = True
        # A unit that stayed gathered, as the root does after a forward, would keep its old weights.
        for unit in self._model.units:
            unit.module.reshard()
        self._watch.check_weights()
        self._side_exits.forget()
        self._model.replicas.deliver_gradients()
        gradients = self._exchange.reduce()
        return [None if tensor is None else gradients[tensor] for tensor in self._model.tensors]

    def sum(self, value: Tensor) -> float:
        return self._exchange.sum(value)

    def publish(self) -> None:
        self._exchange.publish()
        self._model.replicas.spread()
        self._watch.accept_weights()

    def clear(self) -> None:
        if not self._is_in_step:
            # Another rank's backward may still have gradients for our shards.
            self._settle(Phase.ZERO_GRAD)
            self._withdraw_placeholders(check=False)
        self._is_in_step = False
        self._model.replicas.clear()
        self._exchange.clear()
        self._backwards = 0

    def _withdraw_placeholders(self, *, check: bool = True) -> None:
        for unit in self._model.units:
            unit.placeholders.withdraw(check=check)

    def _after_forward(self, *_: object) -> None:
        self._lockstep.wait_for(Phase.FORWARD)

    def _settle(self, phase: Phase) -> None:
        """Bring every gradient that this node has computed into the exchange."""
        if any(unit.has_unreduced_gradients() for unit in self._model.units):
            end_backward(self._model.root)
        self._lockstep.wait_for(phase)
        for unit in self._model.units:
            unit.deliver_direct_gradients()
