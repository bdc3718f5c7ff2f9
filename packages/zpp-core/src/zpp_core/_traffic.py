"""Bytes that leave one node in one optimizer step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from zpp_core._buckets import Cut, UnevenCut, cuts, largest_shard, travels_exact
from zpp_core._gains import gradient_extra_bytes, matrix_columns, weight_extra_bytes
from zpp_core._partition import Bucket, Partition
from zpp_core._topology import Topology

# Blocks whose values were divided by gains have bf16 scales, and the others fp32 ones.
_SCALE_BYTES, _SHORT_SCALE_BYTES = 4, 2
_WIDEST_ROT_BITS = 3
# The squared norm and four counts, in float64.
_MEASUREMENT_BYTES = 40
_BLOCK_SIZE = 128


@dataclass(frozen=True)
class Traffic:
    """Payload that one node sends to all the others in one step, without network headers.

    The seconds are those that one rank's host waited. Comparisons ignore them.

    Attributes:
        gradient_bytes: the bytes of gradients.
        weight_bytes: the bytes of weights, or of their differences.
        control_bytes: the bytes of flags, norms and counts.
        gradient_wait_seconds: the wait for gradients.
        weight_wait_seconds: the wait for weights.
        control_wait_seconds: the wait for flags, norms and counts.
    """

    gradient_bytes: int = 0
    weight_bytes: int = 0
    control_bytes: int = 0
    gradient_wait_seconds: float = field(default=0.0, compare=False)
    weight_wait_seconds: float = field(default=0.0, compare=False)
    control_wait_seconds: float = field(default=0.0, compare=False)

    @property
    def total_bytes(self) -> int:
        """The sum of the three kinds of bytes."""
        return self.gradient_bytes + self.weight_bytes + self.control_bytes


def predict_traffic(
    partition: Partition, *, gradient_bits: int = 4, weight_bits: int = 4
) -> Traffic:
    """Predict the bytes of an applied step of the `node` layout.

    Widths under 16 bits also carry scales and gains. Weights of up to 3 bits are in a `rot` format.

    Args:
        partition: how the trained tensors are split.
        gradient_bits: the bits in which an element of a gradient is sent.
        weight_bits: the bits in which an element of a weight is sent.

    Returns:
        The bytes that leave the node of the partition's rank.

    Raises:
        ValueError: a number of bits is not from 1 to 32.
    """
    topology, flags = partition.topology, len(partition.shapes) + len(partition.buckets) + 1
    sent = traffic_of_buckets(partition.buckets, partition, gradient_bits, weight_bits)
    control = (flags + _MEASUREMENT_BYTES) * (topology.world_size - topology.ranks_per_node)
    return Traffic(sent.gradient_bytes, sent.weight_bytes, control)


def traffic_of_buckets(
    buckets: Sequence[Bucket], partition: Partition, gradient_bits: int, weight_bits: int
) -> Traffic:
    """The bytes that leave this rank's node when each of `buckets` crosses the link once."""
    topology, gradients, weights = partition.topology, 0, 0
    for node in range(topology.nodes):
        loads = ((bucket.loads[node], bucket.exact) for bucket in buckets)
        row = ((c.size, exact, c.gradient_extra_bytes, c.weight_extra_bytes) for c, exact in loads)
        to_owner, from_owner = _row_bytes(row, partition.block_size, gradient_bits, weight_bits)
        if node == topology.node:
            weights = from_owner * (topology.nodes - 1)
        else:
            gradients += to_owner
    return Traffic(gradients, weights)


def predict_node_traffic(
    shapes: Sequence[Sequence[int]],
    topology: Topology,
    *,
    gradient_bits: int = 4,
    weight_bits: int = 4,
    bucket_elements: int | None = None,
) -> Traffic:
    """Predict a step of the `node` layout from shapes alone, which is quick on many nodes.

    Args:
        shapes: the shapes of the trained tensors.
        topology: the nodes, seen from a rank of the one that sends.
        gradient_bits: the bits in which an element of a gradient is sent.
        weight_bits: the bits in which an element of a weight is sent.
        bucket_elements: as in `Partition`.

    Returns:
        The result of `predict_traffic` without control bytes, if no tensor must stay whole.

    Raises:
        ValueError: a number of bits is not from 1 to 32, or `bucket_elements` is below 1.
    """
    if topology.unequal:
        partition = Partition(shapes, topology, bucket_elements=bucket_elements)
        return traffic_of_buckets(partition.buckets, partition, gradient_bits, weight_bits)
    found = cuts(shapes, topology, _BLOCK_SIZE, bucket_elements)
    return traffic_of_cuts(found, topology, gradient_bits, weight_bits)


def traffic_of_cuts(
    found: Iterable[Cut | UnevenCut], topology: Topology, gradient_bits: int, weight_bits: int
) -> Traffic:
    """The bytes that leave a node when each bucket crosses once. Chunks must be equal."""
    chunks = [
        (
            len(cut.chunk(0)),
            cut.exact,
            cut.extra_bytes(gradient_extra_bytes)[0],
            cut.extra_bytes(weight_extra_bytes)[0],
        )
        for cut in found
    ]
    sizes = _row_bytes(chunks, _BLOCK_SIZE, gradient_bits, weight_bits)
    messages = topology.ranks_per_node * (topology.nodes - 1)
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
    """Predict the bytes of weights and gradients in a step of the `world` layout.

    Args:
        shapes: the shapes of the trained tensors.
        topology: the nodes, seen from a rank of the one that sends.
        gathers: how often the weights cross in a step. That is once with hpZ, and without it twice
            for each micro-batch.
        reductions: how often the gradients cross, which is once for each micro-batch.
        gradient_bits: the bits in which an element of a gradient is sent.
        weight_bits: the bits in which an element of a weight is sent.
        exact_bits: the bits of an element of a small tensor, which is not quantized.

    Returns:
        The bytes that leave that node.

    Raises:
        ValueError: a number of bits is not from 1 to 32.
    """

    def one_message(bits: int) -> int:
        _check_width(bits)
        total = 0
        for shape in shapes:
            size = largest_shard(shape, topology.world_size)
            if travels_exact(shape) or bits >= 16:
                total += size * (exact_bits if travels_exact(shape) else bits) // 8
            else:
                total += shard_bytes(shape, size, bits)
        return total

    _check_width(exact_bits)
    # A node sends a sum to each rank outside it, and each of its shards to each other node.
    sums = reductions * (topology.world_size - topology.ranks_per_node)
    shards = gathers * topology.ranks_per_node * (topology.nodes - 1)
    return Traffic(sums * one_message(gradient_bits), shards * one_message(weight_bits))


def predict_zero3_traffic(
    parameters: int, topology: Topology, *, bits: int = 16, micro_batches: int = 1
) -> Traffic:
    """Predict the bytes of a step of plain ZeRO-3 on an ideal ring.

    Args:
        parameters: the number of elements in the model.
        topology: the nodes.
        bits: the bits in which an element is sent.
        micro_batches: their number in a step. Each takes two gathers and one reduction.

    Returns:
        The bytes that leave one node.
    """
    if topology.nodes == 1:
        return Traffic()
    ranks = topology.world_size
    one_pass = micro_batches * parameters * bits * (ranks - 1) // (8 * ranks)
    return Traffic(gradient_bytes=one_pass, weight_bytes=2 * one_pass)


def shard_bytes(shape: Sequence[int], size: int, bits: int) -> int:
    """The bytes of a quantized message of `size` elements: whole rows of a tensor of `shape`."""
    columns = matrix_columns(shape)
    return _message_bytes(size + -size % _BLOCK_SIZE, _BLOCK_SIZE, bits, columns + size // columns)


def _check_width(bits: int) -> None:
    if not 1 <= bits <= 32:
        raise ValueError(f"a width of {bits} bits was given; it must be from 1 to 32")


def _row_bytes(
    chunks: Iterable[tuple[int, bool, int, int]],
    block_size: int,
    gradient_bits: int,
    weight_bits: int,
) -> tuple[int, int]:
    """The bytes of a row's gradient messages, and those of its weight messages.

    Each chunk is (size, is exact, extra bytes for gradients, extra bytes for weights).
    """
    _check_width(gradient_bits)
    _check_width(weight_bits)
    gradients = weights = 0
    for size, exact, for_gradients, for_weights in chunks:
        extra = for_weights if weight_bits <= _WIDEST_ROT_BITS else None
        gradients += _message_bytes(size, block_size, 32 if exact else gradient_bits, for_gradients)
        weights += _message_bytes(size, block_size, 32 if exact else weight_bits, extra)
    return gradients, weights


def _message_bytes(size: int, block_size: int, bits: int, extra_bytes: int | None) -> int:
    """The bytes of a message of whole blocks. `extra_bytes` is None if it carries no gains."""
    codes, blocks = size * bits // 8, size // block_size
    if bits >= 16:
        return codes
    if extra_bytes is None:
        return codes + _SCALE_BYTES * blocks
    return codes + _SHORT_SCALE_BYTES * blocks + extra_bytes
