"""Checkpoints of local steps."""

from dataclasses import replace

import pytest
import torch.distributed as dist
from torch.testing import assert_close

import models
import ranks
from local_loops import LocalRecipe, start, train
from loops import Recipe, adamw, muon_and_adamw, prepared, take_step, weights
from zpp_optim import DynamicLossScaler
from zpp_train import full_state_dict, load, save
from zpp_train._checkpoint.contents import whole_model
from zpp_train._checkpoint.format import Checkpoint, newest_in

EXACTLY = {"rtol": 0, "atol": 0}


def finish(recipe, model, optimizer, first):
    losses, own = train(recipe, model, optimizer, range(first, recipe.steps)), weights(model)
    optimizer.synchronize()
    return losses, own, weights(model), optimizer.loss_scale


def unbroken_saving_and_resumed(recipe, folder, stops):
    """Each result has the losses after the last stop."""
    model, optimizer, _ = start(recipe)
    train(recipe, model, optimizer, range(stops[-1]))
    results, paths = [finish(recipe, model, optimizer, stops[-1])], []
    model, optimizer, scheduler = start(recipe)
    for first, stop in zip((0, *stops), stops, strict=False):
        train(recipe, model, optimizer, range(first, stop))
        paths.append(save(folder, model, optimizer, extra=scheduler.state_dict()).result())
    results.append(finish(recipe, model, optimizer, stops[-1]))
    # The first load goes into a job with fragments on their way, and the last into a new one.
    train(recipe, model, optimizer, range(2))
    for stop, path in zip(stops, paths, strict=True):
        if stop == stops[-1]:
            model, optimizer, scheduler = start(recipe)
        scheduler.load_state_dict(load(path, model, optimizer))
        train(recipe, model, optimizer, range(stop, stops[-1]))
        results.append(finish(recipe, model, optimizer, stops[-1]))
    return results


@pytest.mark.parametrize(("build", "size", "stage"), [(muon_and_adamw, 2, 3), (adamw, 1, 0)])
def test_saving_in_mid_round_changes_nothing_and_resumes_bit_for_bit(build, size, stage, tmp_path):
    scaler = DynamicLossScaler(512, window=4, hysteresis=1)
    config = {"precision": "fp16", "loss_scaler": scaler, "stage": stage}
    recipe = LocalRecipe(
        optimizer=build, steps=15, overflows=((1, size),), synchronize_after=(4,), config=config
    )
    by_rank = ranks.run(2, size, unbroken_saving_and_resumed, recipe, tmp_path, (5, 11))
    for unbroken, *others in by_rank:
        assert_close(others, [unbroken] * 3, **EXACTLY)


RECIPE = LocalRecipe(models.Plain, muon_and_adamw, steps=11)


def outer_momentum(optimizer):
    outer = optimizer._prepared.outer
    return sum(outer.owned_state(at)[2].square().sum().item() for at in range(len(outer.anchors)))


def save_in_mid_round(folder):
    model, optimizer, _ = start(RECIPE)
    train(RECIPE, model, optimizer, range(RECIPE.steps))
    save(folder / "whole", model, optimizer)
    save(folder / "weights", model, optimizer, weights_only=True)
    momentum = outer_momentum(optimizer)
    optimizer.synchronize()
    save(folder / "agreed", model, optimizer)
    return momentum, weights(model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, the outer momentum, and the agreed weights."""
    folder = tmp_path_factory.mktemp("local")
    momentum, agreed = zip(*ranks.run(2, 2, save_in_mid_round, folder), strict=True)
    return folder, sum(momentum), agreed[0]


def load_and_agree(folder, recipe):
    model, optimizer, _ = start(recipe)
    load(folder, model, optimizer)
    momentum = outer_momentum(optimizer)
    optimizer.synchronize()
    agreed = weights(model)
    train(recipe, model, optimizer, range(3))
    optimizer._prepared.check_drift()
    return momentum, agreed


@pytest.mark.parametrize(("nodes", "size", "local_steps"), [(3, 1, 8), (2, 1, 16), (1, 2, 2)])
def test_nothing_is_lost_on_other_nodes_or_with_another_round(saved, nodes, size, local_steps):
    folder, momentum, agreed = saved
    recipe = replace(RECIPE, local_steps=local_steps)
    results = ranks.run(nodes, size, load_and_agree, folder / "whole", recipe)
    assert sum(own for own, _ in results) == pytest.approx(momentum)
    assert_close([own for _, own in results], [agreed] * len(results), rtol=0, atol=1e-6)


def test_an_export_is_the_model_on_which_the_nodes_agree(saved):
    folder, _, agreed = saved
    for name, tolerance in (("whole", 1e-6), ("weights", 1e-6), ("agreed", 0)):
        checkpoint = Checkpoint(newest_in(folder / name))
        assert checkpoint.format == 2
        exported = {key: read() for key, read in whole_model(checkpoint).items()}
        assert_close(exported, agreed, rtol=0, atol=tolerance)


def to_synchronous_and_back(folder, own_folder):
    model, optimizer = prepared(Recipe(RECIPE.model, RECIPE.optimizer, micro_batches=1))
    load(folder / "whole", model, optimizer)
    first = weights(model)
    take_step(model, optimizer, 0)
    second, path = weights(model), save(own_folder, model, optimizer).result()
    model, optimizer, _ = start(RECIPE)
    train(RECIPE, model, optimizer, range(6))
    load(path, model, optimizer)
    assert (Checkpoint(path).format, outer_momentum(optimizer)) == (1, 0)
    assert_close(weights(model), second, **EXACTLY)
    train(RECIPE, model, optimizer, range(3))
    load(folder / "weights", model, optimizer, weights_only=True)
    state = full_state_dict(model, optimizer)
    assert_close(state, {} if dist.get_rank() else first, **EXACTLY)
    return first


def test_a_run_moves_between_local_and_synchronous_steps(saved, tmp_path):
    folder, _, agreed = saved
    loaded = ranks.run(2, 1, to_synchronous_and_back, folder, tmp_path)
    assert_close(loaded, [agreed] * 2, rtol=0, atol=1e-6)


def rates_after_a_skip_on_one_node(folder):
    model, optimizer, scheduler = start(recipe := LocalRecipe(overflows=((0, 1),)))
    train(recipe, model, optimizer, range(2))
    save(folder, model, optimizer, extra=scheduler.state_dict())
    before = optimizer.param_groups[0]["lr"], scheduler.last_epoch
    model, optimizer = prepared(Recipe(recipe.model))
    extra = load(folder, model, optimizer)
    return before, (optimizer.param_groups[0]["lr"], extra["last_epoch"])


def test_ranks_that_now_step_together_get_one_rate_though_their_nodes_had_two(tmp_path):
    before, after = zip(*ranks.run(2, 1, rates_after_a_skip_on_one_node, tmp_path), strict=True)
    assert before[0] != before[1]
    assert after == (before[0], before[0])
