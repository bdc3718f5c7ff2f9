"""The `node` layout's new weights, which may still be on their way when `step` returns.

Note [Arriving weights]
A unit waits for its own part just before it is gathered. Until all have come, the sharded
parameters have a class whose values cannot be reached without waiting for the rest. So whoever
reads or writes a parameter finds the new weights, and only a view taken before the step can lag.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.profiler import record_function

from zpp_comm import NodeExchange
from zpp_train._failures import waiting_for
from zpp_train._torch_internals import guarded_dtensor_class
from zpp_train._watch import Watch


class Arrivals:
    """See Note [Arriving weights]. `watch` must be set before the first step."""

    watch: Watch

    def __init__(self, exchange: NodeExchange, device: torch.device) -> None:
        self._exchange, self._device = exchange, device
        self._class = guarded_dtensor_class(self._on_access)
        self._guarded: list[Any] = []
        self._edited: str | None = None
        self._is_pending = self._is_unchecked = self._is_ours = False

    def expect(self, parameters: Collection[Tensor]) -> None:
        """`watch` has accepted the weights as they are now."""
        self._guarded = [parameter for parameter in parameters if type(parameter) is DTensor]
        for parameter in self._guarded:
            parameter.__class__ = self._class
        self._is_pending = self._is_unchecked = True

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
            if self._is_unchecked:  # An edit through such a view must not pass for our own.
                self._edited, self._is_unchecked = self._edited or self.watch.first_edited(), False
            if self._exchange.receive(tensors):
                self._is_pending = False
                for parameter in self._guarded:
                    parameter.__class__ = DTensor
                self.watch.accept_weights(despite=self._edited)
                self._edited = None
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
