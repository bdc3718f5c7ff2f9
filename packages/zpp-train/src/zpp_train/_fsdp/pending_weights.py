"""The `node` layout's new weights, which may still be on their way when `step` returns.

Note [Arriving weights]
A unit waits for its own part just before it is gathered. Until all have come, the sharded
parameters have a class whose values cannot be reached without waiting for the rest. So whoever
reads or writes a parameter finds the new weights. A view from before the step would get round that,
so a rank on which one exists waits in the step.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.profiler import record_function

from zpp_comm import NodeExchange
from zpp_train._base.torch_internals import guarded_dtensor_class, reference_count
from zpp_train._guards.edits import EditGuard
from zpp_train._job.failures import waiting_for


class Arrivals:
    """See Note [Arriving weights]. Call `follow` before the first step."""

    def __init__(self, exchange: NodeExchange, device: torch.device) -> None:
        self._exchange, self._device = exchange, device
        self._class = guarded_dtensor_class(self._on_access)
        self._guarded: list[Any] = []
        self._is_pending = self._is_ours = False

    def follow(self, watch: EditGuard) -> None:
        """Call this while no user can have a view of the shards."""
        self._watch = watch
        self._own_holders = {name: reference_count(p) for name, p in watch.shards.items()}

    def has_views(self) -> bool:
        return any(
            reference_count(p) > self._own_holders[name] for name, p in self._watch.shards.items()
        )

    def expect(self) -> None:
        self._guarded = list(self._watch.shards.values())
        for parameter in self._guarded:
            parameter.__class__ = self._class
        self._is_pending = True

    def receive(self, tensors: Collection[int] | None = None) -> None:
        """Bring these tensors of the exchange, by default all, up to date."""
        if not self._is_pending:
            return
        with (
            record_function("zpp::receive_weights"),
            waiting_for("the other ranks' updated weights"),
            torch.inference_mode(False),
            torch.no_grad(),
            self.unguarded(),
        ):
            if self._exchange.receive(tensors):
                self._is_pending = False
                for parameter in self._guarded:
                    parameter.__class__ = DTensor
                self._watch.accept_weights(sharded=True)
            if self._device.type != "cpu":  # FSDP2 reads the shards on a stream of its own.
                torch.accelerator.current_stream().synchronize()

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        before, self._is_ours = self._is_ours, True
        try:
            yield
        finally:
            self._is_ours = before

    def _on_access(self) -> None:
        if not self._is_ours:
            self.receive()
