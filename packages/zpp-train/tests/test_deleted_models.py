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
