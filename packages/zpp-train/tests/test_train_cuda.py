import pytest
from torch.testing import assert_close

import models
import ranks
from loops import Recipe, both_layouts, sgd, with_plain_torch, with_zpp

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "model", [models.Plain, models.BranchesInsideBlocks, models.TinyParameters]
)
@both_layouts
def test_one_nccl_rank_trains_as_the_cpu_would(model, layout):
    recipe = Recipe(model, sgd, layout=layout)
    actual = ranks.run(1, 1, with_zpp, recipe, backend="nccl")
    assert_close(actual, with_plain_torch(recipe, 1), rtol=1e-4, atol=1e-4)


def test_one_nccl_rank_follows_the_exact_loss_in_bf16_and_int4():
    recipe = Recipe(models.Plain, sgd, config={"weights": "int4", "gradients": "int4"})
    runs = ranks.run(1, 1, with_zpp, recipe, backend="nccl"), with_plain_torch(recipe, 1)
    assert_close(*([step["losses"] for step in run[0]] for run in runs), rtol=0.05, atol=0.01)


def test_one_nccl_rank_follows_the_dense_loss_with_frozen_codes():
    recipe = Recipe(models.PartlyFrozen, sgd, config={"frozen": "int8"})
    runs = ranks.run(1, 1, with_zpp, recipe, backend="nccl"), with_plain_torch(recipe, 1)
    assert_close(*([step["losses"] for step in run[0]] for run in runs), rtol=0.05, atol=0.01)
