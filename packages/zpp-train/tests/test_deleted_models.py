"""A model is deleted in the middle of a step, as by a script that then tries a smaller batch.

Python collects it at a different moment on each rank, and that must not matter to the next model.
"""

import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import models
import ranks
from loops import (
    EXACT,
    Recipe,
    both_layouts,
    each_way,
    loss_at,
    prepared,
    sgd,
    take_step,
    with_plain_torch,
    with_zpp,
)
from models import Place


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def interrupt(where, model, optimizer):
    for step in range(2):  # Then `world` forecasts its passes, and `node` overlaps its buckets.
        take_step(model, optimizer, step)
    if where == "forward":
        model.blocks[1].up.register_forward_hook(run_out_of_memory)
    else:
        model.blocks[0].up.register_full_backward_pre_hook(run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        loss_at(model, Place(2, 0, dist.get_rank())).backward()


def train_the_next(recipe, where, is_next_prepared):
    old = [*prepared(recipe)]

    def delete():
        interrupt(where, *old)
        if dist.get_rank() == 0:
            old.clear()
            gc.collect()

    reference = weakref.ref(old[0])
    if is_next_prepared:  # Then its votes end the old model's pass, and not `prepare`.
        history = with_zpp(recipe, after_prepare=delete)
        gc.collect()
    else:
        delete()
        history = with_zpp(recipe)
    assert (reference() is None) == (dist.get_rank() == 0)
    return history


@both_layouts
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("is_next_prepared", [False, True])
def test_the_next_model_trains_as_one_process_would(layout, where, is_next_prepared, each_backend):
    recipe = Recipe(models.Plain, sgd, steps=2, micro_batches=1, layout=layout)
    found = ranks.run(2, 2, train_the_next, recipe, where, is_next_prepared)
    assert_close(found, with_plain_torch(recipe, 4), rtol=1e-5, atol=1e-5)


def delete_while_the_other_node_runs_backward(stage):
    config = EXACT | {"stage": stage}
    model, optimizer = prepared(Recipe(models.Plain, sgd, micro_batches=1, config=config))
    take_step(model, optimizer, 0)
    loss, reference = loss_at(model, Place(1, 0, 0)), weakref.ref(model)
    time.sleep(dist.get_rank())
    loss.backward()
    del model, optimizer, loss
    gc.collect()
    return reference() is None


@pytest.mark.parametrize("stage", [2, 3])
def test_a_slower_node_still_gets_the_gradients_of_a_deleted_model(stage):
    found = ranks.run(2, 1, delete_while_the_other_node_runs_backward, stage, backend="gloo")
    assert found == [True, True]


def prepare_frees_the_deleted_model(stage):
    recipe = Recipe(models.Plain, config=EXACT | {"stage": stage})
    reference = weakref.ref(prepared(recipe)[0])
    prepared(recipe)
    return reference() is None


@pytest.mark.parametrize("stage", [0, 3])
def test_prepare_frees_a_deleted_model(stage):
    assert ranks.run(1, 2, prepare_frees_the_deleted_model, stage) == [True, True]


def raise_at_different_places(recipe):
    model, optimizer = prepared(recipe)
    for step in range(2):
        take_step(model, optimizer, step)
    model.blocks[2 * dist.get_rank()].up.register_full_backward_pre_hook(run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        loss_at(model, Place(2, 0, 0)).backward()
    del model, optimizer
    gc.collect()
    return with_zpp(recipe)


@each_way
def test_nodes_may_have_sent_different_buckets_when_they_raise(layout, stage):
    recipe = Recipe(models.Plain, sgd, 2, 1, layout=layout, config=EXACT | {"stage": stage})
    found = ranks.run(2, 1, raise_at_different_places, recipe)
    assert_close(found, with_plain_torch(recipe, 2), rtol=1e-5, atol=1e-5)


def agree_that_one_node_failed(recipe):
    model, optimizer = prepared(recipe)
    take_step(model, optimizer, 0)
    if dist.get_rank() == 0:
        model.blocks[1].up.register_forward_hook(run_out_of_memory)
    failures = torch.zeros((), device=ranks.device())
    try:
        loss_at(model, Place(1, 0, 0)).backward()
    except torch.OutOfMemoryError:
        failures += 1
    optimizer.zero_grad()
    dist.all_reduce(failures)
    assert failures.item() == 1
    del model, optimizer
    return with_zpp(recipe)


@each_way
def test_without_overlap_one_node_may_fail_while_the_other_runs_backward(layout, stage):
    config = EXACT | {"stage": stage, "overlap": False}
    recipe = Recipe(models.Plain, sgd, 2, 1, layout=layout, config=config)
    found = ranks.run(2, 1, agree_that_one_node_failed, recipe)
    assert_close(found, with_plain_torch(recipe, 2), rtol=1e-5, atol=1e-5)
