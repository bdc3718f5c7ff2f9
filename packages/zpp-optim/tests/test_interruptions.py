"""A step that raises gives the right update afterwards, or an error."""

import contextlib
import copy
import logging
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close

import ranks
from zpp_optim import MixedPrecisionOptimizer, StaticLossScaler, _inner
from zpp_optim._parallel import ModelParallel

REPEAT, DISCARD = None, r"call optimizer\.zero_grad"
LOAD, RESTART = "load a checkpoint", "start it again"


@contextlib.contextmanager
def failing(owner, name, call=1):
    """That call of the function raises once it has done its work, and so must the block."""
    real, calls = getattr(owner, name), []

    def fail(*args, **kwargs):
        result = real(*args, **kwargs)
        calls.append(None)
        if len(calls) == call:
            raise torch.OutOfMemoryError
        return result

    with mock.patch.object(owner, name, fail), pytest.raises(torch.OutOfMemoryError):
        yield


def job(kind=optim.AdamW, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(ranks.device())
    return model, MixedPrecisionOptimizer(kind(model.parameters()), **options)


def backward(model, optimizer, step):
    x = torch.randn(3, 8, generator=torch.Generator().manual_seed(step))
    optimizer.backward(loss := model(x.to(ranks.device())).square().mean())
    return loss


def fail_in_each_phase(stage):
    options = {"stage": stage, "loss_scaler": StaticLossScaler(8), "bucket_elements": 32}
    expected, reference = job(**options)
    for step in range(2):
        backward(expected, reference, step)
        reference.step()
    # What is left to do without and with sharding.
    for place, advices in [
        (lambda o: (o._transport, "reduce"), (REPEAT, RESTART)),
        (lambda o: (ModelParallel, "sum_of_squares"), (REPEAT, DISCARD)),
        (lambda o: (o._transport, "sum"), (REPEAT, RESTART)),
        (lambda o: (_inner, "multiply"), (DISCARD, DISCARD)),
        (lambda o: (_inner, "multiply", 1 + dist.get_rank()), (None, LOAD)),
        (lambda o: (o._inner.optimizer, "step", 2), (LOAD, LOAD)),
        (lambda o: (o._transport, "publish"), (LOAD, RESTART)),
    ]:
        if advices == (None, LOAD) and not stage:
            continue
        advice, (model, optimizer) = advices[stage > 0], job(**options)
        backward(model, optimizer, 0)
        optimizer.step()
        saved = copy.deepcopy(optimizer.state_dict())
        backward(model, optimizer, 9 if advice else 1)
        with failing(*place(optimizer)):
            optimizer.step()
        if advice:
            with pytest.raises(RuntimeError, match=r"interrupted \(OutOfMemoryError"):
                optimizer.step()
        for call in (optimizer.state_dict, optimizer.zero_grad) * (advice in (LOAD, RESTART)):
            with pytest.raises(RuntimeError, match=advice):
                call()
        if advice == RESTART:
            with pytest.raises(RuntimeError, match=advice):
                optimizer.load_state_dict(saved)
            continue
        if advice:
            optimizer.zero_grad() if advice == DISCARD else optimizer.load_state_dict(saved)
            backward(model, optimizer, 1)
        optimizer.step()
        assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_after_a_failure_in_any_phase_only_the_right_recovery_works(stage):
    ranks.run(1, 2, fail_in_each_phase, stage)


def test_a_step_that_evaluates_its_closure_can_be_repeated():
    def step(model, optimizer):
        optimizer.step(lambda: (optimizer.zero_grad(), backward(model, optimizer, 0))[1])

    (model, optimizer), (expected, reference) = job(optim.LBFGS), job(optim.LBFGS)
    with failing(optimizer, "backward", 3):
        step(model, optimizer)
    step(model, optimizer)
    step(expected, reference)
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def skip_for_ever():
    model, optimizer = job()
    with mock.patch.object(logging.getLogger("zpp"), "handle") as handle:
        for _ in range(100):
            optimizer.backward(model(torch.full((1, 8), math.nan, device=ranks.device())).sum())
            optimizer.step()
    return [call.args[0].getMessage() for call in handle.call_args_list]


def test_every_rank_says_that_it_no_longer_trains():
    first, second = ranks.run(1, 2, skip_for_ever)
    assert (len(first), len(second)) == (101, 1)
    assert first[-1] == second[0]
    assert "skipped the last 100 steps" in second[0]
