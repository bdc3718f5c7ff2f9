import functools
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ranks
import zpp_comm
from zpp_comm import Groups, WorldExchange, _chunks, _route, _transfer
from zpp_comm._fsdp import _launched_topology
from zpp_core import Topology, predict_world_traffic
from zpp_quant import quantize

TOPOLOGIES = [(1, 1), (1, 2), (2, 1), (2, 2), (3, 2), (1, 5), (3, (1, 3, 2))]


def start():
    """Chunks are small, so that tensors span several."""
    return Groups(_launched_topology(), ranks.device(), chunk_elements=512)


def values(rank, size, dtype=torch.float32):
    result = torch.randn(size, generator=torch.Generator().manual_seed(rank))
    return result.to(ranks.device(), dtype)


def ones(*shape):
    return torch.ones(shape, device=ranks.device())


def everyones(size, dtype=torch.float32):
    return torch.stack([values(rank, size, dtype) for rank in range(dist.get_world_size())])


def gather_everything():
    groups, rank = start(), dist.get_rank()
    encodings = [
        {"format": "int8"},
        {"format": "nf4", "block_size": 32},
        {"format": "int4", "rotate": True, "seed": 5},
        {"format": "rot3"},
    ]
    for size in (0, 1, 2305):
        for dtype in (torch.float32, torch.bfloat16, torch.int16):
            expected = everyones(size, dtype)
            out = torch.empty_like(expected.t(), memory_format=torch.contiguous_format).t()
            zpp_comm.all_gather(out, expected[rank], "exact", groups=groups)
            assert torch.equal(out, expected)
    for size in (1, 501):
        for options in encodings:
            x, out = everyones(size, torch.bfloat16), everyones(size, torch.bfloat16)
            zpp_comm.all_gather(out, out[rank], groups=groups, **options)
            assert torch.equal(out, quantize(x, **options).dequantize())
    x, out = everyones(2305), ones(dist.get_world_size(), 2305)
    zpp_comm.all_gather(out, x[rank], "int8", groups=groups)
    assert torch.equal(out, quantize(x, "int8").dequantize())


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
@pytest.mark.usefixtures("each_backend")
def test_every_rank_gathers_what_the_quantizer_gives(topology):
    ranks.run(*topology, gather_everything)


def reduce_everything():
    groups, rank, world = start(), dist.get_rank(), dist.get_world_size()
    results = []
    for size in (0, 1, 35, 2305):
        for format, bound in (("exact", 1e-6), ("int8", 0.02), ("int4", 0.25)):
            x, out = everyones(world * size), ones(size)
            zpp_comm.reduce_scatter(out, x[rank], format, groups=groups, op=dist.ReduceOp.AVG)
            mean = x.mean(0).view(world, size)
            assert (out - mean[rank]).norm() <= bound * mean.norm()
            x = everyones(size)
            total = x[rank].clone()
            zpp_comm.all_reduce(total, format, groups=groups)
            assert (total - x.sum(0)).norm() <= bound * x.abs().sum(0).norm()
            results.append(total)
    for options in ({"seed": 0}, {"rounding": "stochastic"}, {"rotate": True, "seed": 2**64 - 1}):
        x = everyones(world * 2305)
        results.append(x[rank].clone())
        zpp_comm.all_reduce(results[-1], "int8", groups=groups, **options)
        assert (results[-1] - x.sum(0)).norm() <= 0.02 * x.sum(0).norm()
    large = 60000 * ones(world * 64).half()
    zpp_comm.all_reduce(large, "exact", groups=groups, op=dist.ReduceOp.AVG)
    assert_close(large, torch.full_like(large, 60000))
    poisoned = ones(world * 256)
    poisoned[0] = torch.inf if rank == world - 1 else 1
    zpp_comm.all_reduce(poisoned, "int4", groups=groups)
    assert not poisoned[0].isfinite()
    assert poisoned[128:].isfinite().all()
    return results


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
@pytest.mark.usefixtures("each_backend")
def test_sums_are_within_the_bound_and_the_same_on_all_ranks(topology):
    results = ranks.run(*topology, reduce_everything)
    assert_close(results, results[:1] * len(results), rtol=0, atol=0)


def count_bytes():
    groups, world = start(), dist.get_world_size()
    part, whole = ones(4096).bfloat16(), ones(world * 4096).bfloat16()
    return [
        zpp_comm.all_gather(whole, part, "exact", groups=groups),
        zpp_comm.all_gather(whole, part, "int8", groups=groups),
        zpp_comm.reduce_scatter(part, whole, "exact", groups=groups),
        zpp_comm.reduce_scatter(part, whole, "int4", groups=groups),
        zpp_comm.all_reduce(whole, "int4", groups=groups),
    ]


@pytest.mark.parametrize("nodes", [1, 2, 3])
def test_a_part_crosses_once_to_each_other_node(nodes):
    elements = 2 * 4096 * (nodes - 1)
    expected = [elements * bits / 8 for bits in (16, 8.25, 16, 4.25, 8.5)]
    assert ranks.run(nodes, 2, count_bytes) == [expected] * 2 * nodes


def count_messages(hpz):
    """The bytes that this rank has really sent to each other, beside those that are reported."""
    groups, sent, launch = start(), torch.zeros(dist.get_world_size()), _transfer._start

    def recorded(group, outgoing, incoming, in_node):
        peers = [rank for rank in dist.get_process_group_ranks(group) if rank != dist.get_rank()]
        sent[peers] += torch.tensor([message.nbytes for message in outgoing])
        return launch(group, outgoing, incoming, in_node)

    ranks.patch(_transfer, "_start", recorded)
    exchange, world = WorldExchange(groups, hpz=hpz), dist.get_world_size()
    unit = exchange.unit([torch.empty(shape, requires_grad=True) for shape in SHAPES])
    shards = ones(sum(-(-shape[0] // world) * math.prod(shape[1:]) for shape in SHAPES))
    for _ in range(2):
        unit.gather(whole := ones(world * len(shards)), shards)
    unit.reduce(shards, whole)
    return sent, exchange.take_traffic()


@pytest.mark.parametrize(
    ("sizes", "hpz"), [((1, 3, 2), True), ((2, 4), 2), ((2, 1), None)], ids=str
)
def test_what_leaves_each_unequal_node_is_what_is_reported_and_predicted(sizes, hpz):
    sent, reported = zip(*ranks.run(len(sizes), sizes, count_messages, hpz), strict=True)
    for rank, traffic in enumerate(reported):
        topology = Topology.of(sizes, rank)
        ours = topology.ranks_of(topology.node)
        by_receiver = sum(sent[sender] for sender in ours)
        assert by_receiver.sum() - by_receiver[ours].sum() == traffic.total_bytes
        gathers = 1 if hpz else 2
        assert traffic == predict_world_traffic(SHAPES, topology, gathers=gathers, exact_bits=32)


def record_launches():
    groups, launches, launch = start(), [], _transfer._start

    def recorded(group, *messages, in_node):
        launches.append("cross" if group is groups.cross else "node")
        return launch(group, *messages, in_node)

    ranks.patch(_transfer, "_start", recorded)
    zpp_comm.all_gather(ones(4, 1536), ones(1536), "int8", groups=groups, check=False)
    return launches


def test_the_next_chunk_crosses_while_the_last_spreads_in_the_node():
    expected = ["cross", "cross", "node", "cross", "node", "node"]
    assert ranks.run(2, 2, record_launches, backend="gloo") == [expected] * 4


def test_the_pipeline_finishes_jobs_of_any_length():
    finished = []

    def job(hops):
        yield from [None] * hops
        finished.append(hops)

    _route.pipeline(map(job, (3, 0, 2, 1)))
    assert sorted(finished) == [0, 1, 2, 3]


def mistakes():
    return [
        ({"format": "int4"}, "but rank 3 called all_gather .*as int4"),
        ({"x": ones(9), "out": (0 * ones(36))}, "on 8 elements .* on 9 elements"),
        ({"out": (0 * ones(31))}, "out has 31 elements; it must have 32"),
        ({"out": (0 * ones(32)).double()}, "out is torch.float64"),
        ({"out": (0 * ones(1)).expand(32)}, "expanded view"),
        ({"x": [1.0]}, "x is a list"),
        ({"format": "int3"}, "format is 'int3'"),
        ({"format": "exact", "seed": 1}, "have no effect"),
        ({"rounding": "up"}, "rounding is 'up'"),
    ]


def make_mistakes():
    groups = start()
    for change, message in mistakes():
        call = {"out": 0 * ones(32), "x": ones(8), "format": "int8"}
        call |= change if dist.get_rank() == 3 else {}
        with pytest.raises((TypeError, ValueError), match=message):
            zpp_comm.all_gather(**call, groups=groups)
        assert not call["out"].any()
    op = dist.ReduceOp.MAX if dist.get_rank() == 1 else dist.ReduceOp.SUM
    with pytest.raises(ValueError, match="op is"):
        zpp_comm.all_reduce(ones(4), "int8", groups=groups, op=op)


def test_one_ranks_mistake_raises_on_all_and_writes_nothing():
    ranks.run(2, 2, make_mistakes)


shards = st.tuples(st.integers(0, 300), st.sampled_from([None, 7]))


@given(st.lists(shards, min_size=1, max_size=6).filter(lambda s: s[0][0]), st.integers(0, 9))
def test_a_chunk_covers_each_shard_once_and_no_block_spans_two(shards, offset):
    starts = list(itertools.accumulate((2 * size for size, _ in shards), initial=offset))
    placed = [_chunks.Shard(at, 2 * n, c) for at, (n, c) in zip(starts, shards, strict=False)]
    chunk = _chunks.join(placed, torch.bfloat16, _chunks.Encoding("int8"))
    rows = (1 + torch.arange(3 * starts[-1]) % 251).to(torch.uint8).view(3, -1)
    taken = chunk.take(rows, lambda shape, dtype: torch.ones(shape, dtype=dtype))
    chunk.put(taken, copy := torch.zeros_like(rows))
    assert torch.equal(copy[:, offset:], rows[:, offset:])
    assert not copy[:, :offset].any()
    assert taken.view(torch.uint8).count_nonzero() == copy.count_nonzero()
    if chunk.coded.nbytes:
        assert all(piece.start % 128 == 0 for piece in chunk.coding.pieces.each)


SHAPES = [(50, 70), (70,), (3, 1000)]


def gather_around_updates(hpz):
    groups, world = start(), dist.get_world_size()
    exchange = WorldExchange(groups, hpz=hpz)
    meta = functools.partial(torch.empty, device="meta")
    unit = exchange.unit([*(meta(shape, requires_grad=True) for shape in SHAPES), meta(96, 32)])
    size = sum(-(-shape[0] // world) * torch.Size(shape[1:]).numel() for shape in SHAPES)
    shards = values(dist.get_rank(), size + 96 * 32 // world)
    results, sent = [], []
    for updates in (False, True, False, False):
        results.append(ones(world * len(shards)))
        unit.gather(results[-1], shards)
        sent.append(exchange.take_traffic().weight_bytes)
        shards[:size] += updates
        exchange.end_step(applied=updates)
    return results, sent


@pytest.mark.parametrize(("topology", "hpz"), [((2, 2), 2), ((2, 2), 1), ((4, 1), 2), ((1, 4), 2)])
def test_the_hpz_copy_is_never_stale_and_saves_the_crossing(topology, hpz):
    with_copy, without = (ranks.run(*topology, gather_around_updates, size) for size in (hpz, None))
    for (results, _), (expected, _) in zip(with_copy, without, strict=True):
        assert_close(results, expected, rtol=0, atol=0)
        assert not torch.equal(results[1], results[2])
    everything, trained = (
        predict_world_traffic(shapes, Topology(*topology), exact_bits=32).weight_bytes
        for shapes in ([*SHAPES, (96, 32)], SHAPES)
    )
    assert without[0][1] == [everything] * 4
    if hpz <= topology[1]:
        assert with_copy[0][1] == [everything, 0, trained, 0]
    else:  # A rank sends half of the four messages to one node, and not its own to three.
        padding = 2 * 2 * 15  # At most, in two chunks of two messages.
        assert 0 <= with_copy[0][1][1] - everything * 2 // 3 <= padding
