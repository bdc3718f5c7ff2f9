import math
from collections import Counter
from itertools import pairwise, permutations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zpp_core import (
    Partition,
    Topology,
    Traffic,
    predict_node_traffic,
    predict_traffic,
    predict_zero3_traffic,
)
from zpp_core._buckets import Load
from zpp_core._parcels import parcels

shapes = st.lists(
    st.lists(st.integers(0, 9), max_size=3) | st.tuples(st.integers(2, 70), st.integers(30, 90)),
    max_size=6,
)


@st.composite
def jobs(draw, with_whole=True, unequal=False):
    """The partition of every rank of one job."""
    sizes = [draw(st.integers(1, 3))] * draw(st.integers(1, 4))
    if unequal and draw(st.booleans()):
        sizes = draw(st.lists(st.integers(1, 4), min_size=2, max_size=3))
    tensors = draw(shapes)
    options = {
        "block_size": draw(st.sampled_from([32, 128])),
        "bucket_elements": draw(st.none() | st.integers(1, 3000)),
    }
    if with_whole:
        options["whole"] = [at for at in range(len(tensors)) if draw(st.booleans())]
    return [Partition(tensors, Topology.of(sizes, rank), **options) for rank in range(sum(sizes))]


def owned(partition, tensor):
    return [
        piece
        for bucket in partition.buckets
        for piece in bucket.pieces
        if piece.node == partition.topology.node and piece.tensor == tensor
    ]


@given(jobs(unequal=True))
def test_every_element_has_exactly_one_owner(job):
    for tensor, shape in enumerate(job[0].shapes):
        elements = [
            partition.shards[tensor].start + piece.shard_start + offset
            for partition in job
            for piece in owned(partition, tensor)
            for offset in range(piece.size)
        ]
        assert sorted(elements) == list(range(math.prod(shape)))


@given(jobs(unequal=True))
def test_what_a_rank_owns_of_a_tensor_is_contiguous_in_its_row(job):
    for partition in job:
        for tensor in range(len(partition.shapes)):
            for before, after in pairwise(owned(partition, tensor)):
                assert before.in_row.stop == after.in_row.start


@given(jobs())
def test_pieces_stay_inside_their_bucket_and_share_no_block(job):
    for partition in job:
        for bucket in partition.buckets:
            block_size = 1 if bucket.exact else partition.block_size
            assert bucket.chunk_size % block_size == 0
            blocks = []
            for piece in bucket.pieces:
                chunk = bucket.chunks[piece.node]
                assert chunk.row_start <= piece.row_start < piece.in_row.stop <= chunk.in_row.stop
                assert piece.row_start % block_size == 0
                assert piece.tensor in bucket.tensors
                blocks += [
                    (piece.node, at) for at in range(piece.row_start, piece.in_row.stop, block_size)
                ]
            assert len(blocks) == len(set(blocks))


@given(jobs())
def test_all_ranks_have_the_same_buckets(job):
    outlines = {
        tuple((b.chunks, b.exact, b.tensors) for b in partition.buckets) for partition in job
    }
    assert len(outlines) == 1


@given(jobs(with_whole=False))
def test_without_whole_tensors_all_chunks_of_a_bucket_are_alike(job):
    for bucket in job[-1].buckets:
        assert {chunk[:2] for chunk in bucket.chunks} == {(bucket.row_start, bucket.chunk_size)}


@given(jobs(unequal=True))
def test_one_node_owns_all_shards_of_a_whole_tensor(job):
    for partition in job:
        assert partition.owners == job[0].owners
        for piece in (piece for bucket in partition.buckets for piece in bucket.pieces):
            assert piece.node == partition.owners.get(piece.tensor, piece.node)


def contents(partition, parcel):
    """What both ends of a message must agree on."""
    places = [
        (p.tensor, partition.shards[p.tensor].start + p.shard_start, p.size, p.seed, start)
        for p, start in parcel.starts.items()
    ]
    return parcel.node, parcel.load, places


@given(jobs(unequal=True))
def test_both_ends_agree_on_each_message_and_each_owned_element_goes_once_to_each_node(job):
    topology = job[0].topology
    for buckets in zip(*(partition.buckets for partition in job), strict=True):
        assert len({(b.exact, b.tensors, b.loads) for b in buckets}) == 1
        by_rank, ours, theirs = list(map(parcels, job, buckets)), {}, {}
        for rank, (partition, own) in enumerate(zip(job, by_rank, strict=True)):
            ours |= {(rank, peer): contents(partition, p) for peer, p in own.ours.items()}
            theirs |= {(peer, rank): contents(partition, p) for peer, p in own.theirs.items()}
        assert ours == theirs
        for owner, node in permutations(range(topology.nodes), 2):
            pairs = product(topology.ranks_of(owner), topology.ranks_of(node))
            sent = [ours[pair] for pair in pairs if pair in ours]
            assert Load.total(load for _, load, _ in sent) == buckets[0].loads[owner]
            own = (contents(job[rank], by_rank[rank].own) for rank in topology.ranks_of(owner))
            owned, received = (sorted(p[:3] for *_, ps in side for p in ps) for side in (own, sent))
            assert owned == received


@pytest.mark.parametrize("whole", [(), range(60)], ids=["ranges", "whole"])
def test_every_rank_of_unequal_nodes_owns_about_as_much(whole):
    shapes, sizes = [(1000, 384), (384, 1536), (385, 384)] * 20, (4, 1, 3)
    rows = [Partition(shapes, Topology.of(sizes, rank), whole=whole).row_size for rank in range(8)]
    assert rows == pytest.approx([sum(map(math.prod, shapes)) / 8] * 8, rel=0.1 if whole else 0.01)


def test_an_unequal_node_sends_the_gradients_that_it_does_not_own_and_the_weights_that_it_does():
    shapes, bits = [(3000, 1024)] * 2, {"gradient_bits": 32, "weight_bits": 16}
    for rank, share in ((0, 3 / 6), (4, 2 / 6), (5, 1 / 6)):
        sent = predict_node_traffic(shapes, Topology.of((3, 2, 1), rank), **bits)
        expected = 6000 * 1024 * 4 * (1 - share), 6000 * 1024 * 2 * share * 2
        assert (sent.gradient_bytes, sent.weight_bytes) == pytest.approx(expected, rel=0.002)


def test_whole_tensors_are_dealt_evenly_and_cost_no_padding():
    shapes = [(256, 128), (128, 512), (128, 128)] * 4
    partition = Partition(shapes, Topology(4, 2), whole=range(12), bucket_elements=50_000)
    assert partition.row_sizes == (sum(map(math.prod, shapes)) // 8,) * 4


def test_vectors_and_tiny_matrices_travel_exact_and_last():
    partition = Partition([(5000,), (64, 64), (5, 7), (1, 1, 4096), ()], Topology(2, 2))
    assert [(b.exact, b.tensors) for b in partition.buckets] == [
        (False, (1,)),
        (True, (0, 2, 3, 4)),
    ]


@pytest.mark.parametrize("nodes", [1, 2, 4])
def test_predicted_bits_per_parameter(nodes):
    traffic = predict_traffic(Partition([(1024, 1024)], Topology(nodes, 2)))
    crossing = 2**20 * (nodes - 1) // nodes
    gains = 2 * (nodes - 1) * (1024 + 512 // nodes + 1)
    assert traffic.gradient_bytes == crossing * 4.125 / 8 + gains
    assert traffic.weight_bytes == crossing * 4.25 / 8


@given(jobs(unequal=True))
def test_a_bucket_has_room_for_the_gains_of_every_chunk(job):
    for partition in job:
        for bucket in (bucket for bucket in partition.buckets if not bucket.exact):
            gains = Counter()
            for piece in bucket.pieces:
                elements = range(piece.shard_start, piece.shard_start + piece.size)
                places = [divmod(at, partition.shapes[piece.tensor][1]) for at in elements]
                gains[piece.node] += sum(len(set(lines)) for lines in zip(*places, strict=True))
            assert all(n <= bucket.chunks[node].gradient_extra_bytes for node, n in gains.items())


@given(shapes, st.integers(1, 5), st.integers(1, 3), st.sampled_from([1, 2, 4, 16]))
def test_the_quick_prediction_is_that_of_the_buckets(tensors, nodes, ranks_per_node, bits):
    topology = Topology(nodes, ranks_per_node)
    full = predict_traffic(Partition(tensors, topology, bucket_elements=700), weight_bits=bits)
    quick = predict_node_traffic(tensors, topology, weight_bits=bits, bucket_elements=700)
    assert quick == Traffic(full.gradient_bytes, full.weight_bytes)


def test_zero3_sends_36_bits_per_micro_batch_on_two_nodes_of_two():
    assert predict_zero3_traffic(1000, Topology(2, 2), micro_batches=4).total_bytes == 18_000
    assert predict_zero3_traffic(1000, Topology(1, 4)) == Traffic()


@pytest.mark.parametrize("options", [{"block_size": 0}, {"bucket_elements": 0}])
def test_bad_sizes_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is 0"):
        Partition([(4, 4)], Topology(1, 1), **options)


def test_a_large_model_has_no_more_messages_on_64_nodes_than_on_16():
    shapes = [(1 << 14, 1 << 14)] * 32
    counts = {nodes: len(Partition(shapes, Topology(nodes, 8)).buckets) for nodes in (2, 16, 64)}
    assert counts == {2: 64, 16: 64, 64: 16}
