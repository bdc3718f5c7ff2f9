"""New weights that may still be on their way from other nodes when `step` returns.

Note [Arriving weights]
A unit waits for its own weights just before it is gathered. Until then, its shards are switched to
a DTensor subclass that waits for all pending weights on any access to its values. So whoever reads
or writes a parameter finds the new weights. A view taken before the step would bypass the subclass,
so a rank on which such a view exists waits inside `step`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.profiler import record_function

from zpp_optim._interruptions import Damage, Interruptions
from zpp_train._base.torch_internals import guarded_dtensor_class, reference_count
from zpp_train._guards.edits import EditGuard
from zpp_train._job.failures import waiting_for
from zpp_train._layouts.layout import Layout


class PendingWeights:
    """See Note [Arriving weights]. Build it while no user can have a view of a shard.

    Attributes:
        shards: the shards of the trained parameters, by master index.
    """

    def __init__(
        self,
        shards: Mapping[int, Tensor],
        layout: Layout,
        edits: EditGuard,
        interruptions: Interruptions,
    ) -> None:
        self._interruptions = interruptions
        self.shards, self._exchange, self._edits = shards, layout.exchange, edits
        self._own_references = {index: reference_count(p) for index, p in shards.items()}
        self._class = guarded_dtensor_class(self.receive)
        self._pending: dict[int, Any] = {}
        self._device: Any = torch.get_device_module(layout.sharers.device)
        self._written = self._device.Event()

    def has_views(self) -> bool:
        return any(reference_count(p) > self._own_references[at] for at, p in self.shards.items())

    def expect(self) -> None:
        self._pending = dict(self.shards)
        for shard in self._pending.values():
            shard.__class__ = self._class

    def receive(self, indices: Iterable[int | None] | None = None) -> None:
        """Bring the shards with these master indices, by default all, up to date."""
        due = [at for at in (self._pending if indices is None else indices) if at in self._pending]
        if not due:
            return
        self._interruptions.check(Damage.WEIGHTS)
        with (
            self._interruptions.risking(Damage.WEIGHTS, sends=True),
            record_function("zpp::receive_weights"),
            waiting_for("the other ranks' updated weights"),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            self._exchange.receive(due)
            shards = [self._pending.pop(index) for index in due]
            for shard in shards:
                shard.__class__ = DTensor
            self._edits.accept_weights(shards)
            self._written.record()

    def make_visible(self) -> None:
        """FSDP2 reads the shards on a stream of its own, which must follow what `receive` wrote."""
        self._device.current_stream().wait_event(self._written)
