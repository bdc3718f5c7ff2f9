"""zpp-core's prediction against the tensors that a rank really holds."""

import pytest
import torch
from torch import nn

import ranks
from loops import both_layouts
from memory import scratch_bytes, tensor_bytes
from zpp_core import predict_memory
from zpp_train import Config, prepare
from zpp_train._base.sizes import Sizes
from zpp_train._runtime.prepare import prepare_with

SETTINGS = [
    {},
    {"precision": "fp32", "accumulation_steps": 1},
    {"precision": "fp16", "stage": 2, "accumulation_steps": 1, "gradients": "exact"},
    {"precision": "tf32", "stage": 1, "weights": "exact"},
    {"stage": 0, "accumulation_steps": 1},
    {"frozen": "nf4"},
    {"frozen": "fp12_e4m7", "stage": 2},
    {"frozen": "int8", "offload_optimizer": True, "offload_parameters": True},
]


def build(width, layers):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def held_before_the_step(layout, settings):
    start = tensor_bytes()
    model = build(301, 6)
    model[:3].requires_grad_(False)
    shapes = [[p.shape for p in part.parameters()] for part in (model[3:], model[:3])]
    config = Config(layout=layout, **settings)
    model, optimizer = prepare(model, torch.optim.AdamW(model.parameters()), config)
    for step in range(2):
        if step:
            optimizer.step()
            assert optimizer.step_applied
        optimizer.backward(model(torch.ones(1, 301)).float().square().mean())
    held = tensor_bytes() - start
    optimizer.step()
    predicted = predict_memory(
        shapes[0],
        optimizer._prepared.groups.topology,
        frozen_shapes=shapes[1],
        layout=layout,
        **settings,
    )
    return held / predicted.total_bytes, optimizer


def ratios(layout):
    more = [{"hpz": False}] if layout == "world" else []
    # The optimizers stay alive, so that none is freed during a later measurement.
    results = [held_before_the_step(layout, settings) for settings in (*SETTINGS, *more)]
    return [ratio for ratio, _ in results]


@both_layouts
def test_predicted_memory_is_within_5_percent(layout):
    for found in ranks.run(2, 2, ratios, layout, fresh=True):
        assert found == pytest.approx([1] * len(found), rel=0.05)


def held_in_a_round(settings):
    """The most before the last two steps of the second round, over the prediction."""
    start, steps = tensor_bytes(), settings["local_steps"]
    # In an embedding, as in a large model, the fragments are of even size.
    model = nn.Embedding(1001, 301)
    shapes, optimizer = [model.weight.shape], torch.optim.AdamW(model.parameters())
    model, optimizer = prepare(model, optimizer, Config(**settings))
    held = []
    for step in range(2 * steps):
        optimizer.backward(model(torch.arange(4)).float().square().mean())
        if step >= 2 * steps - 2:
            held.append(tensor_bytes() - start)
        optimizer.step()
    predicted = predict_memory(shapes, optimizer._prepared.groups.topology, **settings)
    return max(held) / predicted.total_bytes, optimizer


def local_ratios():
    settings = [
        {"local_steps": 8, "accumulation_steps": 1},
        {"local_steps": 4, "stage": 0, "precision": "fp32", "weights": "exact"},
        {"local_steps": 2, "stage": 2},
    ]
    results = [held_in_a_round(each) for each in settings]
    return [ratio for ratio, _ in results]


def test_predicted_memory_of_local_steps_is_within_3_percent():
    for found in ranks.run(2, 2, local_ratios, fresh=True):
        assert found == pytest.approx([1] * len(found), rel=0.03)


def unequal_ratios():
    results = [held_before_the_step("node", settings) for settings in SETTINGS[:3]]
    results.append(held_in_a_round({"local_steps": 4}))
    return [ratio for ratio, _ in results]


def test_predicted_memory_of_unequal_nodes_is_within_5_percent():
    for found in ranks.run(2, (2, 1), unequal_ratios, fresh=True):
        assert found == pytest.approx([1] * len(found), rel=0.05)


BUCKET_ELEMENTS = 1 << 16


def scratch(layout, settings):
    model = build(512, 64)
    config = Config(layout=layout, max_grad_norm=1e-3, **settings)
    sizes = Sizes(bucket_elements=BUCKET_ELEMENTS)
    model, optimizer = prepare_with(model, torch.optim.AdamW(model.parameters()), config, sizes)
    for _ in range(2):
        optimizer.backward(model(torch.ones(1, 512)).float().square().mean())
        used = scratch_bytes(optimizer.step)
    return used


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("node", {}),
        ("node", {"weights": "exact", "gradients": "exact"}),
        ("node", {"accumulation_steps": 1}),
        ("world", {}),
    ],
    ids=str,
)
def test_the_steps_scratch_is_a_few_buckets_of_a_model_with_256(layout, settings):
    used = ranks.run(2, 1, scratch, layout, settings, fresh=True, backend="gloo")
    assert max(used) < 16 * 4 * BUCKET_ELEMENTS
