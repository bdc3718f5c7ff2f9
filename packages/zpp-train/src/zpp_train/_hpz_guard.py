"""Keeping hpZ copies true to shards that are edited between steps.

PEFT's `merge_adapter` writes through `.data`, which leaves no trace but the values. So each rank
sums its shards' bits before a forward, and one that finds a change has all ranks drop their copies.
"""

from collections.abc import Callable, Sequence

import torch

from zpp_train._fsdp_internals import Unit

_INTEGERS = {2: torch.int16, 4: torch.int32}


class HpzGuard:
    def __init__(self, units: Sequence[Unit], drop_copies: Callable[[], None]) -> None:
        self._units, self._drop_copies = units, drop_copies
        self._sums = {trainable: self._sum(trainable) for trainable in (False, True)}

    def accept_update(self) -> None:
        self._sums[True] = self._sum(True)

    def check(self, *_: object) -> None:
        before, self._sums = self._sums, {kind: self._sum(kind) for kind in self._sums}
        if not all(torch.equal(before[kind], now) for kind, now in self._sums.items()):
            self._drop_copies()

    def _sum(self, trainable: bool) -> torch.Tensor:
        # Codes and scales refuse edits themselves.
        sums = [
            shard.view(_INTEGERS[shard.element_size()]).sum(dtype=torch.int32)
            for unit in self._units
            for shard in unit.shards(trainable)
            if shard.is_floating_point()
        ]
        return torch.stack(sums) if sums else torch.zeros(0)
