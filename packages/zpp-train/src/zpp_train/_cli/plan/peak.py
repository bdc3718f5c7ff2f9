"""The most that a micro-batch adds to a rank's lasting state. docs/choosing.md says what counts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from zpp_core._buckets import largest_shard
from zpp_train._cli.plan.shapes import Model, Shapes

_OWN = 0


class Event(Enum):
    FORWARD = auto()
    FORWARD_END = auto()
    BACKWARD = auto()
    GRADIENT = auto()


@dataclass
class Moment:
    """One event of a micro-batch, in the unit at index `unit` of `Model.units`.

    Attributes:
        live_bytes: of activations, logits and decoded weights, as it happens.
        peak_bytes: the most of those until the next moment.
        gradient_bytes: of the one parameter whose gradient has come.
    """

    event: Event
    unit: int
    live_bytes: int
    peak_bytes: int = 0
    gradient_bytes: int = 0


@dataclass(frozen=True, order=True)
class Peak:
    """`unit_bytes` are gathered weights, gradients on their way, and the buffers of both."""

    total_bytes: int = 0
    unit_bytes: int = 0


@dataclass(frozen=True)
class Sharing:
    """How a rank gets its units.

    Attributes:
        ranks: those that share a copy of the model.
        in_node: of those, the ones on this rank's node.
        gathers: whether weights are sharded, as in stage 3.
        has_hops: whether collectives pass through the messages of `world`.
        keeps_buffers: whether buffers stay for their next use, as on CPUs.
    """

    ranks: int
    in_node: int
    element_bytes: int
    gathers: bool = True
    has_hops: bool = False
    keeps_buffers: bool = False


def replay(moments: Sequence[Moment], model: Model, sharing: Sharing) -> Peak:
    rank, order = _Rank(model, sharing), [m.unit for m in moments if m.event is Event.FORWARD]
    earlier = {_OWN: order[-1]} | dict(zip(order[2:], order[1:], strict=False))
    for moment in moments:
        rank.live_bytes, unit = moment.live_bytes, moment.unit
        if moment.event is Event.GRADIENT:
            rank.take_gradient(unit, moment.gradient_bytes)
        elif sharing.gathers and moment.event is Event.FORWARD:
            rank.enter_forward(unit)
        elif sharing.gathers and moment.event is Event.FORWARD_END:
            rank.leave_forward(unit)
        elif sharing.gathers:
            rank.enter_backward(unit, earlier.get(unit, _OWN))
        rank.live_bytes = moment.peak_bytes
        rank.note()
    rank.live_bytes = 0
    rank.reduce_all()
    return rank.peak


class _Rank:
    """Simulates the memory that FSDP2 and zpp's reductions hold on one rank."""

    def __init__(self, model: Model, sharing: Sharing) -> None:
        self._units, self._sharing, self.live_bytes = model.units, sharing, 0
        self._wholes, self._gradients = Counter[int](), Counter[int]()
        self._buffers: dict[str, int] = {}
        # How many buffers of each size have been in use at once.
        self._pool = Counter[int]()
        self._peak = self._peak_without_buffers = Peak()

    @property
    def peak(self) -> Peak:
        if not self._sharing.keeps_buffers:
            return self._peak
        pool, rest = sum(self._pool.elements()), self._peak_without_buffers
        return Peak(rest.total_bytes + pool, rest.unit_bytes + pool)

    def note(self, scratch: Mapping[str, int] | None = None) -> None:
        buffers = (self._buffers | dict(scratch or {})).values()
        self._pool |= Counter(buffers)
        held = self._wholes.total() + self._gradients.total()
        without = Peak(self.live_bytes + held, held)
        self._peak_without_buffers = max(self._peak_without_buffers, without)
        self._peak = max(self._peak, Peak(without.total_bytes + sum(buffers), held + sum(buffers)))

    def enter_forward(self, unit: int) -> None:
        """The buffer that a unit arrives in stays until the next one has arrived."""
        self._receive(unit)
        self._buffers["latest"] = self._buffers.pop("arriving")
        self._wholes[unit] = self._whole_bytes(unit)
        self.note()

    def leave_forward(self, unit: int) -> None:
        if unit == _OWN:
            del self._buffers["latest"]
        else:
            del self._wholes[unit]

    def enter_backward(self, unit: int, following: int) -> None:
        """The root unit is still gathered, and each block is prefetched one block ahead."""
        self._wholes = Counter({each: self._whole_bytes(each) for each in (_OWN, unit)})
        self.note()
        self._buffers.pop("arriving", None)
        if following != _OWN:
            self._receive(following)

    def take_gradient(self, unit: int, nbytes: int) -> None:
        """A block's gradients wait until another unit's come."""
        if self._sharing.ranks > 1:
            for other in [each for each in self._gradients if each not in (unit, _OWN)]:
                self._reduce(other)
            self._gradients[unit] += nbytes

    def reduce_all(self) -> None:
        self._wholes.clear()
        for unit in sorted(self._gradients, reverse=True):
            self._reduce(unit)

    def _receive(self, at: int) -> None:
        unit, sharing, scratch = self._units[at], self._sharing, {}
        self._buffers["arriving"] = self._whole_bytes(at) * (sharing.ranks > 1)
        if sharing.has_hops:
            codes, dense = self._padded(unit.codes), self._padded([*unit.trained, *unit.frozen])
            scratch["messages"] = codes + dense * sharing.element_bytes
            if sharing.in_node < sharing.ranks:  # Dense tensors come as int8, and are decoded.
                scratch = {"messages": codes + dense, "codes": dense}
                scratch["values"] = dense * sharing.element_bytes
        self.note(scratch)

    def _reduce(self, unit: int) -> None:
        sharing, elements = self._sharing, self._padded(self._units[unit].trained)
        nbytes = self._buffers["packed"] = elements * sharing.element_bytes
        self.note()
        del self._gradients[unit]
        scratch = {"traded": nbytes, "sums": 4 * elements // sharing.in_node}
        # CPUs send to each rank separately, so a rank's own part needs no buffer.
        if sharing.keeps_buffers:
            scratch["traded"] -= nbytes // sharing.in_node
        if sharing.has_hops:
            scratch["sorted"] = nbytes
        self.note(scratch | {"mean": nbytes // sharing.ranks})
        if sharing.has_hops and sharing.in_node < sharing.ranks:
            self._buffers["crossing"] = scratch["sums"]

    def _whole_bytes(self, at: int) -> int:
        unit = self._units[at]
        dense = self._padded([*unit.trained, *unit.frozen])
        return dense * self._sharing.element_bytes + self._padded(unit.codes)

    def _padded(self, shapes: Shapes) -> int:
        ranks = self._sharing.ranks
        return ranks * sum(largest_shard(shape, ranks) for shape in shapes)
