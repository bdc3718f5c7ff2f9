"""States in format 1, written out. Every later release must load them, so never change them."""

import torch
import torch.distributed as dist
from torch import nn, optim

import ranks
from zpp_optim import MixedPrecisionOptimizer

# For each rank, the ranges that it holds of parameters with 6 and 3 elements.
RANGES = {
    1: [[[[0, 6]], [[0, 3]]]],
    2: [[[[1, 3], [5, 6]], [[0, 2]]], [[[0, 1], [3, 5]], [[2, 3]]]],
}


def format_1(size, rank):
    ranges = RANGES[size][rank]
    masters = [torch.cat([torch.arange(*each) for each in own]).float() for own in ranges]
    masters[0] = masters[0].view(2, 3) if size == 1 else masters[0]
    group = {"lr": 0.5, "momentum": 0.5, "dampening": 0, "weight_decay": 0, "nesterov": False}
    group |= {"maximize": False, "foreach": None, "differentiable": False, "fused": True}
    return {
        "zpp_format": 1,
        "state": {at: {"momentum_buffer": 2 * master} for at, master in enumerate(masters)},
        "param_groups": [group | {"params": [0, 1]}],
        "masters": masters,
        "layout": {"optimizer": "SGD", "group_sizes": [2], "shapes": [[2, 3], [3]]}
        | {"ranks": size, "rank": rank, "ranges": ranges},
        "loss_scaler": {"scale": 8.0, "clean_steps": 1000, "hysteresis_left": 1},
        "applied_steps": 1000,
    }


def load_and_step():
    size = dist.get_world_size()
    weights = nn.ParameterList([torch.zeros(2, 3), torch.zeros(3)]).to(ranks.device()).half()
    inner = optim.SGD(weights, momentum=0.9)
    optimizer = MixedPrecisionOptimizer(inner, stage=size - 1, bucket_elements=4)
    optimizer.load_state_dict(format_1(size, dist.get_rank()))
    optimizer.backward(0 * sum(weight.sum() for weight in weights))
    optimizer.step()
    return [weight.tolist() for weight in weights], optimizer.loss_scale


def test_format_1_loads_whole_and_sharded():
    expected = [[[0, 0.5, 1], [1.5, 2, 2.5]], [0, 0.5, 1]], 16
    for size in RANGES:
        assert ranks.run(1, size, load_and_step) == [expected] * size
