"""Memory, bytes and time of one step, for `zpp plan`. docs/choosing.md explains the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zpp_core import (
    Topology,
    Traffic,
    predict_memory,
    predict_node_traffic,
    predict_world_traffic,
    predict_zero3_traffic,
)
from zpp_core._buckets import largest_shard
from zpp_core._rounds import predict_round
from zpp_train._base.choices import WIRE_BITS
from zpp_train._cli.plan.peak import Moment, Peak, Sharing, replay
from zpp_train._cli.plan.shapes import Model, Shapes

_MEMORY_SETTINGS = (
    "layout stage weights gradients hpz offload_optimizer offload_parameters local_steps"
)
# A master, two moments and a gradient, in fp32.
_PEER_STATE_BYTES = 16
# Round trips that a step loses to the link's delay. `node`'s are for each step, HSDP's for each
# unit, and ZeRO-3's for each unit and micro-batch. `world` has some for each step, and more for
# each micro-batch.
_NODE_TRIPS, _HSDP_TRIPS, _ZERO3_TRIPS = 2.5, 2, 3
_WORLD_STEP_TRIPS, _WORLD_BATCH_TRIPS = 4, 2.5


@dataclass(frozen=True)
class Job:
    """Without `moments`, the activations of a micro-batch are not known."""

    model: Model
    topology: Topology
    precision: str
    micro_batches: int
    compute_seconds: float
    link_mbit: float
    backend: str
    delay_seconds: float = 0
    checkpoints: bool = False
    moments: Sequence[Moment] | None = None

    @property
    def views(self) -> list[Topology]:
        """The job as one node of each size sees it."""
        sizes, ranks_of = self.topology.sizes, self.topology.ranks_of
        return [Topology.of(sizes, ranks_of(sizes.index(size)).start) for size in set(sizes)]

    @property
    def bits(self) -> int:
        return 16 if self.precision in ("bf16", "fp16") else 32

    @property
    def backward_share(self) -> float:
        forward, backward = operations(self.model, checkpoints=self.checkpoints)
        return backward / (forward + backward)

    @property
    def last_backward_seconds(self) -> float:
        return self.backward_share * self.compute_seconds / self.micro_batches

    @property
    def first_forward_seconds(self) -> float:
        return (1 - self.backward_share) * self.compute_seconds / self.micro_batches

    def peak(self, ranks: int, in_node: int, *, gathers: bool = True, hops: bool = False) -> Peak:
        """A micro-batch's peak memory. Without `moments` it counts the root unit and one block."""
        width = self.bits // 8
        if self.moments is not None:
            sharing = Sharing(ranks, in_node, width, gathers, hops, self.backend == "gloo")
            return replay(self.moments, self.model, sharing)
        own, *blocks = (unit.whole_bytes(width) for unit in self.model.units)
        # Below stage 3 nothing is gathered, but the gradients of as many parameters wait to be
        # reduced in the node.
        gradients = self.model.gathered_parameters * width
        held = 2 * (own + max(blocks, default=0)) if gathers else gradients
        return Peak(held, held)

    def wire_seconds(self, sent_bytes: float) -> float:
        return 8 * sent_bytes / (self.link_mbit * 1e6)

    def round_trip_seconds(self, count: float) -> float:
        return 2 * count * self.delay_seconds * (self.topology.nodes > 1)


@dataclass(frozen=True)
class Cost:
    """`state_bytes` last from step to step, and `peak` is what a micro-batch adds."""

    state_bytes: float
    peak: Peak
    sent_bytes: float
    seconds: float

    @property
    def memory_bytes(self) -> float:
        return self.state_bytes + self.peak.total_bytes


def operations(model: Model, *, checkpoints: bool) -> tuple[int, int]:
    """FLOPs for each token, in forward and in backward. Frozen weights need no weight gradient."""
    active = model.parameters - model.idle_parameters
    return 2 * active, 2 * (active * (1 + checkpoints) + min(active, model.trained_parameters))


def zpp(job: Job, settings: Mapping[str, Any]) -> Cost:
    """zpp's cost on the fullest rank and the busiest node. `settings` are arguments of `Config`."""
    shapes = job.model.shapes
    known = {key: settings[key] for key in _MEMORY_SETTINGS.split() if key in settings}
    known |= {"precision": job.precision, "accumulation_steps": job.micro_batches}
    known |= {"frozen_shapes": job.model.frozen_shapes, "code_shapes": job.model.code_shapes}
    weights, gradients = (settings.get(kind, "auto") for kind in ("weights", "gradients"))
    is_sharded, is_world = settings.get("stage", 3) == 3, settings.get("layout") == "world"
    is_node = not (is_world and is_sharded)  # Whole parameters cross as in "node".

    def held_in(view: Topology) -> tuple[int, Peak]:
        ranks = view.ranks_per_node if is_node else view.world_size
        peak = job.peak(ranks, view.ranks_per_node, gathers=is_sharded, hops=not is_node)
        return predict_memory(shapes, view, **known).device_bytes, peak

    held = max(map(held_in, job.views), key=lambda each: each[0] + each[1].total_bytes)
    if settings.get("local_steps") is not None:
        by_node = (_local_step(job, view, settings, weights, gradients) for view in job.views)
        return Cost(*held, *map(max, zip(*by_node, strict=True)))
    if not is_node:
        sent = [_world_traffic(job, view, settings, weights, gradients) for view in job.views]
        beside_gradients = job.backward_share * job.compute_seconds
    else:
        gradient_bits = (WIRE_BITS | {"auto": 4, "exact": 32})[gradients]
        weight_bits = (WIRE_BITS | {"auto": 8 if is_world else 4, "exact": job.bits})[weights]
        sent = [
            predict_node_traffic(shapes, view, gradient_bits=gradient_bits, weight_bits=weight_bits)
            for view in job.views
        ]
        beside_gradients = job.last_backward_seconds
    # All wait for the node with the most gradients to send, and then for that with most weights.
    traffic = Traffic(max(t.gradient_bytes for t in sent), max(t.weight_bytes for t in sent))
    beside_weights = job.first_forward_seconds * is_sharded
    hidden = (settings.get("overlap") is not False) * (
        min(beside_gradients, job.wire_seconds(traffic.gradient_bytes))
        + min(beside_weights, job.wire_seconds(traffic.weight_bytes))
    )
    if not is_node:  # The first units' weights and the last gradients overlap with nothing.
        hidden *= 1 - job.model.gathered_parameters / job.model.trained_parameters
    seconds = job.compute_seconds + job.wire_seconds(traffic.total_bytes) - hidden
    trips = _NODE_TRIPS if is_node else _world_trips(job, settings)
    return Cost(*held, max(t.total_bytes for t in sent), seconds + job.round_trip_seconds(trips))


def hsdp(job: Job) -> Cost:
    """FSDP2 inside each node, and one all-reduce between them."""
    nodes, parameters = job.topology.nodes, job.model.trained_parameters
    sent = 2 * (nodes - 1) / nodes * parameters * job.bits / 8
    wire = job.wire_seconds(sent)
    hidden = 0 if job.backend == "gloo" else min(job.last_backward_seconds, wire)
    delays = job.round_trip_seconds(_HSDP_TRIPS * len(job.model.units))
    held = _held_by_a_peer(job, job.topology.ranks_per_node)
    return Cost(*held, sent, job.compute_seconds + wire - hidden + delays)


def zero3(job: Job) -> Cost:
    """FSDP2 over all ranks. gloo's reduce-scatter sends twice the ideal bytes."""
    of_all, of_trained = (
        predict_zero3_traffic(each, job.topology, bits=job.bits, micro_batches=job.micro_batches)
        for each in (job.model.parameters, job.model.trained_parameters)
    )
    is_gloo = job.backend == "gloo"
    sent = of_all.weight_bytes + (1 + is_gloo) * of_trained.gradient_bytes
    delays = job.round_trip_seconds(_ZERO3_TRIPS * len(job.model.units) * job.micro_batches)
    times = job.compute_seconds, job.wire_seconds(sent) + delays
    held = _held_by_a_peer(job, job.topology.world_size)
    return Cost(*held, sent, sum(times) if is_gloo else max(times))


def _held_by_a_peer(job: Job, ranks: int) -> tuple[float, Peak]:
    trained = job.model.trained_parameters
    state = _PEER_STATE_BYTES * trained + (job.model.parameters - trained) * job.bits / 8
    return state / ranks, job.peak(ranks, ranks)


def _local_step(
    job: Job, topology: Topology, settings: Mapping[str, Any], weights: str, gradients: str
) -> tuple[float, float]:
    """The mean bytes and seconds of a step. As under AdamW, no block's matrix is split."""
    shapes, bits = job.model.shapes, WIRE_BITS | {"auto": WIRE_BITS["rot2"], "exact": 32}
    in_blocks = range(len(job.model.own.trained), len(shapes))
    timetable = predict_round(
        shapes,
        topology,
        settings["local_steps"],
        unsplit=[at for at in in_blocks if len(shapes[at]) > 1],
        gradient_bits=bits[gradients],
        weight_bits=bits[weights],
    )
    sent, legs = timetable.total_bytes / timetable.steps, timetable.longest_legs()
    if not timetable.leg or settings.get("overlap") is False:  # Each step waits for its fragments.
        delays = job.round_trip_seconds(len(legs) / timetable.steps)
        return sent, job.compute_seconds + job.wire_seconds(sent) + delays
    # If a leg takes longer than the steps allowed for it, the nodes wait for the rest.
    seconds = max(job.compute_seconds, job.wire_seconds(sent))
    needed = (job.round_trip_seconds(0.5) + job.wire_seconds(size) for size in legs)
    late = [max(0, each - timetable.leg * seconds) for each in needed]
    # Legs that are late at the same time share their wait.
    return sent, seconds + min(2 * sum(late) / timetable.steps, max(late) / timetable.leg)


def _has_node_copy(settings: Mapping[str, Any], topology: Topology) -> bool:
    hpz = settings.get("hpz", True)
    return hpz is True or bool(1 < hpz <= topology.ranks_per_node)


def _world_trips(job: Job, settings: Mapping[str, Any]) -> float:
    """At most: each transfer that is not sent far ahead counts as a whole round trip."""
    units, overlaps = len(job.model.units), settings.get("overlap") is not False
    is_kept = _has_node_copy(settings, job.topology)
    gathers = (0 if overlaps else units) if is_kept else 2 * units * job.micro_batches
    reductions = 0 if overlaps else units * job.micro_batches
    return _WORLD_STEP_TRIPS + _WORLD_BATCH_TRIPS * job.micro_batches + gathers + reductions


def _world_traffic(
    job: Job, topology: Topology, settings: Mapping[str, Any], weights: str, gradients: str
) -> Traffic:
    hpz, is_kept = settings.get("hpz", True), _has_node_copy(settings, topology)
    gathers = 1 if is_kept else 2 * job.micro_batches

    def of_dense(shapes: Shapes, where: Topology, gathers: int, reductions: int) -> Traffic:
        return predict_world_traffic(
            shapes,
            where,
            gathers=gathers,
            reductions=reductions,
            gradient_bits=(WIRE_BITS | {"auto": 4, "exact": job.bits})[gradients],
            weight_bits=(WIRE_BITS | {"auto": 8, "exact": job.bits})[weights],
            exact_bits=job.bits,
        )

    def of_frozen(where: Topology) -> int:
        """The bytes of frozen weights. Those that are quantized already are sent unchanged."""
        codes = sum(largest_shard(shape, where.world_size) for shape in job.model.code_shapes)
        dense = of_dense(job.model.frozen_shapes, where, 1, 0).weight_bytes
        return gathers * (dense + codes * where.ranks_per_node * (where.nodes - 1))

    shapes = job.model.shapes
    if is_kept:  # hpZ keeps frozen weights across steps, so they cost nothing here.
        return of_dense(shapes, topology, gathers, job.micro_batches)
    if not 1 < hpz < topology.world_size:
        trained = of_dense(shapes, topology, gathers, job.micro_batches)
        return Traffic(trained.gradient_bytes, trained.weight_bytes + of_frozen(topology))
    # The copy spans several nodes, so the later gathers still cross between those.
    group = Topology(hpz // topology.ranks_per_node, topology.ranks_per_node)
    first = of_dense(shapes, topology, 1, job.micro_batches)
    later = of_dense(shapes, group, gathers - 1, 0).weight_bytes + of_frozen(group)
    return Traffic(first.gradient_bytes, first.weight_bytes + later)
