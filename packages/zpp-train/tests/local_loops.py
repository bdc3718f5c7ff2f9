"""Local steps, run by zpp on every rank and by plain PyTorch in one process."""

import copy
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

import models
from loops import EXACT, Recipe, adamw, loss_at, prepared, weights
from models import Place
from zpp_core import Topology

OUTER_LR, OUTER_MOMENTUM = 0.9, 0.5
HIDDEN = ("up.weight", "down.weight", "stem.weight")


@dataclass(frozen=True)
class LocalRecipe:
    """`overflows` has pairs of a step and a rank whose loss is then infinite.

    `samples` has the batch size that each node declares.
    """

    model: type = models.Tied
    optimizer: object = adamw
    local_steps: int = 8
    steps: int = 14
    micro_batches: int = 1
    overflows: tuple = ()
    synchronize_after: tuple = ()
    samples: tuple = ()
    config: dict = field(default_factory=lambda: EXACT)


def start(recipe):
    outer = {"outer_lr": OUTER_LR, "outer_momentum": OUTER_MOMENTUM}
    config = {"local_steps": recipe.local_steps} | outer | recipe.config
    model, optimizer = prepared(
        Recipe(recipe.model, recipe.optimizer, micro_batches=recipe.micro_batches, config=config)
    )
    optimizer.tie_scheduler(scheduler := torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95))
    if recipe.samples:
        optimizer.set_batch_size(recipe.samples[optimizer._prepared.groups.topology.node])
    return model, optimizer, scheduler


def loss_of(recipe, model, place):
    overflows = (place.step, place.rank) in recipe.overflows
    return loss_at(model, place) * (torch.inf if overflows else 1)


def train(recipe, model, optimizer, steps):
    losses = []
    for step in steps:
        for micro_batch in range(recipe.micro_batches):
            loss = loss_of(recipe, model, Place(step, micro_batch, dist.get_rank()))
            optimizer.backward(loss)
            losses.append(loss.item())
        optimizer.step()
        if step in recipe.synchronize_after:
            optimizer.synchronize()
    return losses


def with_zpp(recipe):
    """The losses, and the weights before and after a last `synchronize`."""
    model, optimizer, _ = start(recipe)
    losses, before = train(recipe, model, optimizer, range(recipe.steps)), weights(model)
    optimizer.synchronize()
    return losses, before, weights(model)


def each_with_zpp(recipes):
    return [with_zpp(recipe) for recipe in recipes]


def timetable(recipe):
    """By name, the offsets of the elements that this rank has; and the steps of both legs."""
    _, optimizer, _ = start(recipe)
    fragments, offsets = optimizer._prepared.outer.fragments, {}
    for entry in optimizer._prepared.entries():
        offsets[entry.name] = torch.zeros(entry.parameter.numel(), dtype=torch.int64)
        for bucket, offset in zip(fragments.buckets, fragments.offsets, strict=True):
            for piece in (piece for piece in bucket.pieces if piece.tensor == entry.index):
                offsets[entry.name][fragments.shards[entry.index]][piece.in_shard] = offset
    return offsets, 2 * fragments.leg


def evened_out(matrix):
    """Five Newton-Schulz steps are one polynomial of each singular value."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    norm = values.norm()
    values = values / norm
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * (values * norm / values.norm()) @ right).float() if norm else matrix


def with_plain_torch(recipe, nodes, size, timetables, is_evened):
    """What each rank should see. `is_evened` takes a parameter's name."""
    topology = Topology.of(size) if isinstance(size, tuple) else Topology(nodes, size)
    sizes, batches = topology.sizes, recipe.samples or [1] * nodes
    samples = [ranks * batch for ranks, batch in zip(sizes, batches, strict=True)]

    def mean_of(by_node):
        return sum(n * each for n, each in zip(samples, by_node, strict=True)) / sum(samples)

    torch.manual_seed(0)
    first, delay = recipe.model(), timetables[0][1]
    copies = [copy.deepcopy(first) for _ in range(nodes)]
    inner = [each if isinstance(each, list) else [each] for each in map(recipe.optimizer, copies)]
    anchor = {name: p.detach().clone() for name, p in first.named_parameters() if p.requires_grad}
    momentum = {name: torch.zeros_like(values) for name, values in anchor.items()}
    offsets = {
        n: sum(own[n] for own, _ in timetables[: sizes[0]]).view_as(anchor[n]) for n in anchor
    }
    losses, due = [[] for _ in range(sum(sizes))], []

    def add(until):
        while due and due[0][0] <= until:
            _, parameter, values = due.pop(0)
            parameter.data += values

    def synchronize():
        add(until=torch.inf)
        for name in anchor:
            anchor[name] = mean_of(model.get_parameter(name).data for model in copies)
            for model in copies:
                model.get_parameter(name).data.copy_(anchor[name])

    for step in range(recipe.steps):
        for node, (model, optimizers) in enumerate(zip(copies, inner, strict=True)):
            for rank in topology.ranks_of(node):
                for micro_batch in range(recipe.micro_batches):
                    loss = loss_of(recipe, model, Place(step, micro_batch, rank))
                    (loss / sizes[node]).backward()
                    losses[rank].append(loss.item())
            is_finite = nn.utils.clip_grad_norm_(model.parameters(), 0.5).isfinite()
            for optimizer in optimizers if is_finite else ():
                optimizer.step()
                for group in optimizer.param_groups:
                    group["lr"] *= 0.95
            model.zero_grad()
        for name in anchor:
            leaves = offsets[name] == step % recipe.local_steps + 1
            own = [model.get_parameter(name) for model in copies]
            changes = [anchor[name] - parameter.data for parameter in own]
            mean = mean_of(map(evened_out, changes) if is_evened(name) else changes)
            momentum[name] = (OUTER_MOMENTUM * momentum[name] + mean).where(leaves, momentum[name])
            anchor[name] -= OUTER_LR * (mean + OUTER_MOMENTUM * momentum[name]) * leaves
            due += [(step + delay, p, (anchor[name] - p.data) * leaves) for p in own]
        add(until=step)
        if step in recipe.synchronize_after:
            synchronize()
    before = [weights(model) for model in copies]
    synchronize()
    last = weights(copies[0])
    return [(own, before[topology.node_of(rank)], last) for rank, own in enumerate(losses)]
