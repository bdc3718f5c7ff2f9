"""What one round of local steps sends, and when. It is quick on thousands of nodes."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from zpp_core._buckets import Cut, Slot
from zpp_core._fragments import Fragments
from zpp_core._gains import matrix_columns
from zpp_core._topology import Topology
from zpp_core._traffic import Traffic, traffic_of_buckets, traffic_of_cuts


@dataclass(frozen=True)
class Departure:
    """A fragment: its step in the round, its elements on one rank, and its bytes from one node."""

    step: int
    elements: int
    traffic: Traffic


@dataclass(frozen=True)
class Round:
    """The timetable of a round. `leg` is the steps that a fragment may take in each direction."""

    steps: int
    leg: int
    departures: Sequence[Departure]

    @property
    def total_bytes(self) -> int:
        return sum(each.traffic.total_bytes for each in self.departures)

    def longest_legs(self) -> list[int]:
        """For each step with departures, their bytes to the owners or back, whichever are more."""
        outward, homeward = Counter[int](), Counter[int]()
        for each in self.departures:
            outward[each.step] += each.traffic.gradient_bytes
            homeward[each.step] += each.traffic.weight_bytes
        return list((outward | homeward).values())

    def on_their_way(self, step: int) -> Iterable[tuple[Departure, bool]]:
        """Each fragment in flight after `step`, and whether it is still going to its owners.

        Fragments that left in the previous round count too.
        """
        for each in self.departures:
            if (age := (step - each.step) % self.steps) < 2 * self.leg:
                yield each, age < self.leg


def predict_round(
    shapes: Sequence[Sequence[int]],
    topology: Topology,
    local_steps: int,
    *,
    unsplit: Collection[int] = (),
    gradient_bits: int = 2,
    weight_bits: int = 2,
) -> Round:
    """Predict a round for the node of `topology.rank`, on its rank with the largest shards."""
    if topology.unequal:
        first = Topology.of(topology.sizes, topology.rank - topology.local_rank)
        fragments = Fragments(shapes, first, local_steps, unsplit)
        departures = [
            Departure(
                step,
                sum(chunk.size for chunk in bucket.chunks),
                traffic_of_buckets([bucket], fragments, gradient_bits, weight_bits),
            )
            for step, bucket in zip(fragments.offsets, fragments.buckets, strict=True)
        ]
        return Round(local_steps, fragments.leg, departures)
    # Apart from padding, equal nodes have the same fragments as one node, and those are cheap to
    # compute.
    fragments = Fragments(shapes, Topology(1, topology.ranks_per_node), local_steps, unsplit)
    departures = [
        Departure(
            step,
            cut.chunk_size * cut.nodes,
            traffic_of_cuts([cut], topology, gradient_bits, weight_bits),
        )
        for step, cut in zip(fragments.offsets, _shared(fragments, topology.nodes), strict=True)
    ]
    return Round(local_steps, fragments.leg, departures)


def _shared(fragments: Fragments, nodes: int) -> Iterator[Cut]:
    """Cut each fragment of a one-node partition into equal chunks for `nodes` nodes."""
    for bucket in fragments.buckets:
        alignment = 1 if bucket.exact else fragments.block_size
        chunk_size = -(-bucket.chunk_size // (nodes * alignment)) * alignment
        slots = [
            Slot(p.tensor, matrix_columns(fragments.shapes[p.tensor]), p.row_start, p.in_row.stop)
            for p in bucket.pieces
        ]
        yield Cut(bucket.row_start, chunk_size, nodes, bucket.exact, slots)
