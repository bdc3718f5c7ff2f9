"""Keeping hpZ copies true to shards that are edited between steps.

PEFT's `merge_adapter` writes through `.data`, which leaves no trace but the values. So each rank
sums its shards' bits before a forward, and one that finds a change has all ranks drop their copies.
"""

from collections.abc import Callable, Iterable

from torch import Tensor

from zpp_train._base.fingerprints import Fingerprints
from zpp_train._base.torch_internals import local


class HpzGuard:
    def __init__(self, shards: Iterable[Tensor], drop_copies: Callable[[], None]) -> None:
        # Integer shards are the codes and scales of frozen weights, whose layers refuse edits.
        floats = dict(enumerate(shard for shard in shards if shard.is_floating_point()))
        self._trained = [key for key, shard in floats.items() if shard.requires_grad]
        self._fingerprints = Fingerprints({key: local(shard) for key, shard in floats.items()})
        self._drop_copies = drop_copies

    def accept_update(self) -> None:
        self._fingerprints.accept(self._trained)

    def check(self) -> None:
        if changed := self._fingerprints.changed():
            self._fingerprints.accept(changed)
            self._drop_copies()
