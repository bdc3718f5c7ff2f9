"""One training recipe, run by zpp on every rank and by plain PyTorch in one process."""

import resource
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import ranks
from models import Place, batch
from zpp_train import Config
from zpp_train._base.sizes import Sizes
from zpp_train._runtime.prepare import prepare_with

EXACT = {"precision": "fp32", "weights": "exact", "gradients": "exact"}
SMALL = Sizes(bucket_elements=1024)
both_layouts = pytest.mark.parametrize("layout", ["node", "world"])
# Below stage 3 the layouts run the same code, and so do stages 1 and 2.
each_way = pytest.mark.parametrize(
    ("layout", "stage"), [("node", 3), ("world", 3), ("node", 2), ("node", 0)]
)


def adamw(model):
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1},
        {"params": []},
        {"params": [p for p in parameters if p.dim() <= 1], "lr": 0.02},
    ]
    # A large eps keeps Adam from magnifying rounding in gradients that are nearly zero.
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-4)


def muon_and_adamw(model):
    hidden = [p for p in model.blocks.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in hidden)]
    return [torch.optim.Muon(hidden, lr=0.02), torch.optim.AdamW(rest, lr=0.01, eps=1e-4)]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


@dataclass(frozen=True)
class Recipe:
    model: type
    optimizer: object = adamw
    steps: int = 4
    micro_batches: int = 2
    max_grad_norm: float | None = 0.5
    overlap: bool = True
    plain_backward: bool = False
    evaluate: bool = False
    layout: str = "node"
    config: dict = field(default_factory=lambda: EXACT)


def prepared(recipe):
    """Every rank starts from its own seed. Buckets are small, so tensors span them."""
    torch.manual_seed(dist.get_rank())
    model = recipe.model()
    config = Config(
        layout=recipe.layout,
        max_grad_norm=recipe.max_grad_norm,
        accumulation_steps=recipe.micro_batches if recipe.overlap else None,
        **recipe.config,
    )
    return prepare_with(model, recipe.optimizer(model), config, SMALL)


def loss_at(model, place):
    loss = model(batch(place, next(model.parameters()).device), place)
    return model.result if loss is None else loss


def weights(model):
    """Whole, and in one collective where `full_tensor` would take one for each parameter."""
    named = dict(model.named_parameters(remove_duplicate=False))
    shards = {name: p for name, p in named.items() if isinstance(p, DTensor)}
    if shards:
        group = next(iter(shards.values())).device_mesh.get_group()
        with torch.no_grad():
            mine = {
                name: p.to_local().cpu().reshape(-1).view(torch.uint8) for name, p in shards.items()
            }
        parts = [None] * group.size()
        dist.all_gather_object(parts, {name: data.numpy() for name, data in mine.items()}, group)
        for name, p in shards.items():
            data = torch.from_numpy(np.concatenate([part[name] for part in parts]))
            named[name] = data.view(p.dtype).view(p.shape)
    return {name: p.detach().cpu().clone() for name, p in named.items()}


def take_step(model, optimizer, step, micro_batches=1):
    for micro_batch in range(micro_batches):
        optimizer.backward(loss_at(model, Place(step, micro_batch, dist.get_rank())))
    optimizer.step()


def with_zpp(recipe, after_prepare=lambda: None):
    model, optimizer = prepared(recipe)
    after_prepare()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    history = []
    for step in range(recipe.steps):
        losses = []
        for micro_batch in range(recipe.micro_batches):
            place = Place(step, micro_batch, dist.get_rank())
            if recipe.evaluate:
                with torch.inference_mode():
                    loss_at(model, place)
            loss = loss_at(model, place)
            loss.backward() if recipe.plain_backward else optimizer.backward(loss)
            losses.append(loss.item())
        if recipe.evaluate:
            loss_at(model, place)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        history.append({"losses": losses, "norm": optimizer.grad_norm, "weights": weights(model)})
    return history


def each_with_zpp(recipes):
    return [with_zpp(recipe) for recipe in recipes]


def with_plain_torch(recipe, world_size):
    """What each rank should see."""
    torch.manual_seed(0)
    model = recipe.model()
    built = recipe.optimizer(model)
    optimizers = built if isinstance(built, list) else [built]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    histories = [[] for _ in range(world_size)]
    for step in range(recipe.steps):
        losses = [[] for _ in range(world_size)]
        for rank in range(world_size):
            for micro_batch in range(recipe.micro_batches):
                loss = loss_at(model, Place(step, micro_batch, rank))
                (loss / world_size).backward()
                losses[rank].append(loss.item())
        limit = recipe.max_grad_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit).item()
        for each in (*optimizers, *schedulers):
            each.step()
        model.zero_grad()
        for history, own in zip(histories, losses, strict=True):
            history.append({"losses": own, "norm": norm, "weights": weights(model)})
    return histories


def assert_equals_one_process(nodes, ranks_per_node, recipe, **options):
    actual = ranks.run(nodes, ranks_per_node, with_zpp, recipe, **options)
    expected = with_plain_torch(recipe, nodes * ranks_per_node)
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    return actual


def assert_each_equals_one_process(nodes, ranks_per_node, recipe, settings):
    """`settings` are pairs of a layout and a stage."""
    recipes = {
        f"{layout}, stage {stage}": replace(
            recipe, layout=layout, config=recipe.config | {"stage": stage}
        )
        for layout, stage in settings
    }
    by_rank = ranks.run(nodes, ranks_per_node, each_with_zpp, list(recipes.values()))
    actual = dict(zip(recipes, zip(*by_rank, strict=True), strict=True))
    expected = with_plain_torch(recipe, nodes * ranks_per_node)
    assert_close(actual, dict.fromkeys(recipes, expected), rtol=1e-5, atol=1e-5)


@contextmanager
def full_disk_on_the_last_rank():
    """To a writer, a limit on the size of its files is a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    is_last = dist.get_rank() == dist.get_world_size() - 1
    # An import meanwhile would leave its bytecode cut short, for every later process.
    with mock.patch("sys.dont_write_bytecode", True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]) if is_last else limits)
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
