"""Bytes of tensors that one rank holds between the last backward and the step."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from zpp_core._buckets import largest_shard, travels_exact
from zpp_core._rounds import predict_round
from zpp_core._topology import Topology
from zpp_core._traffic import shard_bytes

_ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "tf32": 4}
_FORMAT_BITS = {
    **{"int8": 8, "int4": 4, "nf4": 4, "rot3": 3, "rot2": 2, "rot1": 1},
    **{"fp8_e4m3": 8, "fp8_e5m2": 8, "fp6_e3m2": 6, "fp4_e2m1": 4, "fp12_e4m7": 12},
}
_STAGES = {"node": (0, 1, 2, 3), "world": (0, 1, 2, 3), "replicated": (0, 1, 2)}
_BLOCK_SIZE = 128
_FP32_BYTES = 4

Shape = Sequence[int]


@dataclass(frozen=True)
class Memory:
    """The bytes of tensors that one rank holds, as `predict_memory` returns them.

    They leave out activations, buffers, the unit that is running, and the allocator's overhead.

    Attributes:
        weight_bytes: the trained weights, or in stage 3 this rank's shards of them.
        frozen_bytes: the same of the frozen weights.
        copy_bytes: hpZ's copy.
        gradient_bytes: gradients, in their accumulators or in `.grad`.
        optimizer_bytes: masters and moments.
        message_bytes: gradients that have left during the last backward, and those that have come.
            With local steps, the fragments on their way instead, when they are the most.
        offloaded_bytes: how much of the total is in host memory.
        outer_bytes: with local steps, the anchor, and this node's range of the outer masters and
            their momentum.
    """

    weight_bytes: int = 0
    frozen_bytes: int = 0
    copy_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    message_bytes: int = 0
    offloaded_bytes: int = 0
    outer_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        """The bytes on the device and in host memory together."""
        weights = self.weight_bytes + self.frozen_bytes + self.copy_bytes
        state = self.optimizer_bytes + self.outer_bytes
        return weights + self.gradient_bytes + state + self.message_bytes

    @property
    def device_bytes(self) -> int:
        """The part of the total that is not offloaded."""
        return self.total_bytes - self.offloaded_bytes


def predict_memory(
    shapes: Iterable[Shape],
    topology: Topology,
    *,
    frozen_shapes: Iterable[Shape] = (),
    code_shapes: Iterable[Shape] = (),
    layout: str = "node",
    stage: int | None = None,
    precision: str = "bf16",
    weights: str = "auto",
    gradients: str = "auto",
    hpz: bool | int = True,
    frozen: str | None = None,
    offload_optimizer: bool = False,
    offload_parameters: bool = False,
    accumulation_steps: int | None = None,
    local_steps: int | None = None,
    moments: int = 2,
) -> Memory:
    """Predict the bytes of tensors that one rank holds between the last backward and the step.

    Args:
        shapes: the shapes of the trained tensors.
        topology: the nodes, seen from a rank of the one to predict for.
        frozen_shapes: the shapes of the frozen tensors.
        code_shapes: the rows, and bytes in a row, of frozen tensors that are quantized already, and
            of their scales.
        layout: "node", "world", or "replicated" for a plain model under zpp-optim alone.
        stage: by default 3, or 0 for "replicated".
        precision: as in `zpp_train.Config`.
        weights: as in `zpp_train.Config`.
        gradients: as in `zpp_train.Config`.
        hpz: as in `zpp_train.Config`.
        frozen: as in `zpp_train.Config`.
        offload_optimizer: as in `zpp_train.Config`.
        offload_parameters: as in `zpp_train.Config`.
        accumulation_steps: as in `zpp_train.Config`.
        local_steps: as in `zpp_train.Config`.
        moments: the number of values that the optimizer keeps for each element, 2 for Adam.

    Returns:
        The bytes of the rank that has the largest shards in that node.

    Raises:
        ValueError: a setting or a shape is invalid, or two settings do not go together.
    """
    _check("layout", layout, _STAGES)
    stage = (0 if layout == "replicated" else 3) if stage is None else stage
    _check("stage", stage, _STAGES[layout])
    _check("precision", precision, _ELEMENT_BYTES)
    _check("frozen", frozen, (None, *_FORMAT_BITS))
    for name, format in (("weights", weights), ("gradients", gradients)):
        _check(name, format, ("auto", "exact", *_FORMAT_BITS))
    _check_count("moments", moments, least=0)
    if accumulation_steps is not None:
        _check_count("accumulation_steps", accumulation_steps, least=1)
    if local_steps is not None:
        _check_count("local_steps", local_steps, least=1)
        if layout != "node":
            raise ValueError(f"local_steps is {local_steps}, which only layout='node' supports")
    shapes, frozen_shapes = _listed("shapes", shapes), _listed("frozen_shapes", frozen_shapes)
    code_shapes = _listed("code_shapes", code_shapes)
    if hpz is not True and layout != "world":
        raise ValueError(f"hpz is {hpz!r}; only layout='world' has that setting")
    if offload_parameters and not (offload_optimizer and stage == 3):
        raise ValueError("offload_parameters needs offload_optimizer and stage 3")
    width, nodes, everyone = _ELEMENT_BYTES[precision], topology.nodes, topology.world_size

    def stored_frozen(shape: Shape, elements: int) -> int:
        if frozen is None or not _can_be_codes(shape):
            return elements * width
        return elements // shape[1] * _row_bytes(shape[1], frozen)

    if layout == "replicated":
        if offload_optimizer or (weights, gradients) != ("auto", "auto"):
            raise ValueError("layout is 'replicated', which has no offload and no wire formats")
        frozen_bytes = _over_shards(frozen_shapes, 1, stored_frozen)
        frozen_bytes += sum(map(math.prod, code_shapes))
        return _replicated(shapes, topology.world_size, stage, width, moments, frozen_bytes)

    is_world = layout == "world" and stage == 3  # Whole parameters cross as in "node".
    ranks = topology.world_size if is_world else topology.ranks_per_node
    parts = ranks if stage == 3 else 1
    elements = _over_shards(shapes, ranks, lambda _, count: count)
    weight_bytes = _over_shards(shapes, parts, lambda _, count: count * width)
    code_bytes = _over_shards(code_shapes, parts, lambda _, count: count)
    frozen_bytes = _over_shards(frozen_shapes, parts, stored_frozen) + code_bytes
    owned, copy_bytes, message_bytes, sharers = elements, 0, 0, _hpz_size(hpz, topology)
    outer_bytes = waiting_bytes = 0
    if local_steps is not None:
        outer_bytes = _FP32_BYTES * (elements + 2 * _owned(elements, topology))
        waiting_bytes, message_bytes = _crossing(shapes, topology, local_steps, gradients, weights)
    elif not is_world:
        owned = _owned(elements, topology)
        if accumulation_steps is not None:
            sent = _sent("int4" if gradients == "auto" else gradients, _FP32_BYTES)
            message_bytes = _over_shards(shapes, ranks, sent) * _trades(topology) // everyone
    elif sharers < ranks:
        sent = _sent(("int8" if nodes > 1 else "exact") if weights == "auto" else weights, width)
        codes = [shape for shape in frozen_shapes if frozen and _can_be_codes(shape)]
        dense = [*shapes, *(s for s in frozen_shapes if not (frozen and _can_be_codes(s)))]
        messages = _over_shards(dense, ranks, sent) + _over_shards(codes, ranks, stored_frozen)
        # On unequal nodes, hpZ's grid of messages may have blank cells, as in zpp_comm/_route.py.
        blanks = -topology.ranks_of(topology.node).start % topology.ranks_per_node
        kept = -(-(blanks + ranks) // topology.ranks_per_node) * topology.ranks_per_node
        copy_bytes = (messages + code_bytes) * kept // sharers

    gradient_bytes, optimizer_bytes = elements * _FP32_BYTES, owned * _FP32_BYTES * (1 + moments)
    offloaded = 0
    if offload_optimizer:
        are_unsent = is_world or nodes == 1 or local_steps is not None
        offloaded += optimizer_bytes + outer_bytes + waiting_bytes + are_unsent * gradient_bytes
    if stage == 0:
        gradient_bytes += weight_bytes
    if offload_parameters:
        offloaded += weight_bytes + frozen_bytes
    held = weight_bytes, frozen_bytes, copy_bytes, gradient_bytes, optimizer_bytes
    return Memory(*held, message_bytes + waiting_bytes, offloaded, outer_bytes)


def _owned(elements: int, topology: Topology) -> int:
    """How many of a shard's `elements` this node owns, in proportion to its number of ranks."""
    return -(-elements * topology.ranks_per_node // topology.world_size)


def _trades(topology: Topology) -> int:
    """The gradients that a rank sends plus receives, in units of 1 / world_size of its shard."""
    return topology.world_size + (topology.nodes - 2) * topology.ranks_per_node


def _crossing(
    shapes: Sequence[Shape], topology: Topology, local_steps: int, gradients: str, weights: str
) -> tuple[int, int]:
    """The bytes that fragments in flight hold, in the step of a round where they hold most.

    Returns the bytes of their weights as copied at departure, and those of their message buffers.
    """
    if not any(map(math.prod, shapes)):
        return 0, 0
    nodes, ranks, everyone = topology.nodes, topology.ranks_per_node, topology.world_size
    bits = _FORMAT_BITS | {"auto": _FORMAT_BITS["rot2"], "exact": 8 * _FP32_BYTES}
    timetable = predict_round(
        shapes, topology, local_steps, gradient_bits=bits[gradients], weight_bits=bits[weights]
    )

    def held(step: int) -> tuple[int, int]:
        waiting = buffers = 0
        for fragment, is_outward in timetable.on_their_way(step):
            waiting += _FP32_BYTES * fragment.elements
            # This node's own change, the messages sent, and buffers for those to be received.
            if is_outward:
                buffers += _FP32_BYTES * fragment.elements * ranks // everyone
                sent = fragment.traffic.gradient_bytes * _trades(topology)
                buffers += sent // (ranks * max(everyone - ranks, 1))
            else:  # A message from each node, this one too.
                sent = fragment.traffic.weight_bytes // ranks
                buffers += sent * everyone // (ranks * max(nodes - 1, 1))
                # On unequal nodes, each receiving rank gets a separate message.
                buffers += sent if topology.unequal else 0
        return waiting, buffers

    return max((held(fragment.step) for fragment in timetable.departures), key=sum)


def _replicated(
    shapes: Sequence[Shape], ranks: int, stage: int, width: int, moments: int, frozen_bytes: int
) -> Memory:
    elements = sum(map(math.prod, shapes))
    owned_bytes = _FP32_BYTES * (-(-elements // ranks) if stage else elements)
    has_masters = stage > 0 or width < _FP32_BYTES  # In fp32 stage 0, the weights are the masters.
    return Memory(
        weight_bytes=elements * width,
        frozen_bytes=frozen_bytes,
        gradient_bytes=(elements * width if stage < 2 else 0) + (owned_bytes if stage else 0),
        optimizer_bytes=owned_bytes * (has_masters + moments),
    )


def _over_shards(shapes: Sequence[Shape], ranks: int, size: Callable[[Shape, int], int]) -> int:
    """The sum of `size(shape, elements)` over the largest shard of each tensor."""
    return sum(size(shape, largest_shard(shape, ranks)) for shape in shapes)


def _sent(format: str, exact_bytes: int) -> Callable[[Shape, int], int]:
    def size(shape: Shape, elements: int) -> int:
        if format == "exact" or travels_exact(shape):
            return elements * exact_bytes
        return shard_bytes(shape, elements, _FORMAT_BITS[format])

    return size


def _row_bytes(elements: int, format: str) -> int:
    return -(-elements * _FORMAT_BITS[format] // 8) + _FP32_BYTES * -(-elements // _BLOCK_SIZE)


def _can_be_codes(shape: Shape) -> bool:
    return len(shape) == 2 and not travels_exact(shape)


def _hpz_size(hpz: bool | int, topology: Topology) -> int:
    """The number of ranks that share one copy of the weights. Without hpZ that is all ranks."""
    if isinstance(hpz, bool):
        return topology.ranks_per_node if hpz else topology.world_size
    topology.check_group_size("hpz", hpz)
    return hpz


def _listed(name: str, shapes: Iterable[Shape]) -> list[Shape]:
    listed = list(shapes)
    for shape in listed:
        if not isinstance(shape, Sequence) or any(type(n) is not int or n < 0 for n in shape):
            raise ValueError(
                f"{name} holds a {type(shape).__name__} that is no shape; give tuples of sizes, "
                f"such as each parameter's .shape"
            )
    return listed


def _check_count(name: str, value: object, *, least: int) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} is {value!r}; it must be a whole number of at least {least}")


def _check(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in list(allowed):
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")
