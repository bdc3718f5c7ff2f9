"""Loud features, unused rows and large weights train as they do exactly, on every way across."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import ranks
from zpp_comm import register_fsdp_collectives
from zpp_quant import register_ddp_hook
from zpp_train import Config, full_state_dict, prepare

WAYS = ["node", "world", "ddp", "plug-in", "plug-in by columns"]


def adamw(model, lr):
    return torch.optim.AdamW(model.parameters(), lr, weight_decay=0)


def mesh():
    return init_device_mesh(ranks.device().type, (dist.get_world_size(),))


def trained(way, model, lr, losses, format):
    """The weight of the model's one layer, after a step on each of `losses(model)`."""
    if way in ("node", "world"):
        config = Config(layout=way, precision="fp32", gradients=format)
        model, optimizer = prepare(model, adamw(model, lr), config)
        for loss in losses(model):
            optimizer.backward(loss)
            optimizer.step()
        return full_state_dict(model, optimizer).get("0.weight")
    if way == "ddp":
        register_ddp_hook(caller := DistributedDataParallel(model.to(ranks.device())), format)
    else:
        placement = Shard(way != "plug-in")
        caller = fully_shard(model, mesh=mesh(), shard_placement_fn=lambda _: placement)
        register_fsdp_collectives(model, gradients=format)
    optimizer = adamw(model, lr)
    for loss in losses(caller):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model[0].weight.detach() if way == "ddp" else model[0].weight.full_tensor().detach()


def fit_beside_a_loud_feature(way, format):
    """The two nodes pull each weight to -0.1 and to 0.1."""
    model = nn.Sequential(nn.Linear(128, 8, bias=False))
    nn.init.zeros_(model[0].weight)
    torch.manual_seed(dist.get_rank())
    target, sizes = torch.full((8, 128), 0.2 * dist.get_rank() - 0.1), torch.ones(128)
    target[:, 0], sizes[0] = 0, 1000

    def losses(model):
        for x in torch.randn(60, 256, 128) * sizes:
            yield (model(x.to(ranks.device())).cpu() - x @ target.T).square().mean()

    return trained(way, model, 3e-3, losses, format)


@pytest.mark.parametrize(
    ("way", "format"), [*((way, "int4") for way in WAYS), ("node", "rot2"), ("node", "rot1")]
)
def test_weights_beside_a_loud_feature_fit_the_data_of_both_nodes(way, format):
    weight = ranks.run(2, 1, fit_beside_a_loud_feature, way, format)[0]
    assert weight[:, 1:].mean(1).abs().max() < 0.01


def error_of_a_gathered_layer(way):
    """The weights of the loud features are as much smaller, as they are after training."""
    torch.manual_seed(0)
    model, sizes = nn.Sequential(nn.Linear(128, 64, bias=False)), (3 * torch.randn(128)).exp()
    model[0].weight.data /= sizes
    exact = model(x := torch.randn(32, 128) * sizes)
    if way == "world":
        prepare(model, adamw(model, 0), Config(layout="world", precision="fp32"))
    else:
        fully_shard(model, mesh=mesh())
        register_fsdp_collectives(model)
    with torch.no_grad():
        return float((model(x.to(ranks.device())).cpu() - exact).norm() / exact.norm())


@pytest.mark.parametrize("way", ["world", "plug-in"])
def test_the_small_weights_of_loud_features_are_gathered_as_precisely_as_the_rest(way):
    assert 0.001 < ranks.run(2, 2, error_of_a_gathered_layer, way)[0] < 0.01


def embedding(width):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(126, width))
    nn.init.normal_(model[0].weight, std=0.02)
    return model


def losses_of_even_rows(model):
    torch.manual_seed(dist.get_rank())
    batches = torch.randint(63, (8, 16)).to(ranks.device())
    return (model(2 * rows).float().sub(0.1).square().mean() for rows in batches)


def fit_even_rows(way, width, format):
    return trained(way, embedding(width), 1e-3, losses_of_even_rows, format)


@pytest.mark.parametrize(
    ("way", "width", "format"), [*((way, 52, "int4") for way in WAYS), ("node", 576, "rot2")]
)
def test_rows_that_got_no_gradient_do_not_move(way, width, format):
    moved = ranks.run(2, 2, fit_even_rows, way, width, format)[0] != embedding(width)[0].weight
    assert moved[::2].all()
    assert not moved[1::2].any()


def copy_after_fitting_even_rows(format):
    model = embedding(50)
    model, optimizer = prepare(model, adamw(model, 1e-3), Config(weights=format, gradients=format))
    for loss in losses_of_even_rows(model):
        optimizer.backward(loss)
        optimizer.step()
    return full_state_dict(model).get("0.weight")


@pytest.mark.parametrize("format", ["int4", "rot2", "rot1"])
def test_such_rows_do_not_move_in_the_nodes_copy_either(format):
    copy = ranks.run(2, 2, copy_after_fitting_even_rows, format)[0]
    moved = copy != embedding(50)[0].weight.bfloat16()
    assert moved[::2].any(1).all()
    assert not moved[1::2].any()


def worst_gaps(format, shape, lr, large):
    """Between the copy and the masters in any step: among small weights, and among large ones."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(*shape, bias=False))
    # 20.0625 lies halfway between two values of bf16, so its copy jumps to and fro.
    nn.init.normal_(model[0].weight, std=0.02).data[::2, 5] = large
    is_large = model[0].weight.detach() > 1
    model, optimizer = prepare(model, adamw(model, lr), Config(weights=format))
    gaps = []
    for _ in range(30):
        optimizer.backward(
            (model(torch.randn(64, shape[0])).cpu() * torch.randn(64, shape[1])).sum()
        )
        optimizer.step()
        masters, copy = (full_state_dict(model, *rest)["0.weight"] for rest in ([optimizer], []))
        gap = masters - copy.float()
        gaps.append([gap[~is_large].square().mean().sqrt(), (gap * is_large).abs().max()])
    return torch.tensor(gaps).amax(0).tolist()


@pytest.mark.parametrize("lr", [0, 1e-6, 1e-4])
@pytest.mark.parametrize("shape", [(128, 16), (50, 128)], ids=str)
@pytest.mark.parametrize("format", ["int4", "rot2", "rot1"])
def test_large_weights_leave_their_neighbours_as_close_to_their_masters(format, shape, lr):
    (small, large), (without, _) = (
        ranks.run(1, 1, worst_gaps, format, shape, lr, value)[0] for value in (20.0625, 0.02)
    )
    # int4 sends no neighbour in a step in which a large weight jumps, so they lag by a few steps.
    assert small < 1.2 * without + 2 * lr * (format == "int4")
    assert large < 0.13
