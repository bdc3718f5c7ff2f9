"""The calls of an ordinary loop: loss.backward(), model.zero_grad() and clipping."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
from loops import EXACT, Recipe, each_way, loss_at, prepared, sgd, weights
from models import Place, RandomRoutes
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
