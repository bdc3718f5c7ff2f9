import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from zpp_optim import MixedPrecisionOptimizer


class Subclass(optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(2)
        return super().step(closure)


class SignDescent(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad.sign(), alpha=group["lr"])


class TrustRatio(optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.mul_(parameter.norm() / parameter.grad.norm())
        return super().step(closure)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))


def loss_of(model, step=1):
    """The second layer is first used in step 1."""
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(step))
    return (model if step else model[0])(x.to(model[0].weight.dtype)).square().mean()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(
            (getattr(optim, name), {})
            for name in "Adadelta Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
        ),
        (optim.Adagrad, {"initial_accumulator_value": 0.3}),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
        (Subclass, {"momentum": 0.9}),
        (SignDescent, {}),
    ],
)
def test_elementwise_optimizers_follow_plain_torch(kind, options):
    model, expected = small_model(), small_model()
    plain = kind(expected.parameters(), lr=0.01, **options)
    inner = kind(model.parameters(), lr=0.01, **options)
    optimizer = MixedPrecisionOptimizer(inner, max_grad_norm=0.5)
    for step in range(4):
        optimizer.backward(loss_of(model, step))
        optimizer.step()
        loss_of(expected, step).backward()
        norm = nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        plain.step()
        plain.zero_grad()
        assert optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.Adafactor, optim.Muon, TrustRatio])
def test_other_optimizers_are_refused_by_name_and_left_alone(kind):
    weight = nn.Parameter(torch.ones(4, 4))
    inner = kind([weight], lr=0.0 if kind is TrustRatio else 0.1)
    with pytest.raises(TypeError, match=f"{kind.__name__} is not an elementwise"):
        MixedPrecisionOptimizer(inner)
    assert inner.param_groups[0]["params"][0] is weight


@pytest.mark.parametrize(("options", "fused"), [({}, True), ({"fused": False}, False)])
def test_adam_is_fused_unless_the_user_chose(options, fused):
    model = small_model()
    optimizer = MixedPrecisionOptimizer(optim.AdamW(model.parameters(), **options))
    optimizer.step(lambda: optimizer.backward(loss_of(model)))
    assert optimizer.param_groups[0]["fused"] is fused


def test_masters_keep_updates_that_bf16_would_lose():
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = MixedPrecisionOptimizer(optim.SGD([weight], lr=2**-12))
    for _ in range(256):
        optimizer.backward(weight.sum())
        optimizer.step()
    assert weight.tolist() == [1 - 2**-4] * 3


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_non_finite_gradient_skips_the_step_and_says_so(value, caplog):
    model = small_model()
    optimizer = MixedPrecisionOptimizer(optim.AdamW(model.parameters()))
    assert optimizer.grad_norm is None
    optimizer.step(lambda: optimizer.backward(loss_of(model)))
    before = copy.deepcopy((model.state_dict(), list(optimizer.state.values())))
    optimizer.backward(loss_of(model))
    model[0].weight.grad[0, 0] = value
    optimizer.step()
    assert (optimizer.step_applied, optimizer.grad_norm) == (False, math.inf)
    assert_close((model.state_dict(), list(optimizer.state.values())), before, rtol=0, atol=0)
    assert "skipped a step" in caplog.text
    optimizer.step(lambda: optimizer.backward(loss_of(model)))
    assert optimizer.step_applied


@pytest.mark.parametrize("size", [0.0, 1e30])
def test_zero_and_huge_gradients_are_clipped_without_nan(size):
    weight = nn.Parameter(torch.zeros(4))
    optimizer = MixedPrecisionOptimizer(optim.SGD([weight], lr=1), max_grad_norm=1)
    optimizer.backward(size * weight.sum())
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(2 * size)
    assert weight.tolist() == pytest.approx([-0.5 if size else 0] * 4)


def test_misuse_raises_instead_of_doing_nothing():
    model = small_model()
    model[1].requires_grad_(False)
    inner = optim.AdamW(model.parameters())
    with pytest.raises(ValueError, match="max_grad_norm is 0"):
        MixedPrecisionOptimizer(inner, max_grad_norm=0)
    optimizer = MixedPrecisionOptimizer(inner)
    with pytest.raises(RuntimeError, match="the optimizer that zpp returned"):
        inner.step()
    for again in (inner, optimizer):
        with pytest.raises(ValueError, match="already works on master weights"):
            MixedPrecisionOptimizer(again)
    with pytest.raises(NotImplementedError, match="cannot save"):
        optimizer.state_dict()
    with pytest.raises(NotImplementedError, match="add all parameter groups"):
        optimizer.add_param_group({"params": []})
    optimizer.backward(loss_of(model.requires_grad_(True)))
    with pytest.raises(RuntimeError, match="was frozen"):
        optimizer.step()


def test_an_optimizer_that_has_stepped_is_refused():
    model = small_model()
    inner = optim.SGD(model.parameters(), momentum=0.9)
    inner.step(lambda: loss_of(model).backward())
    with pytest.raises(ValueError, match="state from earlier steps"):
        MixedPrecisionOptimizer(inner)
