import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import models
import ranks
from loops import (
    EXACT,
    Recipe,
    both_layouts,
    each_way,
    each_with_zpp,
    loss_at,
    prepared,
    sgd,
    take_step,
    weights,
    with_plain_torch,
)
from models import Place
from zpp_optim import DynamicLossScaler, StaticLossScaler
from zpp_train import full_state_dict

STAGES = (0, 1, 2, 3)
EXACTLY = {"rtol": 0, "atol": 0}


def recipe_for(layout, model=models.Plain, **config):
    if config.get("precision") == "fp16":
        config.setdefault("loss_scaler", DynamicLossScaler(1024))
    return Recipe(model, sgd, steps=3, layout=layout, config=EXACT | config)


@both_layouts
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 1e-5), ("fp16", 3e-3), ("bf16", 3e-2)]
)
def test_every_stage_and_precision_follows_one_process(layout, precision, tolerance):
    recipes = [recipe_for(layout, stage=stage, precision=precision) for stage in STAGES]
    expected = with_plain_torch(recipes[0], 4)
    for runs, history in zip(ranks.run(2, 2, each_with_zpp, recipes), expected, strict=True):
        assert_close(runs, [history] * 4, rtol=tolerance, atol=tolerance, check_dtype=False)
        # Stage 0 adds up a rank's gradients before the node's, and `world` rounds the job's mean.
        alike = runs[1:] if layout == "node" else runs[1:3]
        assert_close(alike, [runs[1]] * len(alike), **EXACTLY)


def edit_frozen_weights(stage):
    model, optimizer = prepared(recipe_for("node", models.PartlyFrozen, stage=stage))
    losses, place = [], Place(0, 0, 0)
    for before_edit in ("evaluate", "discard"):
        with torch.set_grad_enabled(before_edit == "discard"):
            loss = loss_at(model, place)
        if before_edit == "discard":
            optimizer.backward(loss)
            optimizer.zero_grad()
        model.blocks[0].down.weight.data.mul_(3)
        losses.append(loss.item())
    return [*losses, loss_at(model, place).item()]


def test_an_edit_to_frozen_weights_counts_in_whole_and_sharded_stages():
    kept, freed = (ranks.run(1, 2, edit_frozen_weights, stage)[0] for stage in (2, 3))
    assert kept == freed
    assert len(set(kept)) == 3


# At these steps one rank's loss is multiplied. The first scales overflow by themselves.
INJECTED = {6: math.inf, 8: 1e6, 9: math.nan}
FIRST_SCALE, STEPS = 2.0**18, 12


def injected_loss(model, step, rank):
    loss = loss_at(model, Place(step, 0, rank))
    return loss * INJECTED.get(step, 1) if rank == step % 4 else loss


def overflowing(layout, config):
    scaler = DynamicLossScaler(FIRST_SCALE, hysteresis=1)
    config = {"precision": "fp16", "loss_scaler": scaler} | config
    model, optimizer = prepared(
        Recipe(models.Plain, sgd, micro_batches=1, layout=layout, config=config)
    )
    optimizer.tie_scheduler(scheduler := torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))
    history = []
    for step in range(STEPS):
        optimizer.backward(injected_loss(model, step, dist.get_rank()))
        optimizer.step()
        history.append((optimizer.step_applied, optimizer.loss_scale, *scheduler.get_last_lr()))
    assert scaler.scale == FIRST_SCALE  # The config can be used again.
    return history, weights(model)


def overflowing_with_grad_scaler():
    torch.manual_seed(0)
    masters = models.Plain()
    optimizer, history = sgd(masters), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    scaler = torch.amp.GradScaler("cpu", init_scale=FIRST_SCALE, growth_interval=1000)
    for step in range(STEPS):
        half = copy.deepcopy(masters).half()
        half.register_forward_pre_hook(lambda _, args: (args[0].half(), args[1]))
        losses = [scaler.scale(injected_loss(half, step, rank)) for rank in range(4)]
        by_rank = [torch.autograd.grad(loss, list(half.parameters())) for loss in losses]
        for master, *gradients in zip(masters.parameters(), *by_rank, strict=True):
            master.grad = torch.stack(gradients).float().mean(0)
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(masters.parameters(), 0.5)
        before = masters.head.bias.clone()
        scaler.step(optimizer)
        scaler.update()
        if applied := not torch.equal(masters.head.bias, before):
            scheduler.step()
        history.append((applied, scaler.get_scale(), *scheduler.get_last_lr()))
    return history, weights(masters)


@each_way
@pytest.mark.parametrize("format", ["exact", "auto"])
def test_fp16_skips_the_same_steps_as_grad_scaler(layout, stage, format):
    history, expected = overflowing_with_grad_scaler()
    skipped = [step for step, (applied, *_) in enumerate(history) if not applied]
    assert {0, *INJECTED} <= set(skipped)
    assert len(skipped) < 8
    config = {"weights": format, "gradients": format, "stage": stage}
    for actual, trained in ranks.run(2, 2, overflowing, layout, config):
        assert actual == history
        tolerance = 2e-3 if format == "exact" else 2e-2
        assert_close(trained, expected, rtol=0, atol=tolerance, check_dtype=False)


class OneBadElement(models.Plain):
    def forward(self, x, place):
        loss = super().forward(x, place)
        return loss + self.stem.weight[30, 7] * math.inf if place == (1, 0, 2) else loss


def one_bad_element(layout):
    for precision, scaler in (("bf16", None), ("fp16", StaticLossScaler(64))):
        config = {"precision": precision, "loss_scaler": scaler}
        model, optimizer = prepared(Recipe(OneBadElement, layout=layout, config=config))
        take_step(model, optimizer, 0, 2)
        before = copy.deepcopy((weights(model), list(optimizer.state.values())))
        take_step(model, optimizer, 1, 2)
        assert (optimizer.step_applied, optimizer.grad_norm) == (False, math.inf)
        assert_close((weights(model), list(optimizer.state.values())), before, **EXACTLY)


@both_layouts
def test_inf_in_one_element_survives_quantization_and_skips_the_step_on_all(layout):
    ranks.run(2, 2, one_bad_element, layout)


def mistakes(layout, stage):
    """None of them may change what is trained."""
    recipe = Recipe(
        models.Plain,
        layout=layout,
        config=recipe_for(layout, precision="fp16").config
        | {"stage": stage, "weights": "auto", "gradients": "auto"},
    )
    (model, optimizer), (expected, reference) = prepared(recipe), prepared(recipe)
    for order in ("plain", "plain ours", "ours plain"):
        for kind in order.split():
            loss = loss_at(model, Place(9, 0, 0))
            is_plain = kind == "plain" and dist.get_rank() == 3
            loss.backward() if is_plain else optimizer.backward(loss)
        with pytest.raises(RuntimeError, match="clip with max_grad_norm"):
            nn.utils.clip_grad_norm_(model.blocks.parameters(), 1)
        with pytest.raises(RuntimeError, match=r"call optimizer\.backward\(loss\)"):
            optimizer.step()
    for step in range(2):
        take_step(expected, reference, step, 2)
        take_step(model, optimizer, step, 2)
        optimizer.step()
        assert not optimizer.step_applied
    assert_close(weights(model), weights(expected), **EXACTLY)


@each_way
def test_plain_backward_clipping_and_a_second_step_under_fp16(layout, stage):
    ranks.run(2, 2, mistakes, layout, stage)


def two_precisions():
    (half, scaled), (full, plain) = (
        prepared(recipe_for("node", precision=p)) for p in ("fp16", "fp32")
    )
    scaled.backward(loss_at(half, Place(0, 0, 0)) + loss_at(full, Place(0, 0, 0)))
    with pytest.raises(RuntimeError, match="without this optimizer's loss scale"):
        plain.step()


def test_another_optimizers_scaled_loss_is_refused():
    ranks.run(1, 2, two_precisions)


def changing_counts(counts, announce):
    model, optimizer = prepared(Recipe(models.Plain, overlap=False, config={"precision": "fp32"}))
    for step, count in enumerate(counts):
        optimizer.accumulation_steps = count if announce and step != 3 else None
        take_step(model, optimizer, step, count)
    optimizer.backward(loss_at(model, Place(0, 0, 0)))
    with pytest.raises(RuntimeError, match="after step"):
        optimizer.accumulation_steps = 7
    with pytest.raises(ValueError, match="accumulation_steps is 0"):
        optimizer.accumulation_steps = 0
    return weights(model)


def test_the_accumulation_count_can_change_between_steps():
    runs = [ranks.run(2, 2, changing_counts, [1, 3, 2, 2, 1], each) for each in (True, False)]
    assert_close(*runs, **EXACTLY)


class DeadUnits(models.Plain):
    def forward(self, x, place):
        return super().forward(x * (torch.arange(models.WIDTH, device=x.device) >= 3), place)


def queries(layout):
    model, optimizer = prepared(recipe_for(layout, DeadUnits, count_zero_gradients=True))
    take_step(model, optimizer, 0)
    norm = nn.utils.get_total_norm(weights(model).values()).item()
    assert optimizer.weight_norm() == pytest.approx(norm)
    assert optimizer.zero_gradient_count == 3 * models.WIDTH


@both_layouts
def test_the_weight_norm_and_the_zero_count_are_global(layout):
    ranks.run(2, 2, queries, layout)


def switches_on_tf32():
    for precision in ("fp32", "tf32"):
        prepared(recipe_for("node", precision=precision))
        assert torch.backends.cuda.matmul.allow_tf32 == (precision == "tf32")


def test_only_tf32_switches_on_tensor_float_products():
    ranks.run(1, 1, switches_on_tf32)


@both_layouts
def test_on_cpus_offload_changes_no_result(layout):
    offload = {"offload_optimizer": True, "offload_parameters": True}
    base = {"weights": "auto", "gradients": "auto", "frozen": "int8"}
    recipes = [recipe_for(layout, models.PartlyFrozen, **base, **more) for more in ({}, offload)]
    for runs in ranks.run(2, 2, each_with_zpp, recipes, backend="gloo"):
        assert_close(*runs, **EXACTLY)


def offloaded(layout, settings):
    results, both = [], {"offload_optimizer": True, "offload_parameters": True}
    for offload in ({}, {"offload_optimizer": True}, both):
        recipe = Recipe(models.PartlyFrozen, sgd, layout=layout, config=settings | offload)
        model, optimizer = prepared(recipe)
        for step in range(3):
            take_step(model, optimizer, step, 2)
        results.append(full_state_dict(model))
        state = [*optimizer.param_groups[0]["params"]]
        state += [each["momentum_buffer"] for each in optimizer.state.values()]
        home = ranks.device().type
        assert {each.device.type for each in state} == {"cpu" if offload else home}
        assert model.head.weight.device.type == ("cpu" if offload is both else home)
    assert_close(results[1:], results[:1] * 2, rtol=1e-3, atol=1e-3)


CODES = {"precision": "fp32", "weights": "int8", "frozen": "int8"}


@pytest.mark.parametrize(
    ("layout", "nodes", "settings"),
    [("node", 1, EXACT), ("node", 2, EXACT), ("node", 2, CODES), ("world", 2, CODES)],
    ids=str,
)
def test_offloaded_state_is_on_the_host_and_trains_the_same(layout, nodes, settings):
    ranks.run(nodes, 2, offloaded, layout, settings)
