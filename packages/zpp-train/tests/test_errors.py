import os
import socket

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import models
import ranks
from loops import EXACT, Recipe, loss_at, prepared, take_step, weights
from zpp_train import Config, prepare


@pytest.mark.parametrize(
    "setting",
    [
        {"layout": "ring"},
        {"hpz": False},
        {"hpz": 1},
        {"precision": "fp8"},
        {"stage": 4},
        {"timeout": 0.5},
        {"drift_check_steps": 0},
        {"stage": True},
        {"offload_optimizer": 1},
        {"offload_parameters": True},
        {"loss_scaler": 128},
        {"precision": torch.bfloat16},
        {"weights": "int3"},
        {"gradients": None},
        {"frozen": "exact"},
        {"frozen_embeddings": "int8"},
        {"accumulation_steps": 0},
        {"accumulation_steps": 2.0},
        {"ranks_per_node": True},
        {"max_grad_norm": 0},
        {"max_grad_norm": float("nan")},
        {"max_grad_norm": "1"},
    ],
    ids=str,
)
def test_a_bad_config_names_the_setting_and_its_value(setting):
    ((name, value),) = setting.items()
    with pytest.raises(ValueError, match=f"{name} is {value!r}; "):
        Config(**setting)


def with_layer(layer):
    model = models.Plain()
    model.extra = layer
    return {"model": model}


def aliased():
    model = models.Plain()
    model.blocks[1].up.weight.data = model.blocks[0].up.weight.data
    return {"model": model}


def hooked():
    model = models.Plain()
    model.head.weight.register_hook(torch.zeros_like)
    return {"model": model}


# What the last rank does differently, and what all ranks must then be told.
MISTAKES = [
    (lambda: {"config": Config(weights="int8")}, "Config.weights is 'auto' on rank 0 but 'int8'"),
    (lambda: {"config": {"precision": "bf16"}}, "rank 3: config is a dict"),
    (lambda: {"config": Config(ranks_per_node=3)}, r"4 rank\(s\) cannot form nodes of 3"),
    (lambda: with_layer(nn.Linear(1, 1)), "parameter extra.weight is absent on rank 0"),
    (lambda: {"model": models.PartlyFrozen()}, "blocks.0.norm.weight is 'trainable .* but 'frozen"),
    (lambda: {"model": models.Plain().double()}, "float32 .* but .*float64"),
    (lambda: {"model": models.Plain().requires_grad_(False)}, "nothing to train"),
    (lambda: {"model": nn.ModuleList([nn.Linear(1, 1)])}, "must be a Module with a forward"),
    (lambda: with_layer(nn.Embedding(2, 2, sparse=True)), "extra has sparse gradients"),
    (lambda: with_layer(nn.Linear(2, 2, device="meta")), "extra.weight has no values yet"),
    (lambda: {"model": models.Plain().half()}, "is torch.float16, but Config.precision is 'bf16'"),
    (hooked, "head.weight has a gradient hook"),
    (aliased, "share memory but are two parameters"),
    (lambda: {"optimizer": torch.optim.LBFGS}, "LBFGS does not update each parameter"),
    (lambda: {"optimizer": torch.optim.SGD}, "the optimizer is 'AdamW' on rank 0 but 'SGD'"),
    (lambda: {"optimizer": lambda p: torch.optim.AdamW(p, lr=1)}, "lr of the optimizer's group 0"),
    (lambda: {"optimizer": lambda _: torch.optim.AdamW([torch.ones(2)])}, "not in the model"),
    (lambda: {"units": []}, "units is"),
]


def make_each_mistake():
    for mistake, message in MISTAKES:
        given = mistake() if dist.get_rank() == 3 else {}
        model = given.get("model", models.Plain())
        optimizer = given.get("optimizer", torch.optim.AdamW)(model.parameters())
        parameters = [p for p in model.parameters() if not p.is_meta]
        values, held = [p.clone() for p in parameters], list(optimizer.param_groups[0]["params"])
        with pytest.raises((TypeError, ValueError), match=message):
            prepare(model, optimizer, given.get("config"), units=given.get("units"))
        assert_close([p for p in model.parameters() if not p.is_meta], values, rtol=0, atol=0)
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, held))


def test_one_ranks_mistake_raises_on_all_before_anything_changes():
    ranks.run(2, 2, make_each_mistake)


def prepare_on(hosts, local_world_sizes=None):
    ranks.patch(socket, "gethostname", lambda: hosts[dist.get_rank()])
    del os.environ["LOCAL_WORLD_SIZE"]
    if local_world_sizes:
        os.environ["LOCAL_WORLD_SIZE"] = local_world_sizes[dist.get_rank()]
    try:
        model, _ = prepared(Recipe(models.Plain))
    except ValueError as error:
        return str(error)
    return model.head.weight.device_mesh.mesh.tolist()


def test_without_torchrun_nodes_are_hosts():
    assert ranks.run(1, 4, prepare_on, "aabb") == [[0, 1], [0, 1], [2, 3], [2, 3]]


@pytest.mark.parametrize(
    ("place", "message"), [(["abab"], "not nodes of consec"), (["aaab", "3332"], "cannot form")]
)
def test_uneven_nodes_give_every_rank_the_same_error(place, message):
    (error,) = set(ranks.run(1, 4, prepare_on, *place))
    assert message in error


def one_backward_too_many(model, optimizer):
    take_step(model, optimizer, 0, micro_batches=3)


def edit_a_weight(model, optimizer):
    nn.init.zeros_(model.head.weight)


def disagree_on_zero_grad(model, optimizer):
    optimizer.zero_grad() if dist.get_rank() else optimizer.step()


def after_backward(action):
    def misuse(model, optimizer):
        loss_at(model, models.Place(0, 0, 0)).backward()
        action(model)

    return misuse


def after_forward(action):
    def misuse(model, optimizer):
        loss_at(model, models.Place(0, 0, 0))
        with torch.no_grad():
            action(model)

    return misuse


MISUSES = {
    "head.bias was edited": after_forward(lambda model: model.head.bias.zero_()),
    "head.weight was edited, frozen": after_forward(lambda m: m.head.requires_grad_(False)),
    "head.weight has a gradient hook": lambda model, _: model.head.weight.register_hook(torch.neg),
    "would not reach the master": lambda model, _: model.head.load_state_dict({}),
    "clip with max_grad_norm": after_backward(
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1)
    ),
    "Discard all gradients": after_backward(lambda model: model.head.zero_grad()),
    "correct Config.accumulation_steps": one_backward_too_many,
    "head.weight was changed after prepare": edit_a_weight,
    "stem.weight was changed after prepare": lambda model, _: model.bfloat16(),
    "requires_grad of head.weight": lambda model, _: model.head.requires_grad_(False),
    "load before it": lambda model, _: model.load_state_dict(model.state_dict()),
    "already parallel": lambda model, optimizer: prepare(model, optimizer),
    "in the same order": disagree_on_zero_grad,
}


def misuse_then_step(message):
    model, optimizer = prepared(Recipe(models.Plain))
    take_step(model, optimizer, 0)
    with pytest.raises((RuntimeError, ValueError), match=message):  # noqa: PT012
        MISUSES[message](model, optimizer)
        if "stem" in message:
            optimizer.step()
        take_step(model, optimizer, 1)


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_after_prepare_raises_and_names_the_fix(message):
    ranks.run(1, 2, misuse_then_step, message)


def step_a_second_optimizer(stage):
    model, optimizer = prepared(Recipe(models.Plain, config=EXACT | {"stage": stage}))
    before, own = weights(model), nn.Parameter(torch.ones(1))
    (loss_at(model, models.Place(0, 0, dist.get_rank())) + own.sum()).backward()
    with pytest.raises(RuntimeError, match=r"AdamW holds stem\.weight.*that prepare.. returned"):
        torch.optim.AdamW(model.parameters()).step()
    assert_close(weights(model), before, rtol=0, atol=0)
    torch.optim.SGD([own], lr=1).step()
    assert own.item() == 0
    optimizer.step()
    assert optimizer.step_applied


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_another_optimizer_may_step_only_other_parameters(stage):
    ranks.run(1, 2, step_a_second_optimizer, stage)


def use_an_old_reference():
    model = models.Plain()
    old = model.head.weight
    prepare(model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(RuntimeError, match="replaced by prepare"):
        old.square().sum()


def test_a_parameter_from_before_prepare_raises_when_used():
    ranks.run(1, 1, use_an_old_reference)


def harmless_calls(stage):
    results = []
    for call in (lambda model: None, lambda model: (model.to(ranks.device()), model.zero_grad())):
        model, optimizer = prepared(Recipe(models.Plain, config=EXACT | {"stage": stage}))
        for step in range(2):
            call(model)
            take_step(model, optimizer, step)
        results.append((loss_at(model, models.Place(9, 0, 0)).item(), weights(model)))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_calls_that_change_no_weight_are_not_mistaken_for_edits(stage):
    ranks.run(1, 2, harmless_calls, stage)
