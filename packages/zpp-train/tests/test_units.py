import pytest
import torch
from torch import nn

import models
from zpp_train._base.units import find_units


def unit_names(model, given=None):
    names = {module: name for name, module in model.named_modules()}
    units = find_units(model, given)
    assert sorted(id(p) for own in units.values() for p in own) == sorted(
        map(id, model.parameters())
    )
    return [names[unit] for unit in units]


def test_repeated_blocks_are_units_and_the_model_comes_last():
    assert unit_names(models.Plain()) == ["blocks.0", "blocks.1", "blocks.2", ""]


def test_no_split_modules_comes_before_repetition():
    model = models.Plain()
    model._no_split_modules = {"LayerNorm"}
    assert unit_names(model) == ["blocks.0.norm", "blocks.1.norm", "blocks.2.norm", ""]


def test_containers_that_cannot_be_called_are_searched_not_chosen():
    model = models.Plain()
    model.blocks = nn.ModuleList(nn.ModuleList([models.Block(), models.Block()]) for _ in range(2))
    assert unit_names(model) == ["blocks.0.0", "blocks.0.1", "blocks.1.0", "blocks.1.1", ""]


def test_blocks_that_share_a_weight_are_left_to_the_model():
    assert unit_names(models.Tied()) == ["blocks.2", ""]


def test_given_units_may_be_modules_or_classes_and_may_nest():
    model = models.Plain()
    names = unit_names(model, [model.blocks[1], nn.LayerNorm])
    assert names == ["blocks.0.norm", "blocks.1.norm", "blocks.1", "blocks.2.norm", ""]
    assert unit_names(model, []) == [""]


def test_the_wrapper_of_a_compiled_block_is_the_unit_in_its_place():
    model = models.Plain()
    inner = model.blocks[1]
    model.blocks[1] = torch.compile(inner, backend="eager")
    blocks = ["blocks.0", "blocks.1", "blocks.2", ""]
    assert unit_names(model) == unit_names(model, [models.Block]) == blocks
    assert unit_names(model, [inner]) == unit_names(model, [model.blocks[1]]) == ["blocks.1", ""]
    model._no_split_modules = {"Block"}
    assert unit_names(model) == blocks


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([models.Block], "blocks.0.up.weight and blocks.1.up.weight are one tied parameter"),
        ([nn.Conv2d], "Conv2d that is not in the model"),
        ([nn.Linear(1, 1)], "Linear that is not in the model"),
        ([nn.ModuleList], "has no forward"),
        (["Block"], "must hold modules or module classes"),
        (models.Block, "must be a list"),
    ],
)
def test_bad_units_are_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        find_units(models.Tied(), given)
