import pytest
from torch.testing import assert_close

import models
import ranks
import resumable
from loops import Recipe, both_layouts, prepared, sgd, take_step, with_plain_torch, with_zpp
from zpp_optim import DynamicLossScaler
from zpp_train import full_state_dict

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


@both_layouts
@pytest.mark.parametrize(("precision", "stage"), [("fp16", 3), ("fp16", 2), ("tf32", 2)])
def test_one_nccl_rank_follows_the_cpu_in_fp16_and_tf32(layout, precision, stage):
    scaler = DynamicLossScaler(1024) if precision == "fp16" else None
    config = {"precision": precision, "stage": stage, "loss_scaler": scaler}
    recipe = Recipe(models.Plain, sgd, layout=layout, config=config)
    actual, expected = (
        ranks.run(1, 1, with_zpp, recipe, backend="nccl"),
        with_plain_torch(recipe, 1),
    )
    assert_close(actual, expected, rtol=0.01, atol=0.01, check_dtype=False)


def offloaded(layout, settings, parameters_too):
    results = []
    for offload in ({}, {"offload_optimizer": True, "offload_parameters": parameters_too}):
        config = settings | offload | {"precision": "fp32"}
        model, optimizer = prepared(Recipe(models.PartlyFrozen, sgd, layout=layout, config=config))
        for step in range(3):
            take_step(model, optimizer, step, 2)
        results.append(full_state_dict(model))
    assert all(master.is_cpu for master in optimizer.param_groups[0]["params"])
    assert all(state["momentum_buffer"].is_cpu for state in optimizer.state.values())
    assert model.head.weight.is_cpu == offload["offload_parameters"]
    assert_close(*results, rtol=1e-3, atol=1e-3)


@both_layouts
@pytest.mark.parametrize("parameters_too", [False, True])
@pytest.mark.parametrize("settings", [{}, {"weights": "int8", "frozen": "int8"}], ids=str)
def test_offloaded_state_is_on_the_host_and_trains_the_same(layout, parameters_too, settings):
    ranks.run(1, 1, offloaded, layout, settings, parameters_too, backend="nccl")


@both_layouts
def test_one_nccl_rank_resumes(layout, tmp_path):
    pytest.importorskip("safetensors")
    runs = [
        ranks.run(1, 1, resumable.train, tmp_path / name, layout, stop, backend="nccl")[0]
        for name, stop in (("unbroken", 6), ("stopped", 3), ("stopped", 6))
    ]
    assert runs[2][0] == 3
    assert_close(runs[2][1], runs[0][1], rtol=1e-3, atol=1e-3)
