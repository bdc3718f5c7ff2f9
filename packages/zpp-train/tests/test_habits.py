"""The calls of an ordinary loop: loss.backward(), model.zero_grad() and clipping."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
from loops import EXACT, Recipe, each_way, loss_at, prepared, sgd, weights
from models import Place, Plain, RandomRoutes
from zpp_optim import DynamicLossScaler


def recipe(layout, stage, model=RandomRoutes, **config):
    settings = EXACT | {"stage": stage} | config
    return Recipe(model, sgd, max_grad_norm=None, layout=layout, config=settings)


def clipping_loop(model, optimizer, clip, own_ranks):
    norms = []
    for step in range(3):
        for rank in own_ranks:
            for micro_batch in range(2):
                (loss_at(model, Place(step, micro_batch, rank)) / len(own_ranks)).backward()
        norms += [clip(0.7).item(), clip(0.3).item()]
        loss_at(model, Place(step, 0, 0))
        optimizer.zero_grad() if step == 1 else optimizer.step()
        optimizer.zero_grad()
    return norms, weights(model)


def clipped_by_zpp(recipe):
    model, optimizer = prepared(recipe)
    result = clipping_loop(model, optimizer, optimizer.clip_grad_norm_, [dist.get_rank()])
    assert optimizer.grad_norm == pytest.approx(result[0][-2])

    loss_at(model, Place(0, 0, 0)).backward()
    optimizer.clip_grad_norm_(1)
    with pytest.raises(RuntimeError, match="after the step's last backward"):
        optimizer.backward(loss_at(model, Place(0, 0, 0)))
    with pytest.raises(ValueError, match="max_norm"):
        optimizer.clip_grad_norm_(-1)
    return result


@each_way
def test_clipping_gives_torchs_norms_and_weights(layout, stage):
    torch.manual_seed(0)
    model = RandomRoutes()

    def clip(limit):
        return torch.nn.utils.clip_grad_norm_(model.parameters(), limit)

    expected = clipping_loop(model, sgd(model), clip, range(4))
    actual = ranks.run(2, 2, clipped_by_zpp, recipe(layout, stage))
    assert_close(actual, [expected] * 4, rtol=1e-5, atol=1e-5)


def skips_by_itself(recipe):
    model, optimizer = prepared(recipe)
    optimizer.backward(loss_at(model, Place(0, 0, 0)))
    norm = optimizer.clip_grad_norm_(1).item()
    optimizer.zero_grad()
    return norm, optimizer.loss_scale


def test_a_loop_that_skips_an_overflow_by_itself_lowers_the_loss_scale():
    scaler = DynamicLossScaler(2.0**40, hysteresis=1)
    fp16 = recipe("node", 2, precision="fp16", loss_scaler=scaler)
    assert ranks.run(1, 1, skips_by_itself, fp16) == [(math.inf, 2.0**39)]


def discarding_loop(model, optimizer, own_ranks):
    def loss(step, micro_batch):
        return sum(loss_at(model, Place(step, micro_batch, r)) for r in own_ranks) / len(own_ranks)

    for step in range(4):
        loss(step, 0).backward()
        kept = loss(step, 1) if step == 1 else None
        if step == 2:
            clip = getattr(optimizer, "clip_grad_norm_", None)
            clip and clip(0.01)
        model.zero_grad()
        if step != 3:
            (loss(step, 1) if kept is None else kept).backward()
        optimizer.step()
        model.zero_grad()
    return weights(model)


def discarded_by_zpp(recipe):
    return discarding_loop(*prepared(recipe), [dist.get_rank()])


@each_way
def test_the_models_zero_grad_discards_gradients_wherever_it_comes(layout, stage):
    torch.manual_seed(0)
    model = RandomRoutes()
    expected = discarding_loop(model, sgd(model), range(4))
    assert_close(ranks.run(2, 2, discarded_by_zpp, recipe(layout, stage)), [expected] * 4)


def buckets_that_left_in_backward(recipe):
    model, optimizer = prepared(recipe)
    counts = []
    for step in range(3):
        for micro_batch in range(2):
            loss_at(model, Place(step, micro_batch, dist.get_rank())).backward()
            counts.append(len(optimizer._runtime.layout.exchange._reduction._in_flight))
        optimizer.clip_grad_norm_(1)
        optimizer.step()
        model.zero_grad()
    return counts, len(optimizer._runtime.layout.partition.buckets)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_gradients_leave_during_the_last_plain_backward(stage):
    for counts, buckets in ranks.run(
        2, 2, buckets_that_left_in_backward, recipe("node", stage, Plain)
    ):
        assert counts == [0, 0, 0, buckets, 0, buckets]
