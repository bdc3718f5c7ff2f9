"""The quick prediction of a round, against the fragments that the nodes really use."""

import pytest

from zpp_core import Topology, predict_traffic
from zpp_core._fragments import Fragments
from zpp_core._rounds import predict_round

SHAPES = [(5000, 384), *[(1152, 384), (384, 384), (1536, 384), (384,)] * 5]


@pytest.mark.parametrize(
    "topology",
    [Topology(2, 2), Topology(5, 1), Topology(16, 4), Topology.of((4, 1, 2), 6)],
    ids=str,
)
@pytest.mark.parametrize("unsplit", [(), range(1, len(SHAPES))], ids=["split", "unsplit"])
def test_a_round_has_the_bytes_and_the_legs_of_the_real_fragments(topology, unsplit):
    fragments = Fragments(SHAPES, topology, 32, unsplit)
    real = predict_traffic(fragments, gradient_bits=2, weight_bits=1)
    predicted = predict_round(SHAPES, topology, 32, unsplit=unsplit, weight_bits=1)
    assert predicted.total_bytes == pytest.approx(real.gradient_bytes + real.weight_bytes, rel=0.02)
    assert predicted.leg == fragments.leg
