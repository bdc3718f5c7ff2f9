"""`world` votes over the link only at the ends of a pass, and survives a wrong forecast."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import models
import ranks
import zpp_train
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
from zpp_comm import _transfer
from zpp_train._fsdp.forecast import Forecast
from zpp_train._job.ballots import Ballots
from zpp_train._parameters.votes import Kind, Request


def world(model, **config):
    return Recipe(model, sgd, micro_batches=1, layout="world", config=config)


def waits_for_the_link(depth):
    """The votes of a steady step, and how often it waits for weights that have only just left."""
    model, optimizer = prepared(world(functools.partial(models.Deep, depth)))
    for step in range(2):
        take_step(model, optimizer, step)
    events, collect = [], Ballots.collect
    start, wait = _transfer.Transfer.__init__, _transfer.Transfer.wait

    def started(transfer, group, outgoing, incoming, meter=None, kind="", **options):
        events.extend("s" * (kind == "weight"))
        start(transfer, group, outgoing, incoming, meter, kind, **options)

    def waited(transfer):
        events.extend("w" * (transfer._kind == "weight"))
        wait(transfer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ballots, "collect", lambda *args: events.append("v") or collect(*args))
        patch.setattr(_transfer.Transfer, "__init__", started)
        patch.setattr(_transfer.Transfer, "wait", waited)
        take_step(model, optimizer, 2)
    return events.count("v"), "".join(events).count("sw")


@pytest.mark.parametrize("depth", [2, 7])
def test_a_step_waits_for_the_link_equally_often_at_any_depth(depth):
    assert ranks.run(2, 2, waits_for_the_link, depth) == [(5, 1)] * 4


class Surprising(models.Plain):
    """Its third step departs from the first two, where `is_odd` says so."""

    def __init__(self, odd_route, is_odd=lambda rank: True):
        super().__init__()
        self.odd_route, self.is_odd = odd_route, is_odd

    def route(self, place):
        return self.odd_route if place.step == 2 and self.is_odd(place.rank) else [0, 1, 2]


def is_last(rank):
    return rank == 2


def test_a_wrong_forecast_trains_as_one_process_would():
    recipes = [
        world(functools.partial(Surprising, route, *who), **EXACT, hpz=hpz)
        for route, hpz in (([0, 2], True), ([1, 0, 2], False), ([0, 1, 1, 2], True), ([], True))
        for who in ((), (is_last,))
    ]
    expected = [with_plain_torch(recipe, 3) for recipe in recipes]
    actual = ranks.run(2, (2, 1), each_with_zpp, recipes)
    assert_close(list(zip(*actual, strict=True)), expected, rtol=1e-5, atol=1e-5)


def differentiate_inputs_only():
    model, optimizer = prepared(world(models.Plain, **EXACT))
    for step in range(2):
        take_step(model, optimizer, step)
    for trains in (False, dist.get_rank() == 1):
        x = models.batch(place := Place(2, 0, 0), ranks.device()).requires_grad_()
        loss = model(x, place)
        loss.backward() if trains else torch.autograd.grad(loss, x)
        yield model.blocks[1].up.weight.grad is not None
        model.zero_grad()
        for step in range(4):
            take_step(model, optimizer, step)


def gradients_held():
    return list(differentiate_inputs_only())


def test_a_forecast_reduction_leaves_gradients_only_if_some_rank_had_them():
    assert ranks.run(2, 1, gradients_held) == [[False, True]] * 2


def raise_in_a_forecast():
    def fail(*_):
        raise torch.OutOfMemoryError

    results = []
    for interrupts in (False, True):
        model, optimizer = prepared(world(models.Plain, **EXACT))
        for step in range(4):
            if interrupts and step == 2:
                hook = model.blocks[1].up.register_forward_hook(fail)
                with hook, pytest.raises(torch.OutOfMemoryError):
                    loss_at(model, Place(step, 0, 0))
                optimizer.zero_grad()
            take_step(model, optimizer, step)
        results.append(weights(model))
    assert_close(*results, rtol=0, atol=0)


def test_training_goes_on_after_an_exception_in_the_middle_of_a_forecast():
    ranks.run(2, 1, raise_in_a_forecast)


def interrupt_a_vote():
    def interrupted(*args):
        collect(*args)
        raise KeyboardInterrupt

    (model, optimizer), collect = prepared(world(models.Plain)), Ballots.collect
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ballots, "collect", interrupted)
        with pytest.raises(KeyboardInterrupt):
            loss_at(model, Place(0, 0, 0))
    with pytest.raises(RuntimeError, match="this rank cannot go on"):
        optimizer.zero_grad()


def test_a_rank_whose_vote_was_interrupted_sends_no_more():
    ranks.run(2, 1, interrupt_a_vote)


def resume_before_a_surprise(folder):
    recipe = world(functools.partial(Surprising, [1, 0, 2]))
    saving, resumed = prepared(recipe), prepared(recipe)
    for step in range(2):
        take_step(*saving, step)
    zpp_train.save(folder, *saving)
    zpp_train.resume(folder, *resumed)
    for pair in (saving, resumed):
        take_step(*pair, 2)
    assert_close(weights(resumed[0]), weights(saving[0]), rtol=0, atol=0)


def test_a_resumed_run_rounds_as_the_one_that_saved(tmp_path):
    ranks.run(2, 1, resume_before_a_surprise, tmp_path)


def test_each_miss_doubles_the_repeats_that_a_forecast_needs():
    forecast, waited = Forecast(), []
    first, second = (Request(Kind.GATHER, 1, unit) for unit in range(2))
    for _ in range(3):
        waited.append(0)
        forecast.note_vote(first)
        while not forecast.ahead:
            forecast.note_vote(second)
            forecast.end_pass()
            forecast.note_vote(first)
            waited[-1] += 1
        assert forecast.ahead.popleft() == second
        forecast.note_miss()
        forecast.end_pass()
    assert waited == [2, 4, 8]
