"""Stages 0, 1 and 2: whole, plain parameters."""

import copy
import io
import itertools
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import models
import ranks
from loops import (
    EXACT,
    Recipe,
    assert_each_equals_one_process,
    loss_at,
    prepared,
    sgd,
    take_step,
    weights,
    with_plain_torch,
)
from models import Place
from test_errors import after_backward, disagree_on_zero_grad
from zpp_train import Config, full_state_dict, prepare

EVERY = list(itertools.product(["node", "world"], [0, 1, 2]))
BOTH_KINDS = [("node", 0), ("node", 2)]
both_kinds = pytest.mark.parametrize("stage", [0, 2])


def one_step(stage, model=models.Plain, **changes):
    recipe = Recipe(model, sgd, steps=1, config=EXACT | {"stage": stage})
    return replace(recipe, **changes)


@pytest.mark.parametrize("model", models.AWKWARD)
def test_awkward_models_train_as_one_process_would(model):
    # Below stage 3 the layouts run the same code, so one model is enough for all six pairs.
    settings = EVERY if model is models.RandomRoutes else [("node", 0), ("world", 1), ("node", 2)]
    assert_each_equals_one_process(2, 2, Recipe(model, steps=3), settings)


@pytest.mark.parametrize("topology", [(1, 1), (1, 3), (3, 1), (1, 5)], ids=str)
def test_any_topology_trains_as_one_process_would(topology):
    assert_each_equals_one_process(*topology, Recipe(models.Tied, evaluate=True), BOTH_KINDS)


@pytest.mark.parametrize("model", [models.AuxiliaryLosses, models.CheckpointedReentrant])
def test_plain_backward_works_whatever_way_the_loss_leaves_a_block(model):
    recipe = Recipe(model, steps=2, plain_backward=True)
    assert_each_equals_one_process(2, 2, recipe, BOTH_KINDS)


def stay_plain(stage):
    model = models.Tied()
    before = list(model.parameters())
    model, optimizer = prepare(model, sgd(model), Config(stage=stage))
    take_step(model, optimizer, 0)
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert {(type(p), p.dtype) for p in before} == {(nn.Parameter, torch.bfloat16)}
    assert [type(m) for m in model.modules()] == [type(m) for m in models.Tied().modules()]
    return model.state_dict(), full_state_dict(model)


@both_kinds
def test_parameters_stay_the_same_plain_objects_and_are_equal_on_all_ranks(stage):
    results = ranks.run(2, 2, stay_plain, stage)
    assert_close([own for own, _ in results], [results[0][1]] * 4, rtol=0, atol=0)


def evaluate_alone(stage):
    model, optimizer = prepared(Recipe(models.Plain, config={"stage": stage}))
    losses = []
    for step in range(4):
        take_step(model, optimizer, step, 2)
        if dist.get_rank() == step:
            losses.append(loss_at(model, Place(9, 0, 0)).item())
            model.blocks[0](models.batch(Place(9, 0, 0), ranks.device()))
        dist.barrier()  # A rank that needed the others would hang here.
        with torch.inference_mode():
            losses.append(loss_at(model, Place(9, 0, 0)).item())
    return losses[dist.get_rank() :][:2]


@both_kinds
def test_any_rank_evaluates_alone_with_the_new_weights(stage):
    results = ranks.run(2, 2, evaluate_alone, stage)
    assert all(alone == together for alone, together in results)
    assert len({alone for alone, _ in results}) == 4


def backward_after_the_step(stage):
    model, optimizer = prepared(one_step(stage))
    stale = loss_at(model, Place(9, 0, 0))
    take_step(model, optimizer, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        optimizer.backward(stale)


@both_kinds
@pytest.mark.parametrize("size", [1, 2])
def test_a_graph_from_before_the_step_raises_as_in_plain_torch(stage, size):
    ranks.run(1, size, backward_after_the_step, stage)


def traffic_by_stage():
    found = []
    for stage, micro_batches in ((3, 1), (2, 3), (0, 3)):
        recipe = Recipe(models.Plain, micro_batches=micro_batches, config={"stage": stage})
        model, optimizer = prepared(recipe)
        for step in range(2):
            take_step(model, optimizer, step, micro_batches)
        found.append(optimizer.traffic)
    return found


def test_any_number_of_micro_batches_crosses_once_with_the_bytes_of_stage_3():
    sharded, *whole = ranks.run(2, 2, traffic_by_stage)[0]
    assert whole == [sharded] * 2
    assert sharded.gradient_bytes > 0


def unusual_loops(stage):
    recipe, rank, results = one_step(stage, models.RandomRoutes), dist.get_rank(), []
    places = [Place(0, micro_batch, rank) for rank in range(4) for micro_batch in range(2)]

    model, optimizer = prepared(replace(recipe, overlap=False))
    optimizer.accumulation_steps = 5  # which only rank 0 reaches
    for place in (places[:5], [], places[5:6], places[6:])[rank]:
        optimizer.backward(loss_at(model, place))
    optimizer.step()
    results.append(weights(model))

    model, optimizer = prepared(recipe)
    for micro_batch in range(2 * (rank == 0)):
        optimizer.backward(loss_at(model, Place(7, micro_batch, 0)))
    optimizer.zero_grad()
    take_step(model, optimizer, 0, micro_batches=2)
    results.append(weights(model))

    model, optimizer = prepared(replace(recipe, micro_batches=1))
    optimizer.backward(loss_at(model, Place(0, 0, rank)))
    loss_at(model, Place(0, 1, rank)).backward()  # after the one that was announced as the last
    optimizer.step()
    return [*results, weights(model)]


@both_kinds
def test_uneven_discarded_and_late_gradients_give_the_same_step(stage):
    expected = with_plain_torch(one_step(stage, models.RandomRoutes), 4)[0][0]["weights"]
    assert_close(ranks.run(2, 2, unusual_loops, stage), [[expected] * 3] * 4, rtol=0, atol=1e-6)


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters()}


def read_gradients():
    model, optimizer = prepared(one_step(0, models.BlockOnOneRank))
    torch.manual_seed(0)
    plain = models.BlockOnOneRank().to(ranks.device())
    for micro_batch in range(2):
        place = Place(0, micro_batch, dist.get_rank())
        optimizer.backward(loss_at(model, place))
        loss_at(plain, place).backward()
        assert_close(gradients_of(model), gradients_of(plain), rtol=0, atol=0)
    torch.save(gradients_of(model), file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), gradients_of(plain), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="not yet averaged over the ranks; clip with max_grad"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_in_stage_0_grad_holds_this_ranks_gradient_until_the_step():
    ranks.run(2, 2, read_gradients)


GRADIENT_EDITS = [
    lambda model: model.head.weight.grad.mul_(3),
    lambda model: model.blocks[2].up.weight.grad.data[0].add_(1),
    lambda model: setattr(model.stem.weight, "grad", torch.ones_like(model.stem.weight).t()),
    lambda model: setattr(model.blocks[2].down.weight, "grad", None),
    nn.Module.zero_grad,
]


def step_after_each_edit():
    results = []
    for edit in GRADIENT_EDITS:
        model, optimizer = prepared(one_step(0, micro_batches=1, max_grad_norm=None))
        for step in range(2):  # In the second, gradients leave the node during backward.
            optimizer.backward(loss_at(model, Place(step, 0, dist.get_rank())))
            if dist.get_rank() == dist.get_world_size() - 1:
                edit(model)
            optimizer.step()
        results.append(weights(model))
    return results


def plain_step_after(edit, world_size):
    torch.manual_seed(0)
    optimizer = sgd(model := models.Plain())
    for step in range(2):
        loss_at(model, Place(step, 0, world_size - 1)).backward()
        edit(model)
        for rank in range(world_size - 1):
            loss_at(model, Place(step, 0, rank)).backward()
        for parameter in model.parameters():
            parameter.grad /= world_size
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.filterwarnings("ignore:grad and param do not obey the gradient layout")
@pytest.mark.parametrize("topology", [(2, 1), (2, 2)], ids=str)
def test_in_stage_0_the_step_applies_whatever_grad_holds(topology):
    size = topology[0] * topology[1]
    expected = [plain_step_after(edit, size) for edit in GRADIENT_EDITS]
    actual = ranks.run(*topology, step_after_each_edit)
    assert_close(actual, [expected] * size, rtol=0, atol=1e-6)


def hook_and_assign(stage):
    torch.manual_seed(0)
    model = models.Plain()
    model.head.weight.register_hook(torch.zeros_like)
    model, optimizer = prepare(
        model, torch.optim.SGD(model.parameters(), 1), Config(stage=stage, **EXACT)
    )
    before = weights(model)
    take_step(model, optimizer, 0)
    assert torch.equal(model.head.weight.cpu(), before["head.weight"])
    assert not torch.equal(model.head.bias.cpu(), before["head.bias"])
    model.head.weight.grad = torch.full_like(model.head.weight, dist.get_rank())
    optimizer.step()
    assert_close(model.head.weight.cpu(), before["head.weight"] - 0.5)


@both_kinds
def test_gradient_hooks_and_gradients_set_by_hand_count(stage):
    ranks.run(1, 2, hook_and_assign, stage)


MISUSES = {
    "clip with max_grad_norm": after_backward(
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1)
    ),
    "Discard all gradients": after_backward(lambda model: model.head.zero_grad()),
    "head.weight was changed after prepare": lambda model, _: nn.init.zeros_(model.head.weight),
    "stem.weight was changed after prepare": lambda model, _: model.bfloat16(),
    "requires_grad of head.weight": lambda model, _: model.head.requires_grad_(False),
    "load before it": lambda model, _: model.load_state_dict(model.state_dict()),
    "already parallel": lambda model, optimizer: prepare(model, optimizer),
    "cannot be copied": lambda model, _: copy.deepcopy(model),
    "in the same order": disagree_on_zero_grad,
}


def misuse_then_step(message):
    model, optimizer = prepared(one_step(2))
    take_step(model, optimizer, 0)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):  # noqa: PT012
        MISUSES[message](model, optimizer)
        if "stem" in message:
            optimizer.step()
        take_step(model, optimizer, 1)


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_raises_and_names_the_fix(message):
    ranks.run(1, 2, misuse_then_step, message)


def edit_a_frozen_weight_on_one_rank():
    config = {"stage": 2, "drift_check_steps": 1}
    model, optimizer = prepared(Recipe(models.PartlyFrozen, config=config))
    if dist.get_rank():
        model.blocks[0].up.weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"ranks 0 and 1 .* blocks\.0\.up\.weight"):
        take_step(model, optimizer, 0)


def test_ranks_of_one_node_that_drift_apart_are_caught():
    ranks.run(1, 2, edit_a_frozen_weight_on_one_rank)
