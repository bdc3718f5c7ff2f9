"""The `world` layout on nodes of different sizes, and what stage 3 shares with `node` there."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import models
import ranks
import test_loading
import test_several_models
from loops import (
    EXACT,
    Recipe,
    each_with_zpp,
    loss_at,
    prepared,
    sgd,
    take_step,
    weights,
    with_plain_torch,
)
from models import Place
from test_world import losses, see_the_same_weights, world
from zpp_core import Topology, predict_world_traffic
from zpp_train import Config, full_state_dict, prepare


@pytest.mark.parametrize(
    ("sizes", "others"), [((2, 1), {"hpz": False, "overlap": False}), ((3, 2, 1), None)], ids=str
)
def test_exact_training_equals_one_process(sizes, others):
    recipes = [Recipe(models.PartlyFrozen, steps=2, layout="world")]
    if others:
        recipes += [replace(recipes[0], model=models.RandomRoutes, config=EXACT | others)]
    found = zip(*ranks.run(len(sizes), sizes, each_with_zpp, recipes), strict=True)
    expected = [with_plain_torch(recipe, sum(sizes)) for recipe in recipes]
    assert_close(list(found), expected, rtol=1e-5, atol=1e-5)


def quantized():
    model, optimizer = prepared(world())
    for step in range(2):
        take_step(model, optimizer, step, micro_batches=2)
    with pytest.raises(ValueError, match=r"hpz is 2; with nodes of 1\+2 ranks it must divide"):
        prepared(world(hpz=2))
    recipes = [world(models.PartlyFrozen, frozen="int8", hpz=hpz) for hpz in (True, False)]
    return optimizer.traffic, see_the_same_weights(), each_with_zpp(recipes)


def test_quantized_training_gives_all_ranks_one_model_for_the_predicted_bytes():
    results = ranks.run(2, (1, 2), quantized)
    shapes = [parameter.shape for parameter in models.Plain().parameters()]
    exact = with_plain_torch(world(models.PartlyFrozen), 3)
    for rank, (traffic, seen, (with_copy, without)) in enumerate(results):
        expected = predict_world_traffic(shapes, Topology.of((1, 2), rank), reductions=2)
        assert replace(traffic, control_bytes=0) == expected
        assert_close(seen, results[0][1], rtol=0, atol=0)
        assert_close(with_copy, without, rtol=0, atol=0)
        assert_close(losses(with_copy), losses(exact[rank]), rtol=0.03, atol=0.01)


class WithAScalar(models.Plain):
    """It stays whole, so its gradient takes another way."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def call(self, block, x, place):
        return self.gain * block(x)


SAMPLES = [(1, 1, 6), (5, 5, 2)]


def weighted():
    model, optimizer = prepared(Recipe(WithAScalar, sgd, 2, 1, None, layout="world"))
    for step, samples in enumerate(SAMPLES):
        optimizer.set_batch_size(samples[dist.get_rank()])
        take_step(model, optimizer, step)
    return weights(model)


def test_means_are_weighted_by_samples():
    torch.manual_seed(0)
    optimizer = sgd(model := WithAScalar())
    for step, samples in enumerate(SAMPLES):
        for rank, count in enumerate(samples):
            (loss_at(model, Place(step, 0, rank)) * count / sum(samples)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(ranks.run(2, (2, 1), weighted), [weights(model)] * 3, rtol=1e-5, atol=1e-5)


def in_one_loss(pairs):
    return [test_several_models.trained(test_several_models.adversarial, ways) for ways in pairs]


def test_a_node_of_one_rank_takes_part_in_the_votes_of_a_model_in_each_layout():
    pairs = [[("node", 2), ("world", 3)], [("world", 3), ("node", 3)]]
    expected = test_several_models.trained(test_several_models.adversarial)
    assert_close(ranks.run(2, (3, 1), in_one_loss, pairs), [[expected] * 2] * 4)


def load(good, other):
    def loaded(folder):
        model = test_loading.empty()
        return prepare(model, sgd(model), Config(**EXACT), pretrained=folder)[0]

    with pytest.raises(ValueError, match=r"\[0\] and \[1, 2\] read different weights"):
        loaded(other if dist.get_rank() else good)
    return full_state_dict(loaded(good))


def test_nodes_that_share_out_the_rows_differently_still_compare_their_files(tmp_path):
    state = test_loading.stored_state()
    good = test_loading.save(tmp_path / "good", state)
    swapped = state["stem.weight"][[*range(38), 39, 38]]
    other = test_loading.save(tmp_path / "other", state | {"stem.weight": swapped})
    assert_close(ranks.run(2, (1, 2), load, good, other)[0], dict(state), rtol=0, atol=0)
