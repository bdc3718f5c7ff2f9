"""The default path: bf16 weights, int4 differences and rotated int4 gradients."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import models
import ranks
from loops import (
    Recipe,
    both_layouts,
    loss_at,
    prepared,
    sgd,
    take_step,
    weights,
    with_plain_torch,
    with_zpp,
)
from models import Place
from zpp_train import Config


@pytest.mark.parametrize(
    ("nodes", "model", "config"),
    [
        (2, models.Plain, {}),
        (3, models.Plain, {}),
        (2, models.Plain, {"precision": "fp32"}),
        (2, models.Plain, {"weights": "int8", "gradients": "exact"}),
        (2, models.Plain, {"weights": "exact", "gradients": "int8"}),
        (2, models.Plain, {"weights": "rot2", "gradients": "rot3"}),
        (2, models.RandomRoutes, {}),
        (2, models.PartlyFrozen, {}),
        (2, models.Convolutional, {}),
        (2, models.TinyParameters, {}),
    ],
)
def test_all_ranks_hold_identical_weights_and_follow_the_exact_loss(nodes, model, config):
    recipe = Recipe(model, sgd, steps=8, config=config)
    histories = ranks.run(nodes, 2, with_zpp, recipe)
    for history in histories:
        for step, first in zip(history, histories[0], strict=True):
            assert_close(step["weights"], first["weights"], rtol=0, atol=0)
            assert step["norm"] == first["norm"]
    expected = with_plain_torch(recipe, 2 * nodes)
    actual, exact = ([step["losses"] for step in run[0]] for run in (histories, expected))
    assert_close(actual, exact, rtol=0.03, atol=0.01)


def test_the_rot_formats_are_refused_in_the_world_layout():
    with pytest.raises(ValueError, match="gradients is 'rot2', which only layout='node'"):
        Config(layout="world", gradients="rot2")


def buckets_sent_during_backward():
    model, optimizer = prepared(Recipe(models.Plain, config={}))
    take_step(model, optimizer, 0, micro_batches=2)
    in_flight, counts = optimizer._runtime.layout.exchange._reduction._in_flight, []
    for micro_batch in range(2):
        optimizer.backward(loss_at(model, Place(1, micro_batch, 0)))
        counts.append(len(in_flight))
    optimizer.step()
    return counts


def test_gradients_leave_during_the_last_backward_and_no_earlier():
    for first, last in ranks.run(2, 2, buckets_sent_during_backward):
        assert first == 0 < last


class SevenRows(torch.nn.Linear):
    columns = 5

    def __init__(self):
        super().__init__(self.columns, 7)

    def forward(self, x, place):
        return models.error(super().forward(x.flatten(1)[:, : self.columns]))


class SevenQuantizedRows(SevenRows):
    columns = 147  # the fewest at which the matrix is no longer a small tensor


def unit_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1)


@pytest.mark.parametrize(("model", "bound"), [(SevenRows, 0), (SevenQuantizedRows, 0.14)])
@both_layouts
def test_a_tiny_layer_on_3x2_gets_the_mean_gradient_over_all_ranks(model, bound, layout):
    config = {"precision": "fp32", "weights": "exact"}
    recipe = Recipe(model, unit_sgd, steps=1, max_grad_norm=None, layout=layout, config=config)
    torch.manual_seed(0)
    start = model().weight.detach()
    actual, exact = (
        start - run[0][0]["weights"]["weight"]
        for run in (ranks.run(3, 2, with_zpp, recipe), with_plain_torch(recipe, 6))
    )
    assert bound / 20 <= (actual - exact).norm() / exact.norm() < bound + 1e-5


def traffic_of(micro_batches):
    model, optimizer = prepared(Recipe(models.Plain, micro_batches=micro_batches, config={}))
    for step in range(2):
        take_step(model, optimizer, step, micro_batches)
    return optimizer.traffic


def test_four_micro_batches_send_the_bytes_of_one():
    one, four = (ranks.run(2, 2, traffic_of, count) for count in (1, 4))
    assert one == four
    assert one[0].gradient_bytes > 0


def train_around_an_overflow(value, layout):
    model, optimizer = prepared(Recipe(models.Plain, micro_batches=1, layout=layout, config={}))

    def state():
        masters = [group["params"] for group in optimizer.param_groups]
        return copy.deepcopy((weights(model), masters, list(optimizer.state.values())))

    def poison(gradient):
        gradient = gradient.clone()
        gradient[0, 0] = value
        return gradient

    take_step(model, optimizer, 0)
    if value is not None:
        before, loss = state(), loss_at(model, Place(5, 0, 0))
        if dist.get_rank() == 3:
            handle = model.stem.weight.register_hook(poison)
        optimizer.backward(loss)
        optimizer.step()
        assert (optimizer.step_applied, optimizer.grad_norm) == (False, math.inf)
        assert_close(state(), before, rtol=0, atol=0)
        if dist.get_rank() == 3:
            handle.remove()
    take_step(model, optimizer, 1)
    assert optimizer.step_applied
    return state()


@pytest.mark.parametrize("value", [math.inf, math.nan])
@both_layouts
def test_one_bad_element_on_one_rank_skips_the_step_everywhere_and_leaves_no_trace(value, layout):
    actual, expected = (ranks.run(2, 2, train_around_an_overflow, v, layout) for v in (value, None))
    assert_close(actual, expected, rtol=0, atol=0)


def unused_weights_and_masters():
    model, optimizer = prepared(Recipe(models.BlockNeverUsed, config={}))
    before = weights(model)
    for step in range(3):
        take_step(model, optimizer, step)
    changed = {name for name, now in weights(model).items() if not torch.equal(now, before[name])}
    assert changed == {name for name in before if not name.startswith("blocks.1.")}
    masters = [master for group in optimizer.param_groups for master in group["params"]]
    assert {master.dtype for master in masters} == {torch.float32}
    assert any((master != master.bfloat16()).any() for master in masters)
    return sum(map(len, masters))


def test_masters_are_fp32_shared_out_over_all_ranks_and_unused_weights_stay():
    shares = ranks.run(2, 2, unused_weights_and_masters)
    assert sum(shares) == sum(parameter.numel() for parameter in models.Plain().parameters())
    assert max(shares) < 0.3 * sum(shares)
