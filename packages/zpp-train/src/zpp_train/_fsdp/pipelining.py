"""The `world` layout's overlap on gloo, where FSDP2 has no streams to provide it.

Note [Rounds]
Messages carry no names, so all ranks must start them in one order. Everything here therefore starts
at the end of a round of the lockstep, and depends only on the requests, which all ranks know. That
is also the best moment: a round's own small message would queue behind a large one.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zpp_comm import Groups, WorldExchange
from zpp_train._fsdp.internals import Unit

# Each holds one unit's gradients in fp32, over the ranks of a node.
_REDUCTIONS_IN_FLIGHT = 2


@dataclass
class _Reduction:
    unit: Unit
    result: Tensor
    stages: Iterator[None]
    age: int = 0

    def finish(self) -> None:
        for _ in self.stages:
            pass


class Pipeline:
    """See Note [Rounds]. Without `overlaps` it waits at once, and sums in the same order."""

    def __init__(
        self, groups: Groups, units: Sequence[Unit], world: WorldExchange, overlaps: bool
    ) -> None:
        self._groups, self._units, self._world, self._overlaps = groups, units, world, overlaps
        self._reductions: deque[_Reduction] = deque()
        # The latest two gathers of this phase, and what followed such a pair the time before.
        self._latest: tuple[int | None, int | None] = None, None
        self._followers: dict[tuple[int | None, int | None], int | None] = {}

    def reduce(self, unit: Unit, whole: Tensor) -> None:
        """Sum `whole` inside the node now. The unit gets its mean over all ranks later."""
        result = self._groups.empty((len(whole) // self._groups.topology.world_size,), whole.dtype)
        reduction = _Reduction(unit, result, self._link(unit).reduce_in_stages(result, whole))
        next(reduction.stages)
        if not self._overlaps:
            reduction.finish()
        self._reductions.append(reduction)

    def end_round(self, gathered: Sequence[int]) -> None:
        """`gathered` are the units that this round has gathered."""
        for reduction in self._reductions:
            if reduction.age == 1:
                next(reduction.stages, None)
            reduction.age += 1
        for unit in gathered:
            self._followers[self._latest], self._latest = unit, (self._latest[1], unit)
        follower = self._followers.get(self._latest) if gathered and self._overlaps else None
        if follower is not None:
            self._link(self._units[follower]).prefetch(self._units[follower].gather_input)
        while len(self._reductions) > _REDUCTIONS_IN_FLIGHT and self._reductions[0].age > 1:
            self._deliver_oldest()

    def end_phase(self) -> None:
        """After a round in which no rank asked for anything."""
        self._followers[self._latest], self._latest = None, (None, None)
        self._world.drop_prefetched()
        self.end_round(())
        while self._reductions:
            self._deliver_oldest()

    def _link(self, unit: Unit) -> Any:
        """What `WorldExchange.unit` has made."""
        return unit.link

    def _deliver_oldest(self) -> None:
        reduction = self._reductions.popleft()
        reduction.finish()
        reduction.unit.deliver(reduction.result)
