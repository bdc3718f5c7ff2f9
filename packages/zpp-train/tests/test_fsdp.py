"""Stage 3 and FSDP2: what zpp relies on, and what happens where that does not hold."""

import ast
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fsdp_state
from torch.testing import assert_close

import models
import ranks
from loops import EXACT, Recipe, each_way, loss_at, prepared, sgd, take_step, weights
from models import Place
from zpp_train import Config, full_state_dict, prepare, quantize_frozen
from zpp_train._fsdp import internals, probe

Group, State = _fsdp_param_group.FSDPParamGroup, _fsdp_state.FSDPState


def nothing(*args, **kwargs):
    pass


def hidden_from_zpp(owner, name):
    """As if torch had renamed it."""

    def get(self, asked):
        if asked == name and inspect.currentframe().f_back.f_globals is vars(internals):
            raise AttributeError(name)
        return object.__getattribute__(self, asked)

    return owner, "__getattribute__", get


def gathering_in_reverse():
    gather = _fsdp_param_group.foreach_all_gather
    return _fsdp_param_group, "foreach_all_gather", lambda own, *rest: gather(own[::-1], *rest)


PRIVATE_NAMES = {
    "_get_fsdp_state": FSDPModule,
    "_fsdp_param_group": State,
    "_pre_backward": State,
    "_root_post_backward_final_callback": State,
    "lazy_init": Group,
    "post_backward": Group,
    "fsdp_params": Group,
    "_post_load_hook_handle": _fsdp_param_group.FSDPParam,
}
CHANGES = {
    "padded shards end to end": gathering_in_reverse,
    "did not free a unit after its forward": lambda: (Group, "reshard", nothing),
    "did not gather a unit for its backward": lambda: (Group, "pre_backward", nothing),
    "did not free a unit that backward had left": lambda: (Group, "post_backward", nothing),
}


def test_the_private_names_are_these():
    found = ast.walk(ast.parse(inspect.getsource(internals)))
    used = {node.attr for node in found if isinstance(node, ast.Attribute)}
    assert used - {"remove", "reset_iter_state"} == set(PRIVATE_NAMES)


def prepare_on_another_torch(change):
    ranks.patch(probe, "_passed", set())
    if change in CHANGES:
        ranks.patch(*CHANGES[change]())
    else:
        ranks.patch(*hidden_from_zpp(PRIVATE_NAMES[change], change))
    if change == "_root_post_backward_final_callback":  # It is only for torches without this.
        ranks.patch(FSDPModule, *hidden_from_zpp(FSDPModule, "reset_iter_state")[1:])
    model = models.Plain()
    before = weights(model)
    with pytest.raises(RuntimeError, match=rf"does not work as zpp expects .*{change}.*stage=2"):
        prepare(model, sgd(model))
    assert_close(weights(model), before, rtol=0, atol=0)
    take_step(*prepare(model, sgd(model), Config(stage=2)), 0)


@pytest.mark.parametrize("change", [*PRIVATE_NAMES, *CHANGES])
def test_on_a_torch_that_differs_prepare_raises_before_anything_changes(change):
    ranks.run(1, 2, prepare_on_another_torch, change)


def replaced_methods():
    model, optimizer = prepared(Recipe(models.Plain))
    take_step(model, optimizer, 0)
    states = [m._get_fsdp_state() for m in model.modules() if isinstance(m, FSDPModule)]
    objects = [*states, *(state._fsdp_param_group for state in states)]
    return [n for each in objects for n in vars(each) if callable(getattr(type(each), n, None))]


def test_no_method_of_fsdp_is_replaced():
    assert ranks.run(1, 1, replaced_methods) == [[]]


class Failing(models.Plain):
    """It raises between two blocks, where FSDP2 has prefetched the next."""

    fails_in = None

    def call(self, block, x, place):
        if block is self.blocks[1] and self.fails_in == "forward":
            raise torch.OutOfMemoryError
        x = block(x)
        if block is self.blocks[1] and self.fails_in == "backward":
            x.register_hook(self.fail)
        return x * 1

    def fail(self, _):
        raise torch.OutOfMemoryError


def go_on_after_failures(layout, stage):
    recipe = Recipe(Failing, sgd, overlap=False, layout=layout, config=EXACT | {"stage": stage})
    (model, optimizer), (expected, reference) = prepared(recipe), prepared(recipe)
    for step, backward in enumerate((optimizer.backward, torch.Tensor.backward)):
        model.fails_in = "backward"
        with pytest.raises(torch.OutOfMemoryError):
            backward(loss_at(model, Place(9, 0, 0)))
        optimizer.zero_grad()
        model.fails_in = None
        optimizer.backward(loss_at(model, Place(step, 0, dist.get_rank())))
        model.fails_in = "forward"
        with pytest.raises(torch.OutOfMemoryError):
            loss_at(model, Place(9, 0, 0))
        optimizer.step()
        model.fails_in = None
        take_step(expected, reference, step)
        assert loss_at(model, Place(9, 0, 0)) == loss_at(expected, Place(9, 0, 0))


@each_way
def test_a_forward_or_backward_that_raised_leaves_no_stale_weights(layout, stage):
    ranks.run(2, 1 + (layout == "node"), go_on_after_failures, layout, stage)


def with_and_without_sync():
    results = []
    for syncs in (True, False):
        model, optimizer = prepared(Recipe(models.Plain))
        model.set_requires_gradient_sync(syncs)
        take_step(model, optimizer, 0, 2)
        results.append(weights(model))
    assert_close(*results, rtol=0, atol=0)


def test_switching_off_fsdps_own_reduction_changes_nothing():
    ranks.run(1, 2, with_and_without_sync)


def penalize_then_freeze():
    model, optimizer = prepared(Recipe(models.Plain, sgd, config=EXACT | {"frozen": "int8"}))
    loss_at(model, Place(0, 0, 0))
    norm = model.head.weight.norm().item()
    (model.head.weight.square().sum() / 2).backward()  # It passes through no unit's output.
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(norm)
    for block in model.blocks:
        block.up.requires_grad_(False)
    assert len(quantize_frozen(model, optimizer)) == 3
    before = full_state_dict(model, include_frozen=False)
    take_step(model, optimizer, 0)
    after = full_state_dict(model, include_frozen=False)
    assert [name for name in before if torch.equal(before[name], after[name])] == []


@pytest.mark.parametrize("size", [1, 2])
def test_a_penalty_alone_counts_and_after_freezing_all_other_weights_move(size):
    ranks.run(1, size, penalize_then_freeze)


class Unrolled(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        for _ in range(100_000):
            x = x.neg()
        return x.sum()


def free_a_long_graph():
    model = Unrolled(2, 2)
    model, optimizer = prepare(model, sgd(model), Config(precision="fp32"))
    loss = model(torch.ones(2))
    optimizer.backward(loss)
    del loss
    optimizer.step()
    return optimizer.grad_norm


def test_a_long_graph_can_be_freed_after_backward():
    assert ranks.run(1, 1, free_a_long_graph, fresh=True) == [pytest.approx(6**0.5)]
