import pytest

from zpp_core import Topology

TORCHRUN = {"WORLD_SIZE": "6", "RANK": "5", "LOCAL_WORLD_SIZE": "2"}


def test_torchrun_variables_place_the_rank():
    topology = Topology.from_env(environ=TORCHRUN)
    assert topology == Topology(nodes=3, ranks_per_node=2, rank=5)
    assert (topology.node, topology.local_rank, topology.world_size) == (2, 1, 6)


def test_a_plain_process_is_a_job_of_one_rank():
    assert Topology.from_env(environ={}) == Topology(1, 1)


def test_ranks_per_node_overrides_the_variables():
    assert Topology.from_env(3, TORCHRUN) == Topology(2, 3, 5)


@pytest.mark.parametrize(
    ("ranks_per_node", "environ", "message"),
    [
        (4, TORCHRUN, r"6 rank\(s\) cannot form nodes of 4 \(ranks_per_node\)"),
        (2, {}, r"1 rank\(s\) cannot form nodes of 2"),
        (0, TORCHRUN, "ranks_per_node is 0"),
        (None, TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, "LOCAL_WORLD_SIZE"),
        (None, TORCHRUN | {"GROUP_WORLD_SIZE": "4"}, "cannot form 4 nodes of .* Topology.of"),
        (None, TORCHRUN | {"RANK": "6"}, "rank is 6"),
        (None, TORCHRUN | {"WORLD_SIZE": "six"}, "WORLD_SIZE is 'six'"),
        (None, {"WORLD_SIZE": "2"}, "RANK is not"),
    ],
)
def test_an_impossible_topology_names_its_cause(ranks_per_node, environ, message):
    with pytest.raises(ValueError, match=message):
        Topology.from_env(ranks_per_node, environ)


def test_unequal_nodes_place_every_rank():
    seen = [Topology.of((3, 1, 2), rank) for rank in range(6)]
    assert [t.node for t in seen] == [0, 0, 0, 1, 2, 2]
    assert [t.local_rank for t in seen] == [0, 1, 2, 0, 0, 1]
    assert [t.ranks_per_node for t in seen] == [3, 3, 3, 1, 2, 2]
    assert seen[0].ranks_of(2) == range(4, 6)
    assert Topology.of([2, 2], 3) == Topology(2, 2, 3)


@pytest.mark.parametrize(
    ("sizes", "rank", "message"),
    [((), 0, "number of nodes is 0"), ((2, 0), 0, "node 1 is 0"), ((2, 1), 3, "rank is 3")],
)
def test_impossible_sizes_name_their_cause(sizes, rank, message):
    with pytest.raises(ValueError, match=message):
        Topology.of(sizes, rank)
