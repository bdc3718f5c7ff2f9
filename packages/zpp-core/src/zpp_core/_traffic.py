"""Bytes that leave one node in one optimizer step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from zpp_core._partition import Partition, travels_exact
from zpp_core._topology import Topology

_SCALE_BYTES = 4
# The squared norm and four counts, in float64.
_MEASUREMENT_BYTES = 40
_BLOCK_SIZE = 128


@dataclass(frozen=True)
class Traffic:
    """Payload that one node sends to all the others in one step, without network headers.

    The seconds are those that one rank's host waited for such messages. Comparisons ignore them.
    """

    gradient_bytes: int = 0
    weight_bytes: int = 0
    control_bytes: int = 0
    gradient_wait_seconds: float = field(default=0.0, compare=False)
    weight_wait_seconds: float = field(default=0.0, compare=False)
    control_wait_seconds: float = field(default=0.0, compare=False)

    @property
    def total_bytes(self) -> int:
        return self.gradient_bytes + self.weight_bytes + self.control_bytes


def predict_traffic(
    partition: Partition, *, gradient_bits: int = 4, weight_bits: int = 4
) -> Traffic:
    """An applied step of the `node` layout. Widths under 16 bits also carry a scale per block."""
    topology = partition.topology
    messages = topology.ranks_per_node * (topology.nodes - 1)
    flags = len(partition.shapes) + len(partition.buckets) + 1
    return Traffic(
        gradient_bytes=messages * _row_bytes(partition, gradient_bits),
        weight_bytes=messages * _row_bytes(partition, weight_bits),
        control_bytes=messages * (flags + _MEASUREMENT_BYTES),
    )


def predict_node_traffic(
    shapes: Sequence[Sequence[int]],
    topology: Topology,
    *,
    gradient_bits: int = 4,
    weight_bits: int = 4,
) -> Traffic:
    """`predict_traffic` without the control bytes, in a time that does not grow with the nodes."""
    nodes, rooms = topology.nodes, {False: 0, True: 0}
    for shape in shapes:
        size = -(-(shape[0] if shape else 1) // topology.ranks_per_node) * math.prod(shape[1:])
        exact = travels_exact(shape)
        rooms[exact] += size if exact else -(-size // _BLOCK_SIZE)
    small, large = -(-rooms[True] // nodes), -(-rooms[False] // nodes) * _BLOCK_SIZE
    messages = topology.ranks_per_node * (nodes - 1)
    sizes = (_message_bytes(small, large, _BLOCK_SIZE, b) for b in (gradient_bits, weight_bits))
    return Traffic(*(messages * size for size in sizes))


def predict_world_traffic(
    shapes: Sequence[Sequence[int]],
    topology: Topology,
    *,
    gathers: int = 1,
    reductions: int = 1,
    gradient_bits: int = 4,
    weight_bits: int = 8,
    exact_bits: int = 16,
) -> Traffic:
    """The weights and gradients of the `world` layout. `exact_bits` is for small tensors.

    A step has one reduction for each micro-batch. It has one gather with hpZ, and without it two
    for each micro-batch.
    """

    def one_pass(bits: int) -> int:
        _check_width(bits)
        total = 0
        for shape in shapes:
            size = -(-(shape[0] if shape else 1) // topology.world_size) * math.prod(shape[1:])
            if travels_exact(shape) or bits >= 16:
                total += size * (exact_bits if travels_exact(shape) else bits) // 8
            else:
                total += -(-size // _BLOCK_SIZE) * (_BLOCK_SIZE * bits // 8 + _SCALE_BYTES)
        return total * topology.ranks_per_node * (topology.nodes - 1)

    _check_width(exact_bits)
    return Traffic(reductions * one_pass(gradient_bits), gathers * one_pass(weight_bits))


def predict_zero3_traffic(
    parameters: int, topology: Topology, *, bits: int = 16, micro_batches: int = 1
) -> Traffic:
    """Plain ZeRO-3 on an ideal ring: two gathers and one reduction for every micro-batch."""
    if topology.nodes == 1:
        return Traffic()
    ranks = topology.world_size
    one_pass = micro_batches * parameters * bits * (ranks - 1) // (8 * ranks)
    return Traffic(gradient_bytes=one_pass, weight_bytes=2 * one_pass)


def _check_width(bits: int) -> None:
    if not 1 <= bits <= 32:
        raise ValueError(f"a width of {bits} bits was given; it must be from 1 to 32")


def _row_bytes(partition: Partition, bits: int) -> int:
    small = sum(bucket.chunk_size for bucket in partition.buckets if bucket.exact)
    return _message_bytes(small, partition.row_size - small, partition.block_size, bits)


def _message_bytes(small: int, large: int, block_size: int, bits: int) -> int:
    _check_width(bits)
    scales = large // block_size if bits < 16 else 0
    return 4 * small + large * bits // 8 + _SCALE_BYTES * scales
