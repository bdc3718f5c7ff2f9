"""Keeping hpZ copies true to shards that are edited between steps.

PEFT's `merge_adapter` writes through `.data`, which leaves no trace but the values. So each rank
sums its shards' bits before a forward, and one that finds a change has all ranks drop their copies.
"""

from collections.abc import Callable, Sequence

from zpp_train._base.fingerprints import checksums
from zpp_train._fsdp.internals import Unit


class HpzGuard:
    def __init__(self, units: Sequence[Unit], drop_copies: Callable[[], None]) -> None:
        self._units, self._drop_copies = units, drop_copies
        self.accept_edits()

    def accept_edits(self) -> None:
        self._sums = {trainable: self._sum(trainable) for trainable in (False, True)}

    def accept_update(self) -> None:
        self._sums[True] = self._sum(True)

    def check(self, *_: object) -> None:
        before, self._sums = self._sums, {kind: self._sum(kind) for kind in self._sums}
        if before != self._sums:
            self._drop_copies()

    def _sum(self, trainable: bool) -> list[int]:
        # Codes and scales refuse edits themselves.
        shards = (shard for unit in self._units for shard in unit.shards(trainable))
        return checksums(shard for shard in shards if shard.is_floating_point())
