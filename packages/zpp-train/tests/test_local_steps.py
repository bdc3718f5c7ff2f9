"""`Config(local_steps=N)`, while it trains."""

import logging
import random
import time
from dataclasses import replace
from unittest import TestCase

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import models
import ranks
import zpp_train
from local_loops import (
    HIDDEN,
    LocalRecipe,
    each_with_zpp,
    start,
    timetable,
    train,
    with_plain_torch,
    with_zpp,
)
from loops import EXACT, loss_at, muon_and_adamw, sgd, take_step, weights
from models import Place
from zpp_core import predict_traffic
from zpp_optim import DynamicLossScaler
from zpp_train import Config

EXACTLY = {"rtol": 0, "atol": 0}
QUANTIZED = {"precision": "fp32"}


def is_hidden_matrix(name):
    return name.endswith(HIDDEN)


def timetable_and_runs(recipes):
    return timetable(recipes[0]), each_with_zpp(recipes)


def assert_equals_one_process(nodes, size, recipe, ways, is_evened, tolerance=2e-5, **options):
    recipes = [replace(recipe, config=EXACT | way) for way in ways]
    by_rank = ranks.run(nodes, size, timetable_and_runs, recipes, **options)
    timetables, runs = zip(*by_rank, strict=True)
    expected = with_plain_torch(recipe, nodes, size, timetables, is_evened)
    actual = list(zip(*runs, strict=True))
    assert_close(actual, [expected] * len(ways), rtol=tolerance, atol=tolerance)


def test_every_stage_equals_one_process_with_accumulation_clipping_and_one_node_skipping():
    """On gloo, because a GPU evens out the changes in bf16."""
    recipe = LocalRecipe(micro_batches=2, overflows=((2, 3), (9, 0)), synchronize_after=(10,))
    ways = [{"stage": 3}, {"stage": 2, "overlap": False}, {"stage": 0}]
    assert_equals_one_process(2, 2, recipe, ways, is_hidden_matrix, 1e-4, backend="gloo")


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), lr=0.01, eps=(1e-4, 1e-3))


class Narrow(models.BlockOnOneRank):
    """All of its matrices are small. The second block runs on one node alone."""

    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Identity(), nn.ModuleList(models.Block(9) for _ in range(3))


@pytest.mark.parametrize(("nodes", "size", "local_steps"), [(3, 1, 4), (2, 2, 1), (1, 2, 5)])
def test_other_topologies_and_rounds_equal_one_process(nodes, size, local_steps):
    recipe = LocalRecipe(Narrow, adafactor, local_steps, steps=7)
    ways = [{"offload_optimizer": True}, {"stage": 1}]
    assert_equals_one_process(nodes, size, recipe, ways, lambda name: False)


class SmoothMuon(torch.optim.SGD):
    """It counts as Muon by its name, and has none of Muon's rounding to bf16."""


def smooth_muon_and_adamw(model):
    muon, rest = muon_and_adamw(model)
    return [SmoothMuon(muon.param_groups[0]["params"], lr=0.1), rest]


@pytest.mark.parametrize(
    ("build", "tolerance"), [(smooth_muon_and_adamw, 1e-4), (muon_and_adamw, 1e-2)]
)
def test_muons_matrices_are_not_evened_out_and_the_others_are(build, tolerance):
    recipe = LocalRecipe(models.Plain, build, steps=12)
    assert_equals_one_process(2, 1, recipe, [{}], "stem.weight".__eq__, tolerance, backend="gloo")


def with_and_without_waiting(recipe):
    """The nodes dawdle in turn, and in the second run no message overlaps with a step."""
    dice = random.Random(dist.get_rank() // 2)
    model, optimizer, _ = start(recipe)
    for step in range(recipe.steps):
        time.sleep(dice.choice((0, 0, 0.05)))
        train(recipe, model, optimizer, [step])
    own, traffic = weights(model), optimizer.traffic
    with torch.inference_mode():
        optimizer.synchronize()
    patient = with_zpp(replace(recipe, config=recipe.config | {"overlap": False}))
    assert optimizer.traffic.total_bytes > traffic.total_bytes
    return (own, weights(model)), patient[1:]


def test_quantized_results_do_not_depend_on_timing_and_all_nodes_end_with_the_same_weights():
    scaler = DynamicLossScaler(512, window=3, hysteresis=1)
    config = {"precision": "fp16", "loss_scaler": scaler, "drift_check_steps": 3}
    recipe = LocalRecipe(steps=12, overflows=((1, 3),), config=config)
    hurried, patient = zip(*ranks.run(2, 2, with_and_without_waiting, recipe), strict=True)
    assert_close(hurried, patient, **EXACTLY)
    (first, agreed), *_, (last, _) = hurried
    assert not torch.equal(first["stem.weight"], last["stem.weight"])
    assert_close([own for _, own in hurried], [agreed] * 4, **EXACTLY)


def test_two_bits_stay_close_to_the_exact_result():
    recipe = LocalRecipe(models.Plain, steps=17)
    runs = [recipe, replace(recipe, config=QUANTIZED), replace(recipe, steps=0)]
    exact, rounded, first = (
        torch.cat([values.flatten() for values in run[2].values()])
        for run in ranks.run(2, 1, each_with_zpp, runs)[0]
    )
    assert 0 < (rounded - exact).norm() < 0.5 * (exact - first).norm()


class Wide(models.Plain):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(models.Block(256) for _ in range(8))

    def route(self, place):
        return [place.step % 8]


def bytes_of_each_step():
    recipe = LocalRecipe(Wide, local_steps=16, config=QUANTIZED | {"stage": 2})
    model, optimizer, _ = start(recipe)
    sent = []
    for step in range(24):
        take_step(model, optimizer, step)
        sent.append(optimizer.traffic.total_bytes)
    fragments = optimizer._prepared.outer.fragments
    return sent[8:], predict_traffic(fragments, gradient_bits=2, weight_bits=2)


def test_a_round_sends_what_is_predicted_and_spreads_it_over_its_steps():
    for sent, predicted in ranks.run(2, 1, bytes_of_each_step):
        assert sum(sent) == predicted.gradient_bytes + predicted.weight_bytes
        assert max(sent) < 2.5 * sum(sent) / len(sent)


def steps_while_the_other_node_stands_still():
    model, optimizer, _ = start(recipe := LocalRecipe(local_steps=32, config=QUANTIZED))
    leg, store = optimizer._prepared.outer.fragments.leg, dist.group.WORLD.get_group_store()
    if dist.get_rank():
        store.wait(["ahead"])
    train(recipe, model, optimizer, range(leg))
    store.set("ahead", "")
    optimizer.synchronize()
    return leg


def test_a_step_waits_for_no_other_node_until_a_message_is_due():
    assert ranks.run(2, 1, steps_while_the_other_node_stands_still)[0] >= 2


def skip_by_the_norm(by_hand):
    """The last node's third step overflows, while fragments leave and none is due."""
    model, optimizer, _ = start(LocalRecipe(local_steps=12))
    assert optimizer._prepared.outer.fragments.leg >= 2
    for step in range(9):
        loss = loss_at(model, Place(step, 0, dist.get_rank()))
        optimizer.backward(loss * (torch.inf if (step, dist.get_rank()) == (2, 1) else 1))
        if optimizer.clip_grad_norm_(0.1).isfinite() or not by_hand:
            optimizer.step()
        optimizer.zero_grad()
    return zpp_train.full_state_dict(model)


def test_a_node_that_drops_a_step_after_clipping_keeps_its_place_in_the_round():
    by_hand, by_zpp = (ranks.run(2, 1, skip_by_the_norm, flag)[0] for flag in (True, False))
    assert_close(by_hand, by_zpp, **EXACTLY)


def overflow_on_the_last_node():
    model, optimizer, _ = start(recipe := LocalRecipe(overflows=((0, 3),)))
    with TestCase().assertLogs("zpp", logging.WARNING) as logs:
        logging.getLogger("zpp").warning("Most ranks have nothing to say.")
        train(recipe, model, optimizer, [0])
    return optimizer.step_applied, [record.getMessage()[:29] for record in logs.records[1:]]


def test_a_node_skips_its_own_overflow_and_says_so_once():
    applied, said = zip(*ranks.run(2, 2, overflow_on_the_last_node), strict=True)
    assert applied == (True, True, False, False)
    assert said == ([], [], ["on node 1, zpp skipped a step"], [])


class Masked(models.Plain):
    def __init__(self):
        super().__init__()
        self.mask = nn.Parameter(torch.tensor([0.0, -torch.inf]))

    def forward(self, x, place):
        return super().forward(x, place) * self.mask.softmax(0)[0]


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def test_a_weight_that_is_infinite_on_purpose_stays_so():
    recipe = LocalRecipe(Masked, plain_sgd, 4, 6, config=QUANTIZED)
    for _, _, agreed in ranks.run(2, 1, with_zpp, recipe):
        assert agreed["mask"].tolist() == [0, -torch.inf]


def read_edit_and_freeze():
    recipe = LocalRecipe(models.Plain, sgd, 4, config=QUANTIZED | {"frozen": "int8"})
    model, optimizer, _ = start(recipe)
    train(recipe, model, optimizer, range(3))
    with TestCase().assertLogs("zpp", logging.WARNING) as logs:
        model.state_dict()
    assert "first call optimizer.synchronize()" in logs.output[0]
    state, own = zpp_train.full_state_dict(model), weights(model)
    assert_close(state, {} if dist.get_rank() else own, **EXACTLY)
    train(recipe, model, optimizer, range(3, 5))
    with zpp_train.gathered(model, optimizer), torch.no_grad():
        seen = model.stem.weight.clone()
        if dist.get_rank() == 3:
            model.head.bias.fill_(5)
    train(recipe, model, optimizer, range(5, 7))
    model.blocks[0].requires_grad_(False)
    zpp_train.quantize_frozen(model, optimizer)
    frozen = weights(model)["blocks.0.norm.weight"]
    train(recipe, model, optimizer, range(7, 13))
    optimizer.synchronize()
    optimizer._prepared.check_drift()
    assert torch.equal(frozen, weights(model)["blocks.0.norm.weight"])
    return seen, weights(model)


def test_reading_editing_and_freezing_work_on_one_agreed_model():
    results = ranks.run(2, 2, read_edit_and_freeze)
    assert_close(results, [results[0]] * 4, **EXACTLY)
    assert (results[0][1]["head.bias"] > 4).all()


def make_mistakes():
    model, optimizer, _ = start(recipe := LocalRecipe(local_steps=32))
    train(recipe, model, optimizer, [0])
    optimizer.backward(loss_at(model, Place(1, 0, 0)))
    with pytest.raises(ValueError, match="there are gradients"):
        optimizer.synchronize()
    optimizer.step() if dist.get_rank() else optimizer.zero_grad()
    with pytest.raises(ValueError, match=r"count of steps, .* is 1 on rank 0 but 2 on rank 1"):
        optimizer.synchronize()
    train(recipe, model, optimizer, [] if dist.get_rank() else [1])
    optimizer._prepared.outer.anchors[0][0] += dist.get_rank()
    with pytest.raises(RuntimeError, match="ranks 0 and 1 hold different values"):
        optimizer._prepared.check_drift()


def test_mistakes_raise_on_every_rank():
    ranks.run(2, 1, make_mistakes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local_steps": 0}, "local_steps is 0; it must be a whole number"),
        ({"local_steps": 2.0}, "local_steps is 2.0"),
        ({"local_steps": True}, "local_steps is True"),
        ({"local_steps": 8, "layout": "world"}, "only layout='node' supports"),
        ({"outer_lr": 0.5}, "outer_lr is 0.5; set local_steps too"),
        ({"outer_momentum": 0}, "outer_momentum is 0; set local_steps too"),
        ({"local_steps": 8, "outer_lr": 0}, "outer_lr is 0; it must be a positive"),
        ({"local_steps": 8, "outer_lr": torch.inf}, "outer_lr is inf"),
        ({"local_steps": 8, "outer_momentum": 1}, "outer_momentum is 1; .* below 1"),
        ({"local_steps": 8, "outer_momentum": torch.nan}, "outer_momentum is nan"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Config(**settings)
