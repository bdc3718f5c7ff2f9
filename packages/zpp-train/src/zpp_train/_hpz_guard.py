"""Keeping hpZ copies true to shards that are edited between steps.

PEFT's `merge_adapter` writes through `.data`, which leaves no trace but the values. So each rank
sums its shards' bits before a forward, and one that finds a change has all ranks drop their copies.
"""

from collections.abc import Callable, Iterator, Sequence

import torch

from zpp_train._fsdp_internals import Unit


class HpzGuard:
    def __init__(self, units: Sequence[Unit], drop_copies: Callable[[], None]) -> None:
        self._units, self._drop_copies = units, drop_copies
        self._sums = {trainable: self._sum(trainable) for trainable in (False, True)}

    def accept_update(self) -> None:
        self._sums[True] = self._sum(True)

    def check(self, *_: object) -> None:
        before, self._sums = self._sums, {kind: self._sum(kind) for kind in self._sums}
        if before != self._sums:
            self._drop_copies()

    def _sum(self, trainable: bool) -> list[int]:
        # Codes and scales refuse edits themselves.
        sums = [
            words.sum()
            for unit in self._units
            for shard in unit.shards(trainable)
            if shard.is_floating_point()
            for words in _words(shard)
        ]
        return torch.stack(sums).tolist() if sums else []


def _words(shard: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views in int64 and of the bytes left over. To sum narrower integers, torch copies them."""
    data = shard.view(torch.uint8)
    whole = len(data) - len(data) % 8
    if whole:
        yield data[:whole].view(torch.int64)
    if whole < len(data):
        yield data[whole:]
