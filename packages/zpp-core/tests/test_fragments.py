import math

from hypothesis import given
from hypothesis import strategies as st

from zpp_core import Topology, predict_traffic
from zpp_core._fragments import Fragments

matrices = st.lists(st.tuples(st.integers(32, 90), st.integers(32, 90)), min_size=1, max_size=6)


@st.composite
def jobs(draw):
    """The fragments of every rank of one job, and the tensors that must not be split."""
    nodes, size, steps = draw(st.integers(1, 4)), draw(st.integers(1, 3)), draw(st.integers(1, 40))
    shapes = [*draw(matrices), (draw(st.integers(0, 50)),)]
    unsplit = [at for at in range(len(shapes) - 1) if draw(st.booleans())]
    elements = draw(st.none() | st.integers(200, 5000))
    sizes = [size] * nodes if draw(st.booleans()) else [size, draw(st.integers(1, 4)), 2]
    topologies = (Topology.of(sizes, rank) for rank in range(sum(sizes)))
    return [Fragments(shapes, each, steps, unsplit, elements) for each in topologies], unsplit


@given(jobs())
def test_each_element_is_in_one_fragment_and_an_unsplit_tensor_is_all_in_one(job):
    for fragments in job[0]:
        for tensor, shard in enumerate(fragments.shards):
            own = [p for b in fragments.buckets for p in b.pieces if p.tensor == tensor]
            elements = [at for piece in own for at in range(piece.shard_start, piece.in_shard.stop)]
            assert (sorted(elements) if fragments.topology.unequal else elements) == list(
                range(shard.stop - shard.start)
            )
        for tensor in job[1]:
            assert sum(tensor in bucket.tensors for bucket in fragments.buckets) == 1


@given(jobs(), st.integers(0, 100))
def test_all_ranks_send_each_fragment_once_a_round_and_have_it_back_in_half_a_round(job, start):
    first, *_ = job[0]
    assert {(tuple(each.offsets), each.leg) for each in job[0]} == {
        (tuple(first.offsets), first.leg)
    }
    steps = range(start + 1, start + first.local_steps + 1)
    assert sorted(at for step in steps for at in first.leaving(step)) == [
        *range(len(first.buckets))
    ]
    assert 4 * first.leg <= first.local_steps
    assert first.leaving(-start) == []


def test_a_large_transformer_sends_under_0_07_bits_evenly_and_four_steps_late():
    shapes = [(128_256, 4096), *[(4096, 4096), (14336, 4096), (4096, 14336), (4096,)] * 48]
    fragments = Fragments(shapes, Topology(2, 8), 32, unsplit=[a for a in range(1, 193) if a % 4])
    sent = predict_traffic(fragments, gradient_bits=2, weight_bits=2).total_bytes
    assert 8 * sent / 32 / sum(map(math.prod, shapes)) < 0.07
    assert fragments.leg == 2
    assert all(fragments.leaving(step) + fragments.leaving(step + 1) for step in range(1, 33))
