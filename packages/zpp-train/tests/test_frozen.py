"""Frozen weights kept as codes. The reference is one process with the same rounded weights."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import models
import ranks
import zpp_quant
from loops import EXACT, Recipe, both_layouts, each_way, loss_at, prepared, sgd, take_step
from models import WIDTH, Place
from zpp_core import Topology, predict_node_traffic, predict_world_traffic
from zpp_train import Config, full_state_dict, prepare, quantize_frozen


class AdaptedBlock(models.Block):
    def __init__(self, hidden):
        super().__init__(hidden)
        self.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH))

    def forward(self, x):
        return super().forward(x) + self.adapter(x)


class Adapted(models.Tied):
    block = AdaptedBlock

    def __init__(self):
        super().__init__()
        self.blocks[1].up = nn.Linear(WIDTH, 53).requires_grad_(False)  # untied, to be a unit
        self.blocks[1].requires_grad_(False)
        self.embedding.requires_grad_(False)


class AdaptedWithRandomRoutes(Adapted, models.RandomRoutes):
    pass


class Checkpointed(Adapted):
    reentrant, call = False, models.Checkpointed.call


class CheckpointedReentrant(Checkpointed):
    reentrant = True


def round_frozen(model, format):
    names = zpp_quant.quantize_frozen(model, format)
    zpp_quant.dequantize_frozen(model)
    return names


def plain_steps(model, optimizer, steps, world_size):
    for step in steps:
        for rank in range(world_size):
            (loss_at(model, Place(step, 0, rank)) / world_size).backward()
        optimizer.step()
        optimizer.zero_grad()


def recipe_for(model, layout, **config):
    config = EXACT | {"frozen": "int8"} | config
    return Recipe(model, sgd, micro_batches=1, max_grad_norm=None, layout=layout, config=config)


def train(recipe):
    model, optimizer = prepared(recipe)
    for step in range(3):
        with torch.inference_mode():
            loss_at(model, Place(step, 1, 0))
        take_step(model, optimizer, step)
    return full_state_dict(model)


@both_layouts
@pytest.mark.parametrize(
    ("topology", "model", "format"),
    [
        ((1, 1), Adapted, "int8"),
        ((3, 2), Adapted, "nf4"),
        ((2, 2), AdaptedWithRandomRoutes, "int4"),
        ((2, 2), Checkpointed, "int8"),
        ((2, 2), CheckpointedReentrant, "fp8_e4m3"),
    ],
)
def test_adapters_train_as_in_one_process_and_the_base_stays(topology, model, format, layout):
    state, *others = ranks.run(*topology, train, recipe_for(model, layout, frozen=format))
    torch.manual_seed(0)
    plain = AdaptedWithRandomRoutes() if model is AdaptedWithRandomRoutes else Adapted()
    names = round_frozen(plain, format)
    plain_steps(plain, sgd(plain), range(3), topology[0] * topology[1])
    assert len(names) == 8
    assert list(state) == list(plain.state_dict())
    assert_close(state, plain.state_dict(), rtol=1e-5, atol=1e-5)
    assert all(torch.equal(state[name], plain.get_parameter(name)) for name in names)
    assert state["head.weight"] is state["embedding.weight"]
    assert not any(others)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, 128)
        self.blocks = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(4)))
        self.requires_grad_(False)
        self.adapter = nn.Linear(128, 16, bias=False)

    def forward(self, x, place):
        return models.error(self.adapter(self.blocks(self.tokens(x.argmax(-1)))))


# Each row of 128 has four scales, an exponent and a gain, of one byte each.
FITTED_BITS = 4 + 8 * 6 / 128


def measure(layout):
    results = {}
    for format, of_embeddings in ((None, None), ("int8", None), ("nf4", "nf4"), ("nf4", None)):
        config = {"frozen": format, "frozen_embeddings": of_embeddings}
        model, optimizer = prepared(Recipe(Wide, micro_batches=1, layout=layout, config=config))
        for step in range(2):
            take_step(model, optimizer, step)
        frozen = [p for p in model.parameters() if not p.requires_grad]
        assert all(isinstance(parameter, DTensor) for parameter in frozen)
        held = sum(parameter.to_local().untyped_storage().nbytes() for parameter in frozen)
        results[format, of_embeddings] = held, optimizer.traffic
    return results


@both_layouts
def test_codes_are_sharded_and_no_frozen_byte_crosses_nodes_in_a_step(layout):
    for results in ranks.run(2, 2, measure, layout):
        dense = results[None, None][0]
        assert dense == 2 * (256 + 4 * 128) * 128 / (2 if layout == "node" else 4)
        shares = [16 * held / dense for held, _ in results.values()]
        assert shares == pytest.approx([16, 8.25, FITTED_BITS, (8.25 + 2 * FITTED_BITS) / 3])
        predict = predict_node_traffic if layout == "node" else predict_world_traffic
        adapter = predict([(16, 128)], Topology(2, 2))
        for _, traffic in results.values():
            assert traffic.weight_bytes + traffic.gradient_bytes == adapter.total_bytes


def gather_without_hpz():
    config = {"frozen": "nf4", "hpz": False, "weights": "int4"}
    model, optimizer = prepared(Recipe(Wide, layout="world", config=config))
    seen, layer = [], model.blocks[2]
    layer.register_forward_pre_hook(lambda *_: seen.append(layer.weight.clone()))
    loss_at(model, Place(0, 0, 0))
    optimizer.step()
    return seen[0], optimizer.traffic.weight_bytes


def test_codes_cross_as_they_are_and_are_never_quantized_twice():
    torch.manual_seed(0)
    zpp_quant.quantize_frozen(layer := Wide().blocks[2], "nf4")
    expected = layer.bfloat16().weight.clone()
    for weight, sent in ranks.run(2, 2, gather_without_hpz):
        assert torch.equal(weight, expected)
        adapter = predict_world_traffic([(16, 128)], Topology(2, 2), weight_bits=4).weight_bytes
        assert 8 * (sent - adapter) == (8.25 * 256 + FITTED_BITS * 4 * 128) * 128 / 2


def freeze_more(model):
    for module in (model.stem, model.blocks[0].adapter[1], model.blocks[2]):
        module.requires_grad_(False)


def freeze_later(layout, stage):
    model, optimizer = prepared(recipe_for(Adapted, layout, stage=stage))
    take_step(model, optimizer, 0)
    take_step(model, optimizer, 1)
    before = optimizer.traffic
    optimizer.backward(loss_at(model, Place(9, 0, 0)))
    with pytest.raises(ValueError, match="there are gradients"):
        quantize_frozen(model, optimizer)
    optimizer.zero_grad()
    loss_at(model, Place(9, 0, 0))  # which leaves the stem gathered
    freeze_more(model)
    names = quantize_frozen(model, optimizer)
    codes = model.stem.weight_codes
    assert quantize_frozen(model, optimizer) == []
    assert model.stem.weight_codes is codes
    for step in (2, 3):
        take_step(model, optimizer, step)
    assert optimizer.traffic.total_bytes < 0.6 * before.total_bytes
    model.blocks[1].norm.requires_grad_(dist.get_rank() == 0)
    with pytest.raises(ValueError, match="was unfrozen"):
        quantize_frozen(model, optimizer)
    return names, full_state_dict(model)


@each_way
def test_weights_frozen_later_become_codes_and_the_rest_trains_on(layout, stage):
    names, state = ranks.run(2, 2, freeze_later, layout, stage)[0]
    torch.manual_seed(0)
    plain = Adapted()
    round_frozen(plain, "int8")
    optimizer = sgd(plain)
    plain_steps(plain, optimizer, (0, 1), 4)
    freeze_more(plain)
    assert len(names) == 4
    for name in names:  # A code near a boundary may round either way, so take ours.
        weight = plain.get_parameter(name)
        assert 0 < (state[name] - weight).abs().max() <= weight.abs().max() / 250
        weight.copy_(state[name])
    plain_steps(plain, optimizer, (2, 3), 4)
    assert_close(state, plain.state_dict(), rtol=1e-5, atol=1e-5)


def quantize_before_prepare():
    torch.manual_seed(0)
    model = Wide()
    zpp_quant.quantize_frozen(model, "int4", block_size=32)
    expected = model.blocks[0].weight.bfloat16()
    model, optimizer = prepare(model, sgd(model), Config(frozen="int8"))
    take_step(model, optimizer, 0)
    assert isinstance(model.blocks[0].weight_codes, DTensor)
    with pytest.raises(RuntimeError, match="is sharded"):
        model.blocks[0].weight.sum()
    with pytest.raises(TypeError, match="full_state_dict"):
        zpp_quant.dequantize_frozen(model)
    adapters, state = (full_state_dict(model, include_frozen=flag) for flag in (False, True))
    if dist.get_rank() == 0:
        assert list(adapters) == ["adapter.weight"]
        assert torch.equal(state["blocks.0.weight"], expected)


def test_layers_quantized_before_prepare_are_sharded_as_they_are():
    ranks.run(2, 2, quantize_before_prepare)
