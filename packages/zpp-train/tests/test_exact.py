"""With nothing quantized, zpp is plain PyTorch."""

from dataclasses import replace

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
    both_layouts,
    loss_at,
    prepared,
    sgd,
    take_step,
    weights,
    with_plain_torch,
)
from models import Place
from zpp_train import Config, prepare


@pytest.mark.parametrize("topology", [(1, 1), (1, 2), (2, 1), (2, 2), (3, 2)], ids=str)
@pytest.mark.parametrize(
    "recipe",
    [Recipe(models.Plain), Recipe(models.Plain, sgd, overlap=False, max_grad_norm=None)],
    ids=["adamw-clipped", "sgd"],
)
@both_layouts
def test_any_topology_trains_rank_zeros_weights_as_one_process_would(topology, recipe, layout):
    history = assert_equals_one_process(*topology, replace(recipe, layout=layout))[0]
    assert history[0]["norm"] > 0.5  # so clipping had something to do


@pytest.mark.parametrize("model", models.AWKWARD)
@both_layouts
def test_awkward_models_train_as_one_process_would(model, layout):
    assert_equals_one_process(2, 2, Recipe(model, steps=3, layout=layout))


@pytest.mark.parametrize("model", [models.TinyParameters, models.RandomRoutes])
@pytest.mark.parametrize("topology", [(1, 4), (4, 1)], ids=str)
def test_empty_shards_and_diverging_ranks_work_on_four_ranks(model, topology):
    assert_equals_one_process(*topology, Recipe(model, sgd))


@pytest.mark.parametrize("model", [models.RandomRoutes, models.NoneFromTheRoot])
@both_layouts
def test_plain_backward_works_too(model, layout):
    assert_equals_one_process(
        2, 2, Recipe(model, layout=layout, plain_backward=True, overlap=False)
    )


@pytest.mark.parametrize("topology", [(1, 1), (2, 2)], ids=str)
@both_layouts
@pytest.mark.usefixtures("each_backend")
def test_extra_forwards_leave_no_stale_weights(topology, layout):
    assert_equals_one_process(*topology, Recipe(models.Plain, evaluate=True, layout=layout))


@both_layouts
def test_one_node_quantizes_nothing_by_default(layout):
    assert_equals_one_process(
        1, 2, Recipe(models.Plain, layout=layout, config={"precision": "fp32"})
    )


ONE_STEP = Recipe(models.RandomRoutes, sgd, steps=1)


def discard_then_step(layout):
    model, optimizer = prepared(replace(ONE_STEP, layout=layout))
    loss_at(model, Place(7, 0, dist.get_rank())).backward()
    if dist.get_rank() == 0:
        loss_at(model, Place(8, 0, 0))  # the other ranks are in zero_grad() by now
    optimizer.zero_grad()
    take_step(model, optimizer, 0, micro_batches=2)
    return weights(model)


def scheduler_from_before_prepare(layout):
    torch.manual_seed(0)
    model = ONE_STEP.model()
    inner = torch.optim.SGD(model.parameters(), lr=0.4, momentum=0.9, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.25)
    model, optimizer = prepare(model, inner, Config(layout=layout, max_grad_norm=0.5, **EXACT))
    optimizer.step()  # with no gradients, it must change nothing
    scheduler.step()
    take_step(model, optimizer, 0, micro_batches=2)
    return weights(model)


def uneven_micro_batches(layout):
    model, optimizer = prepared(Recipe(ONE_STEP.model, sgd, overlap=False, layout=layout))
    places = [Place(0, micro_batch, rank) for rank in range(4) for micro_batch in range(2)]
    for place in (places[:5], [], places[5:6], places[6:])[dist.get_rank()]:
        optimizer.backward(loss_at(model, place))
    optimizer.step()
    return weights(model)


@pytest.mark.parametrize(
    "loop", [discard_then_step, scheduler_from_before_prepare, uneven_micro_batches]
)
@both_layouts
def test_unusual_loops_take_the_same_step(loop, layout):
    expected = with_plain_torch(ONE_STEP, 4)[0][0]["weights"]
    assert_close(ranks.run(2, 2, loop, layout), [expected] * 4, rtol=0, atol=1e-6)


def evaluate_unevenly(layout):
    model, optimizer = prepared(Recipe(models.Plain, layout=layout))
    count = torch.zeros((), device=ranks.device())
    with torch.no_grad():
        for step in range(dist.get_rank()):
            count += loss_at(model, Place(step, 0, 0)).isfinite()
    optimizer.zero_grad()
    dist.all_reduce(count)
    return count.item()


@both_layouts
def test_zero_grad_waits_for_ranks_with_more_to_evaluate(layout):
    assert ranks.run(2, 2, evaluate_unevenly, layout) == [6] * 4


class ReturnsItsOwnWeights(models.WeightsInOutputs):
    def forward(self, x, place):
        return super().forward(x, place), self.head.bias, self.head.weight.detach()[2:]


def outputs_after_a_step(model, optimizer):
    place = Place(0, 0, 0)
    with torch.no_grad():
        evaluated = loss_at(model, place)
    trained = loss_at(model, place)
    optimizer.zero_grad()
    (trained[0] + trained[1].sum()).backward()
    optimizer.step()
    return [tensor.detach() for tensor in (*evaluated, *trained)]


def prepared_outputs_after_a_step():
    return outputs_after_a_step(*prepared(Recipe(ReturnsItsOwnWeights, sgd, overlap=False)))


def test_weights_that_a_forward_returns_outlive_their_unit():
    torch.manual_seed(0)
    expected = outputs_after_a_step(
        model := ReturnsItsOwnWeights(), torch.optim.SGD(model.parameters(), 0)
    )
    assert_close(ranks.run(1, 2, prepared_outputs_after_a_step), [expected] * 2)


def penalize_a_sharded_weight():
    recipe = Recipe(models.Plain, sgd, max_grad_norm=None)
    model, optimizer = prepared(recipe)
    before = weights(model)["head.weight"]
    optimizer.backward(model.head.weight.square().sum().full_tensor() / 2)
    optimizer.step()
    assert_close(weights(model)["head.weight"], before * (1 - 0.1 * 1.01))


def test_a_loss_on_the_sharded_parameters_themselves_is_not_lost():
    ranks.run(2, 2, penalize_a_sharded_weight)
