"""The fragments in which a model crosses the link under local steps, and their timetable."""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate

from zpp_core._partition import Partition
from zpp_core._topology import Topology

_FRAGMENTS = 16
# A smaller fragment would be mostly gains and padding.
_LEAST_ELEMENTS = 1 << 13
# About how many times as many bytes an exact element has as a quantized one.
_EXACT_WEIGHT = 12
# Steps added to each leg, beyond those that its bytes need at the link's average load.
_SPARE_STEPS = 0.9


class Fragments(Partition):
    """Each bucket is a fragment, which crosses once in a *round* of `local_steps` steps.

    A crossing has two *legs*: to the owners, and back. Each tensor in `unsplit` lies in one
    fragment.

    Attributes:
        offsets: for each fragment, the first step after which it leaves, counted from 1. They
            follow the fragments' bytes, so that the link's load is even.
        leg: the steps that each leg may take. Both together take at most half a round, since a
            later result would make the outer step swing.
    """

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        topology: Topology,
        local_steps: int,
        unsplit: Collection[int] = (),
        bucket_elements: int | None = None,
    ) -> None:
        self.local_steps, self._unsplit = local_steps, frozenset(unsplit)
        if bucket_elements is None:
            share = sum(map(math.prod, shapes)) // min(topology.sizes) // _FRAGMENTS
            bucket_elements = max(share, _LEAST_ELEMENTS)
        super().__init__(shapes, topology, bucket_elements=bucket_elements)
        loads = [
            sum(load.size for load in bucket.loads) * (_EXACT_WEIGHT if bucket.exact else 1)
            for bucket in self.buckets
        ]
        *starts, total = 0, *accumulate(loads)
        self.offsets = [1 + local_steps * start // total for start in starts]
        busy_steps = local_steps * max(loads) / total / 2
        self.leg = min(math.ceil(busy_steps + _SPARE_STEPS), local_steps // 4)

    def leaving(self, step: int) -> list[int]:
        """The fragments that leave after this step."""
        place = (step - 1) % self.local_steps + 1
        return [at for at, offset in enumerate(self.offsets) if offset == place and step > 0]
