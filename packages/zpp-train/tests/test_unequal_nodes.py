"""Nodes of different sizes and batches, in the `node` layout and with local steps."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import local_loops
import models
import ranks
import zpp_train
from local_loops import LocalRecipe
from loops import (
    EXACT,
    Recipe,
    loss_at,
    muon_and_adamw,
    prepared,
    sgd,
    take_step,
    weights,
    with_plain_torch,
    with_zpp,
)
from models import Place
from zpp_comm import _link
from zpp_core import predict_traffic

EXACTLY = {"rtol": 0, "atol": 0}
BITS = {"exact": 32, "int8": 8, "int4": 4, "rot3": 3, "rot2": 2, "rot1": 1}


def run(sizes, function, *arguments, **options):
    return ranks.run(len(sizes), sizes, function, *arguments, **options)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), lr=0.01, eps=(1e-4, 1e-3))


def in_each_way(recipes, ways):
    return [
        [with_zpp(replace(r, config=EXACT | way)) for way in own]
        for r, own in zip(recipes, ways, strict=True)
    ]


@pytest.mark.parametrize(
    ("sizes", "ways", "whole_ways"),
    [
        (
            (2, 1),
            [
                {},
                {"stage": 2},
                {"stage": 0},
                {"offload_optimizer": True, "offload_parameters": True},
            ],
            [{"stage": 1}],
        ),
        ((3, 2, 1), [{}, {"stage": 2, "overlap": False}], [{}]),
    ],
    ids=["2+1", "3+2+1"],
)
def test_exact_training_equals_one_process(sizes, ways, whole_ways):
    recipes = [Recipe(models.RandomRoutes, steps=3), Recipe(models.Plain, adafactor, steps=2)]
    by_rank = run(sizes, in_each_way, recipes, [ways, whole_ways])
    for at, recipe in enumerate(recipes):
        for actual, expected in zip(by_rank, with_plain_torch(recipe, sum(sizes)), strict=True):
            assert_close(actual[at], [expected] * len(actual[at]), rtol=1e-5, atol=1e-5)


def count_real_bytes():
    """What this rank hands to the link, by kind."""
    sent, transfer = Counter(), _link.Transfer

    def counting(group, outgoing, incoming, meter, kind, **options):
        sent[kind] += sum(message.nbytes for message in outgoing)
        return transfer(group, outgoing, incoming, meter, kind, **options)

    ranks.patch(_link, "Transfer", counting)
    return sent


def train_quantized(settings):
    sent, results = count_real_bytes(), []
    for optimizer, config in settings:
        config = config | {"drift_check_steps": 1}
        model, optimizer = prepared(Recipe(models.Plain, optimizer, micro_batches=1, config=config))
        first = weights(model)
        for step in range(3):
            sent.clear()
            take_step(model, optimizer, step)
        bits = {"gradient_bits": BITS[config["gradients"]], "weight_bits": BITS[config["weights"]]}
        assert optimizer.traffic == predict_traffic(optimizer._runtime.layout.partition, **bits)
        last, masters = weights(model), zpp_train.full_state_dict(model)
        results.append((sent.copy(), optimizer.traffic, first, last, masters))
    return results


def flat(state):
    return torch.cat([values.flatten().float().cpu() for values in state.values()])


@pytest.mark.parametrize("sizes", [(1, 3, 2), (2, 2)], ids=str)
def test_quantized_training_keeps_nodes_identical_and_sends_what_is_predicted(sizes):
    fp32 = {"precision": "fp32"}
    settings = [
        (sgd, EXACT),
        (sgd, fp32 | {"gradients": "int8", "weights": "int4"}),
        (sgd, fp32 | {"gradients": "rot3", "weights": "rot2", "stage": 2}),
        (muon_and_adamw, {"gradients": "int4", "weights": "rot1"}),
    ]
    by_setting = list(zip(*run(sizes, train_quantized, settings), strict=True))
    for by_rank in by_setting:
        sent, traffic, _, last, _ = zip(*by_rank, strict=True)
        assert_close(last, [last[0]] * sum(sizes), **EXACTLY)
        for node in range(len(sizes)):
            own = slice(sum(sizes[:node]), sum(sizes[: node + 1]))
            real = {f"{kind}_bytes": n for kind, n in sum(sent[own], Counter()).items()}
            assert set(traffic[own]) == {type(traffic[0])(**real)}
    start, exact = (flat(state) for state in by_setting[0][0][2:4])
    for by_rank, limit in zip(by_setting[1:3], (0.1, 0.4), strict=True):
        assert 0 < (flat(by_rank[0][3]) - exact).norm() < limit * (exact - start).norm()


def batch_of(step, rank, samples):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(samples[rank], models.WIDTH, generator=generator)


def train_on_own_batches(samples, stage):
    recipe = Recipe(models.Plain, sgd, micro_batches=1, config=EXACT | {"stage": stage})
    (model, optimizer), rank, norms = prepared(recipe), dist.get_rank(), []
    for bad, message in ((0, "samples is 0"), (2.0, "samples is 2.0"), (rank + 1, "ranks of node")):
        with pytest.raises(ValueError, match=message):
            optimizer.set_batch_size(bad if rank == 1 else 5)
    for step, own in enumerate(samples):
        optimizer.set_batch_size(own[rank])
        optimizer.backward(model(batch_of(step, rank, own).to(ranks.device()), None))
        with pytest.raises(ValueError, match="has gradients already"):
            optimizer.set_batch_size(1)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    return norms, weights(model)


@pytest.mark.parametrize(
    ("sizes", "samples", "stage"),
    [((2, 1), [(3, 3, 7), (5, 5, 1)], 3), ((2, 2), [(3, 3, 7, 7), (4, 4, 4, 4)], 0)],
    ids=["2+1", "2+2"],
)
def test_nodes_with_their_own_batch_sizes_equal_one_process_on_all_samples(sizes, samples, stage):
    torch.manual_seed(0)
    optimizer, norms = sgd(model := models.Plain()), []
    for step, own in enumerate(samples):
        model(torch.cat([batch_of(step, rank, own) for rank in range(len(own))]), None).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    expected = [(norms, weights(model))] * sum(sizes)
    assert_close(run(sizes, train_on_own_batches, samples, stage), expected, rtol=1e-5, atol=1e-5)


def edit_freeze_and_drift():
    config = {"precision": "fp32", "frozen": "int8", "drift_check_steps": 1}
    model, optimizer = prepared(Recipe(models.Plain, micro_batches=1, config=config))
    take_step(model, optimizer, 0)
    with zpp_train.gathered(model, optimizer), torch.no_grad():
        seen = model.stem.weight.clone()
        if dist.get_rank() == 3:
            model.stem.weight[::3] = 0.25
    assert (weights(model)["stem.weight"][::3] == 0.25).all()
    model.blocks[0].requires_grad_(False)
    zpp_train.quantize_frozen(model, optimizer)
    take_step(model, optimizer, 1)
    entries = optimizer._prepared.entries()
    turns = {
        e.name: (e.start + e.turn[0], e.start + e.turn[1], e.parameter.numel()) for e in entries
    }
    result = seen, weights(model)
    # Of 40 rows, the first node's second rank has 20 to 39, and the last rank 28 to 39.
    shard = next(entry.shard for entry in entries if entry.name == "stem.weight")
    shard[-1] += dist.get_rank() == 4
    with pytest.raises(RuntimeError, match=r"ranks 1 and 4 hold different values of stem\.weight"):
        optimizer._prepared.check_drift()
    return result, turns


def test_editing_freezing_and_the_drift_check_work_across_different_shards():
    results, turns = zip(*run((2, 3), edit_freeze_and_drift), strict=True)
    assert_close(results, [results[0]] * 5, **EXACTLY)
    for name, (*_, total) in turns[0].items():
        assert sorted(at for own in turns for at in range(*own[name][:2])) == [*range(total)]


def timetable_and_runs(recipes):
    return local_loops.timetable(recipes[0]), local_loops.each_with_zpp(recipes)


@pytest.mark.parametrize(
    ("sizes", "samples", "stages"),
    [((3, 2, 1), (), [3]), ((1, 2), (5, 2), [2])],
    ids=["3+2+1", "1+2 with their own batches"],
)
def test_local_steps_equal_one_process(sizes, samples, stages):
    """On gloo, because a GPU evens out the changes in bf16."""
    recipe = LocalRecipe(local_steps=4, steps=7, synchronize_after=(4,), samples=samples)
    recipes = [replace(recipe, config=EXACT | {"stage": stage}) for stage in stages]
    timetables, runs = zip(*run(sizes, timetable_and_runs, recipes, backend="gloo"), strict=True)
    expected = local_loops.with_plain_torch(
        recipe, len(sizes), sizes, timetables, lambda name: name.endswith(local_loops.HIDDEN)
    )
    assert_close(list(zip(*runs, strict=True)), [expected] * len(stages), rtol=1e-4, atol=1e-4)


def quantized_round(overlap):
    config = {"precision": "fp32", "drift_check_steps": 2, "overlap": overlap}
    recipe = LocalRecipe(
        models.Plain, local_steps=4, config=config | {"offload_optimizer": overlap is None}
    )
    (model, optimizer, _), sent, counted = local_loops.start(recipe), count_real_bytes(), 0
    for step in range(8):
        if step == 3:
            optimizer.set_batch_size(1 + optimizer._prepared.groups.topology.node)
        if step == 4:
            sent.clear()
        optimizer.backward(loss_at(model, Place(step, 0, dist.get_rank())))
        optimizer.step()
        counted += optimizer.traffic.total_bytes * (step >= 4)
    real = sent.total()
    predicted = predict_traffic(optimizer._prepared.outer.fragments, gradient_bits=2, weight_bits=2)
    optimizer.synchronize()
    return weights(model), real, counted, predicted.gradient_bytes + predicted.weight_bytes


def test_quantized_local_steps_agree_and_send_what_is_predicted():
    (hurried, *_), (patient, real, counted, predicted) = (
        zip(*run((2, 1), quantized_round, overlap), strict=True) for overlap in (None, False)
    )
    assert_close(hurried, [patient[0]] * 3, **EXACTLY)
    assert counted == predicted == (real[0] + real[1], real[0] + real[1], real[2])
