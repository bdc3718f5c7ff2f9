"""Edits to a prepared model either reach the masters, or raise."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import models
import ranks
from loops import EXACT, Recipe, each_way, loss_at, prepared, sgd, take_step
from models import Place
from zpp_comm import _publication
from zpp_train import full_state_dict, gathered, save
from zpp_train._base.torch_internals import local


class Editable(models.Tied):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.ones(()))
        self.blocks[2].down.requires_grad_(False)

    def forward(self, x, place):
        return super().forward(x, place) * self.scalar


@torch.no_grad()
def edit(model):
    model.stem.load_state_dict({"weight": torch.eye(40), "bias": torch.zeros(40)})
    model.embedding.weight.data[3] *= 2
    model.blocks[2].down.weight.mul_(-1)
    model.blocks[0].down.bias = nn.Parameter(torch.ones(40))
    model.scalar.fill_(0.5)


def edit_between_steps(layout, stage, editor):
    config = EXACT | {"stage": stage}
    model, optimizer = prepared(
        Recipe(Editable, sgd, max_grad_norm=None, layout=layout, config=config)
    )
    loss_at(model, Place(0, 0, 0))  # This leaves gathered weights and hpZ copies.
    with gathered(model, optimizer):
        assert type(model.stem.weight) is nn.Parameter
        if dist.get_rank() == editor:
            edit(model)
    take_step(model, optimizer, 0)
    return full_state_dict(model)


@pytest.mark.parametrize(
    ("layout", "stage", "editor"), [("node", 3, 0), ("world", 3, 3), ("node", 2, 1), ("node", 0, 2)]
)
def test_one_ranks_edits_reach_all_ranks_and_the_masters(layout, stage, editor):
    torch.manual_seed(0)
    edit(model := Editable())
    (sum(loss_at(model, Place(0, 0, rank)) for rank in range(4)) / 4).backward()
    sgd(model).step()
    assert_close(ranks.run(2, 2, edit_between_steps, layout, stage, editor)[0], model.state_dict())


def look_and_fail(layout, stage):
    (model, optimizer), (expected, reference) = (
        prepared(Recipe(Editable, layout=layout, config={"stage": stage})) for _ in range(2)
    )
    take_step(model, optimizer, 0)
    with gathered(model, optimizer, model.blocks[2]):
        assert model.blocks[2].up.weight.dtype == torch.float32
    is_last = dist.get_rank() == 3
    for mistake, message in [
        (lambda: model.head.load_state_dict({}), "would not reach the master"),
        (lambda: loss_at(model, Place(0, 0, 0)), "cannot run inside"),
        (optimizer.step, "cannot run inside"),
        (lambda: model.stem.requires_grad_(False), "requires_grad of stem.weight"),
        (lambda: setattr(model.stem, "bias", None), "stem.bias was removed"),
    ]:
        with pytest.raises(ValueError, match=f"rank 3: .*{message}"):  # noqa: PT012, SIM117
            with gathered(model, optimizer, model.stem):
                nn.init.zeros_(model.stem.weight)
                mistake() if is_last else None
    take_step(model, optimizer, 1)
    for step in range(2):
        take_step(expected, reference, step)
    assert_close(full_state_dict(model), full_state_dict(expected), rtol=0, atol=0)


@each_way
def test_looking_and_failed_edits_change_nothing(layout, stage):
    ranks.run(2, 2, look_and_fail, layout, stage)


def edit_through_data(folder, stage):
    model, optimizer = prepared(Recipe(models.Plain, config={"stage": stage}))
    if dist.get_rank() == 3:
        local(model.stem.weight.data)[0, 0] += 1
    with pytest.raises(ValueError, match=r"stem\.weight was changed after prepare"):
        save(folder, model, optimizer)
    with pytest.raises(RuntimeError, match=r"stem\.weight was changed after prepare"):
        take_step(model, optimizer, 0)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_edit_through_data_on_one_rank_raises_on_all(tmp_path, stage):
    ranks.run(2, 2, edit_through_data, tmp_path, stage)


def drift(folder):
    model, optimizer = prepared(Recipe(models.Plain, config={"drift_check_steps": 3}))
    read = _publication.Publication._read_oldest

    def faulty(*args):
        read(*args)
        model.head.bias.data.to_local()[0] += 1

    ranks.patch(_publication.Publication, "_read_oldest", faulty if dist.get_rank() == 3 else read)
    take_step(model, optimizer, 0)
    take_step(model, optimizer, 1)
    for action in (lambda: save(folder, model, optimizer), lambda: take_step(model, optimizer, 2)):
        with pytest.raises(RuntimeError, match=r"drifted apart: ranks 1 and 3 .* head\.bias"):
            action()


def test_nodes_that_drift_apart_are_caught_and_never_saved(tmp_path):
    ranks.run(2, 2, drift, tmp_path)
    assert list(tmp_path.iterdir()) == []
