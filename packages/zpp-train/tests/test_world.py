"""What only the `world` layout has: qwZ, hpZ and qgZ."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import models
import ranks
from loops import (
    EXACT,
    Recipe,
    assert_equals_one_process,
    loss_at,
    prepared,
    sgd,
    take_step,
    with_plain_torch,
    with_zpp,
)
from models import Place
from zpp_core import Topology, predict_world_traffic


def world(model=models.Plain, **config):
    return Recipe(model, sgd, steps=3, layout="world", config=config)


def losses(history):
    return [step["losses"] for step in history]


def run_each(recipes):
    return [with_zpp(recipe) for recipe in recipes]


def test_each_switch_works_alone_and_hpz_changes_no_bit():
    formats = list(itertools.product(["exact", "int8"], ["exact", "int4"]))
    recipes = [
        world(models.RandomRoutes, precision="fp32", weights=weights, gradients=gradients, hpz=hpz)
        for weights, gradients in formats
        for hpz in (True, False)
    ]
    for rank, runs in enumerate(ranks.run(2, 2, run_each, recipes)):
        assert_close(runs[::2], runs[1::2], rtol=0, atol=0)
        expected = losses(with_plain_torch(recipes[0], 4)[rank])
        assert_close(list(map(losses, runs)), [expected] * 8, rtol=0.03, atol=0.01)
        assert len({str(losses(run)) for run in runs}) == len(formats)


@pytest.mark.parametrize(
    ("topology", "hpz"), [((1, 4), 2), ((4, 1), 2), ((2, 2), 4), ((3, 2), False)]
)
def test_any_hpz_group_trains_as_one_process_would(topology, hpz):
    recipe = Recipe(models.PartlyFrozen, evaluate=True, layout="world", config=EXACT | {"hpz": hpz})
    assert_equals_one_process(*topology, recipe)


def see_the_same_weights():
    model, optimizer = prepared(world())
    seen, layer = [], model.blocks[1].up
    layer.register_forward_hook(lambda *_: seen.append(layer.weight.detach().clone()))
    layer.register_full_backward_hook(lambda *_: seen.append(layer.weight.detach().clone()))
    for step in range(2):
        take_step(model, optimizer, step)
    return seen


def test_all_ranks_compute_with_the_same_weights_in_forward_and_backward():
    for seen in (results := ranks.run(2, 2, see_the_same_weights)):
        assert_close(seen, results[0], rtol=0, atol=0)
        assert_close(seen[::2], seen[1::2], rtol=0, atol=0)
        assert not torch.equal(seen[0], seen[2])


def traffic_of(hpz):
    model, optimizer = prepared(world(hpz=hpz))
    for step in range(2):
        take_step(model, optimizer, step, micro_batches=2)
    return optimizer.traffic


@pytest.mark.parametrize(("nodes", "hpz"), [(2, True), (3, True), (2, False)])
def test_the_counter_shows_what_zpp_core_predicts(nodes, hpz):
    def predicted(module, gathers):
        shapes = [parameter.shape for parameter in module.parameters()]
        return predict_world_traffic(shapes, Topology(nodes, 2), gathers=gathers, reductions=2)

    model = models.Plain()
    expected = predicted(model, 1 if hpz else 2)
    again_in_backward = 0 if hpz else predicted(model.blocks, 2).weight_bytes
    for traffic in ranks.run(nodes, 2, traffic_of, hpz):
        assert traffic.gradient_bytes == expected.gradient_bytes
        assert traffic.weight_bytes == expected.weight_bytes + again_in_backward
        assert traffic.control_bytes > 0


def losses_around_edits(hpz):
    model, optimizer = prepared(world(models.PartlyFrozen, hpz=hpz))
    take_step(model, optimizer, 0)
    found = []
    with torch.no_grad():
        for weight in (None, model.blocks[0].up.weight, model.blocks[2].up.weight):
            if weight is not None and dist.get_rank() == 3:
                weight.to_local().data[0, 0] += 5  # as quietly as can be
            found.append(loss_at(model, Place(1, 0, 0)).item())
    return found


def test_the_hpz_copy_follows_an_edit_of_one_element_on_one_rank():
    with_copy, without = (ranks.run(2, 2, losses_around_edits, hpz) for hpz in (True, False))
    assert with_copy == without
    assert len(set(with_copy[0])) == 3


def ask_for_a_bad_group():
    with pytest.raises(ValueError, match="hpz is 3; with 3 node"):
        prepared(world(hpz=3))


def test_a_group_that_would_split_a_node_unevenly_is_refused():
    ranks.run(3, 2, ask_for_a_bad_group)


def warnings_of(config):
    with pytest.MonkeyPatch.context() as patch:
        found = []
        patch.setattr("logging.Logger.warning", lambda _, text, *args: found.append(text % args))
        prepared(world(**config))
    return found if dist.get_rank() == 0 else None


def test_settings_that_can_have_no_effect_say_so():
    config = {"weights": "int8", "gradients": "int4", "frozen": "int8"}
    found = ranks.run(1, 2, warnings_of, config)[0]
    assert [text.split()[0] for text in found] == ["Config.gradients", "Config.frozen"]
