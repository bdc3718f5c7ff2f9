import copy
import gc
import io
import math

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from zpp_optim import DynamicLossScaler, MixedPrecisionOptimizer, StaticLossScaler, check_optimizer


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


def small_model(dtype=torch.float32, bias=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6, bias), nn.Linear(6, 6, bias)).to(dtype)


def loss_of(model, step=1):
    """The second layer is first used in step 1."""
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(step))
    return (model if step else model[0])(x.to(model[0].weight.dtype)).float().square().mean()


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
        (optim.Adafactor, {}),
    ],
)
@pytest.mark.parametrize("scale", [1, 1024])
def test_optimizers_follow_plain_torch(kind, options, scale):
    model, expected = small_model(), small_model()
    plain = kind(expected.parameters(), lr=0.01, **options)
    inner = kind(model.parameters(), lr=0.01, **options)
    optimizer = MixedPrecisionOptimizer(
        inner, max_grad_norm=0.5, loss_scaler=StaticLossScaler(scale), bucket_elements=40
    )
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
def test_other_optimizers_cannot_be_sharded_and_are_left_alone(kind):
    weight = nn.Parameter(torch.ones(4, 4))
    inner = kind([weight], lr=0.0 if kind is TrustRatio else 0.1)
    with pytest.raises(TypeError, match=f"{kind.__name__} is not an elementwise"):
        check_optimizer(inner)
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
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_non_finite_gradient_skips_the_step_and_says_so(value, dtype, caplog):
    model = small_model(dtype)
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


@pytest.mark.parametrize("size", [0.0, 1e30, 3e38])
def test_zero_and_huge_gradients_are_clipped_without_nan(size):
    weight = nn.Parameter(torch.zeros(4))
    optimizer = MixedPrecisionOptimizer(optim.SGD([weight], lr=1), max_grad_norm=1)
    optimizer.backward(size * weight.sum())
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(2 * size)
    assert weight.tolist() == pytest.approx([-0.5 if size else 0] * 4, rel=1e-5)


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
    with pytest.raises(TypeError, match="use state_dict"):
        copy.deepcopy(optimizer)
    with pytest.raises(RuntimeError, match="count_zero_gradients=True"):
        _ = optimizer.zero_gradient_count
    optimizer.backward(loss_of(model.requires_grad_(True)))
    with pytest.raises(RuntimeError, match="was frozen"):
        optimizer.step()


def test_an_optimizer_that_has_stepped_is_refused():
    model = small_model()
    inner = optim.SGD(model.parameters(), momentum=0.9)
    inner.step(lambda: loss_of(model).backward())
    with pytest.raises(ValueError, match="state from earlier steps"):
        MixedPrecisionOptimizer(inner)


def half_job(kind=optim.AdamW, **options):
    model = small_model(torch.float16)
    options = {"loss_scaler": DynamicLossScaler(1024, window=2, hysteresis=1)} | options
    return model, MixedPrecisionOptimizer(kind(model.parameters(), lr=0.01), **options)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.backward(loss_of(model, step))
        optimizer.step()


def test_fp16_scales_by_default_and_so_keeps_small_gradients():
    weight = nn.Parameter(torch.zeros(4, dtype=torch.float16))
    optimizer = MixedPrecisionOptimizer(optim.SGD([weight], lr=2.0**30))
    optimizer.backward(weight.float().sum() * 2.0**-30)
    optimizer.step()
    assert (optimizer.loss_scale, optimizer.grad_norm) == (2**16, 2.0**-29)
    assert weight.tolist() == [-1] * 4


def test_a_loss_that_is_always_nan_leaves_the_weights_and_then_raises():
    model, optimizer = half_job(loss_scaler=DynamicLossScaler(4, min_scale=1))
    scales = []
    with pytest.raises(RuntimeError, match="even at the minimum loss scale, 1"):  # noqa: PT012
        for _ in range(10):
            scales.append(optimizer.loss_scale)
            optimizer.step(lambda: optimizer.backward(loss_of(model) * math.nan))
    assert scales == [4, 4, 2, 1]
    assert_close(model.state_dict(), small_model(torch.float16).state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chained", [False, True])
def test_a_tied_scheduler_keeps_the_first_rate_through_an_overflow(chained):
    model, optimizer = half_job()
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scheduler = optim.lr_scheduler.ChainedScheduler([scheduler]) if chained else scheduler
    optimizer.tie_scheduler(scheduler)
    optimizer.step(lambda: optimizer.backward(loss_of(model) * math.inf))
    assert scheduler.get_last_lr() == [0.01]
    train(model, optimizer, [1])
    assert scheduler.get_last_lr() == [0.005]
    scheduler.step()
    with pytest.raises(RuntimeError, match=r"remove scheduler\.step"):
        train(model, optimizer, [2])
    with pytest.raises(ValueError, match="a scheduler of this optimizer"):
        half_job()[1].tie_scheduler(scheduler)


def test_a_second_step_changes_nothing_and_says_so(caplog):
    (model, optimizer), (expected, reference) = half_job(), half_job()
    train(expected, reference, range(4))
    for step in range(4):
        train(model, optimizer, [step])
        optimizer.step()
        assert not optimizer.step_applied
    assert "call backward before each step" in caplog.text
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert optimizer.loss_scale == reference.loss_scale == 2048


@pytest.mark.parametrize("order", ["plain", "plain ours", "ours plain"])
def test_plain_backward_under_fp16_names_the_fix_and_changes_nothing(order):
    model, optimizer = half_job()
    for kind in order.split():
        loss_of(model).backward() if kind == "plain" else optimizer.backward(loss_of(model))
    with pytest.raises(RuntimeError, match=r"call optimizer\.backward\(loss\)"):
        optimizer.step()
    assert_close(model.state_dict(), small_model(torch.float16).state_dict(), rtol=0, atol=0)
    train(model, optimizer, [1])
    assert optimizer.step_applied


@pytest.mark.parametrize("discard", ["outer", "inner", "model", "model in place"])
def test_discarded_gradients_leave_no_trace(discard):
    model, (expected, reference) = small_model(torch.float16), half_job(optim.SGD)
    inner = optim.SGD(model.parameters(), lr=0.01)
    optimizer = MixedPrecisionOptimizer(inner, loss_scaler=StaticLossScaler(1024))
    loss_of(model, 5).backward()  # as another optimizer's loss does in a GAN
    owner = {"outer": optimizer, "inner": inner}.get(discard, model)
    owner.zero_grad(set_to_none=discard != "model in place")
    train(model, optimizer, [1])
    train(expected, reference, [1])
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_scaled_gradients_or_masters_names_the_fix(clip):
    model, optimizer = half_job()
    optimizer.backward(loss_of(model))
    for parameters in (model.parameters(), optimizer.param_groups[0]["params"]):
        with pytest.raises(RuntimeError, match="clip with max_grad_norm"):
            clip(parameters, 1)


@pytest.mark.parametrize(
    "clip",
    [
        lambda gradient: gradient.data.clamp_(-1, 1),
        lambda gradient: gradient.clamp(-1, 1),
        lambda gradient: torch.cat([gradient.detach().float().flatten()]).norm(),
    ],
)
def test_clipping_by_hand_names_the_fix_too(clip):
    model, optimizer = half_job()
    optimizer.backward(loss_of(model))
    with pytest.raises(RuntimeError, match="clip with max_grad_norm"):
        clip(model[0].weight.grad)
    assert (model[0].weight.grad.float() / optimizer.loss_scale).norm() < 10


def two_optimizers(*scalers):
    model = small_model()
    pairs = zip(model, scalers, strict=True)
    optimizers = [
        MixedPrecisionOptimizer(optim.SGD(m.parameters()), loss_scaler=s) for m, s in pairs
    ]
    optimizers[0].backward(loss_of(model))
    for optimizer in optimizers:
        optimizer.step()
    return [optimizer.grad_norm for optimizer in optimizers]


def test_optimizers_share_a_loss_only_with_equal_static_scales():
    static, dynamic = StaticLossScaler(64), DynamicLossScaler(64)
    assert two_optimizers(static, static) == two_optimizers(None, None)
    for scalers in ((dynamic, None), (static, None), (None, static), (dynamic, dynamic)):
        with pytest.raises(RuntimeError, match="equal StaticLossScalers"):
            two_optimizers(*scalers)


def test_fp16_outside_the_trained_parameters_is_scaled_or_warned_of(caplog):
    base, adapter = nn.Linear(2, 2).half().requires_grad_(False), nn.Parameter(torch.ones(2))
    assert MixedPrecisionOptimizer(optim.SGD([base.weight, adapter])).loss_scale == 2**16
    optimizer = MixedPrecisionOptimizer(optim.SGD([adapter]))
    for _ in range(2):
        optimizer.backward(base(adapter.half()).float().sum())
    assert caplog.text.count("partly in fp16 with no loss scale") == 1


def test_the_wrapped_optimizer_saves_and_loads_for_its_wrapper():
    model = small_model()
    optimizer = MixedPrecisionOptimizer(inner := optim.SGD(model.parameters()))
    inner.load_state_dict(saved := inner.state_dict())
    assert "masters" in saved
    assert inner.param_groups is optimizer.param_groups


def test_without_a_scale_plain_backward_and_clipping_work():
    model = small_model(torch.bfloat16)
    optimizer = MixedPrecisionOptimizer(optim.SGD(model.parameters()))
    loss_of(model).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.1
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(0.01, rel=0.02)


def test_several_losses_add_up_and_the_queries_describe_the_step():
    weight = nn.Parameter(torch.tensor([3, 4, 0], dtype=torch.float16))
    optimizer = MixedPrecisionOptimizer(
        optim.SGD([weight], lr=1), loss_scaler=StaticLossScaler(8), count_zero_gradients=True
    )
    assert (optimizer.weight_norm(), optimizer.zero_gradient_count) == (5, None)
    squares = weight.square()
    optimizer.backward(squares[0], retain_graph=True)
    optimizer.backward(squares[1])
    optimizer.step()
    assert (optimizer.grad_norm, optimizer.zero_gradient_count) == (10, 1)
    assert weight.tolist() == [-3, -4, 0]


def test_gradients_that_share_memory_are_unscaled_once():
    a, b, both = (nn.Parameter(torch.zeros(size, 1)) for size in (2, 2, 4))
    scaler = StaticLossScaler(1024)
    optimizer = MixedPrecisionOptimizer(optim.SGD([a, b, both], lr=1), loss_scaler=scaler)
    optimizer.backward((torch.cat([a, b]).view(-1) + both.view(-1)).dot(torch.ones(4)))
    assert b.grad.untyped_storage().data_ptr() == both.grad.untyped_storage().data_ptr()
    optimizer.step()
    assert torch.cat([a, b, both]).flatten().tolist() == [-1] * 8


def test_the_norm_of_a_long_tensor_is_accurate():
    weight = nn.Parameter(torch.zeros(3000, 1001).t())
    optimizer = MixedPrecisionOptimizer(optim.SGD([weight]))
    optimizer.step(lambda: optimizer.backward(weight.sum() * 0.75))
    assert optimizer.grad_norm == pytest.approx(0.75 * weight.numel() ** 0.5, rel=1e-12)


@pytest.mark.parametrize("kind", [optim.Muon, optim.Adafactor, TrustRatio, optim.LBFGS])
def test_optimizers_that_need_whole_parameters_follow_plain_torch_through_a_closure(kind):
    model, expected = small_model(bias=False), small_model(bias=False)
    options = {"max_iter": 3, "line_search_fn": "strong_wolfe"} if kind is optim.LBFGS else {}
    plain, inner = (kind(m.parameters(), lr=0.1, **options) for m in (expected, model))
    optimizer = MixedPrecisionOptimizer(inner, loss_scaler=StaticLossScaler(256))

    def closure(model, optimizer, backward):
        optimizer.zero_grad()
        backward(loss := loss_of(model))
        return loss

    for _ in range(3):
        if kind is TrustRatio:  # It reads the gradients before it calls the closure.
            closure(model, optimizer, optimizer.backward)
            closure(expected, plain, torch.Tensor.backward)
        loss = optimizer.step(lambda: closure(model, optimizer, optimizer.backward))
        assert_close(loss, plain.step(lambda: closure(expected, plain, torch.Tensor.backward)))
    assert_close(model.state_dict(), expected.state_dict())


def test_an_overflow_in_a_later_evaluation_undoes_the_whole_step():
    model, optimizer = half_job(optim.LBFGS)
    factors = []

    def closure():
        optimizer.zero_grad()
        optimizer.backward(loss := loss_of(model) * (factors.pop(0) if factors else 1))
        return loss

    first = optimizer.step(closure)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    factors += [1, 1, math.inf]
    assert optimizer.step(closure) < first
    assert (factors, optimizer.step_applied, optimizer.loss_scale) == ([], False, 512)
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.SGD, optim.Adagrad])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_are_unscaled_and_measured(kind):
    model = nn.Embedding(5, 2, sparse=True)
    expected, rows = copy.deepcopy(model), torch.tensor([1, 1, 3])
    plain, inner = (kind(m.parameters(), lr=0.1) for m in (expected, model))
    optimizer = MixedPrecisionOptimizer(inner, loss_scaler=StaticLossScaler(64))
    optimizer.backward(model(rows).sum())
    optimizer.step()
    plain.step(lambda: expected(rows).sum().backward())
    assert optimizer.grad_norm == pytest.approx(10**0.5)
    assert_close(model.weight, expected.weight)


def test_a_step_hook_runs_once_however_small_the_buckets():
    model, calls = small_model(), []
    inner = optim.AdamW(model.parameters())
    inner.register_step_post_hook(lambda *_: calls.append(1))
    train(model, MixedPrecisionOptimizer(inner, bucket_elements=1), [1, 2])
    assert len(calls) == 2


def test_a_group_added_later_trains_like_torchs():
    model, expected = small_model(), small_model()
    plain, inner = optim.AdamW(expected[0].parameters()), optim.AdamW(model[0].parameters())
    optimizer = MixedPrecisionOptimizer(inner, loss_scaler=StaticLossScaler(64))
    for step in range(4):
        if step == 1:
            optimizer.add_param_group({"params": model[1].weight, "lr": 0.1})
            inner.add_param_group({"params": model[1].bias})
            plain.add_param_group({"params": expected[1].weight, "lr": 0.1})
            plain.add_param_group({"params": expected[1].bias})
        train(model, optimizer, [step])
        plain.zero_grad()
        loss_of(expected, step).backward()
        plain.step()
    assert_close(model.state_dict(), expected.state_dict())
    with pytest.raises(ValueError, match="has already"):
        optimizer.add_param_group({"params": model[0].weight})
    assert len(optimizer.param_groups) == 3


def saved_and_read(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("model_first", [True, False])
def test_a_resumed_run_is_bit_identical(model_first):
    (model, optimizer), (resumed, loaded) = half_job(), half_job()
    train(model, optimizer, range(3))
    optimizer.param_groups[0]["lr"] = 0.02
    loads = [(resumed, model.state_dict()), (loaded, optimizer.state_dict())]
    for target, state in loads if model_first else reversed(loads):
        target.load_state_dict(saved_and_read(state))
    for job in ((model, optimizer), (resumed, loaded)):
        job[1].param_groups[0]["lr"] /= 4
        train(*job, range(3, 7))
    for key in ("masters", "state", "loss_scaler"):
        assert_close(loaded.state_dict()[key], optimizer.state_dict()[key], rtol=0, atol=0)
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: optim.SGD([torch.ones(1)]).state_dict(), "not the state_dict"),
        (lambda s: s | {"zpp_format": 2}, "format 2"),
        (lambda s: {k: v for k, v in s.items() if k != "masters"}, "lacks masters"),
        (lambda s: s | {"masters": s["masters"][:-1]}, "other shapes"),
        (lambda s: s | {"loss_scaler": {"scale": 0}}, "saved loss scale is 0"),
        (lambda s: half_job(optim.SGD)[1].state_dict(), "optimizer is 'SGD' in the saved state"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_before_anything_changes(change, message):
    (model, optimizer), (other, source) = half_job(), half_job()
    train(other, source, range(3))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(change(source.state_dict()))
    assert (len(optimizer.state), optimizer.loss_scale) == (0, 1024)
    assert_close(model.state_dict(), small_model(torch.float16).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_weights_loaded_after_wrapping_reach_the_masters(dtype):
    model = nn.Linear(1, 1, dtype=dtype)
    optimizer = MixedPrecisionOptimizer(optim.SGD(model.parameters(), lr=1))
    model.load_state_dict({"weight": torch.tensor([[5.0]]), "bias": torch.zeros(1)})
    model.bias.data = torch.full((1,), 9, dtype=dtype)
    optimizer.step(lambda: optimizer.backward(model(torch.ones(1, dtype=dtype)).sum()))
    assert (model.weight.item(), model.bias.item()) == (4, 8)
    model.double()
    with pytest.raises(RuntimeError, match="cast and move the model before wrapping"):
        optimizer.step()


def test_a_scheduler_that_was_not_loaded_with_its_optimizer_is_warned_of(caplog):
    (other, source), (model, optimizer) = half_job(), half_job()
    train(other, source, [1])
    optimizer.tie_scheduler(optim.lr_scheduler.LinearLR(optimizer))
    optimizer.load_state_dict(source.state_dict())
    train(model, optimizer, [2, 3])
    assert caplog.text.count("its scheduler starts anew") == 1


def test_an_abandoned_optimizer_leaves_no_hook():
    model, _ = half_job()
    del _
    gc.collect()
    loss_of(model).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 3}, "zpp_train.prepare"),
        ({"stage": 1}, "init_process_group first"),
        ({"group": object()}, "give stage=1"),
        ({"loss_scaler": 128}, "loss_scaler is 128"),
        ({"bucket_elements": 0}, "bucket_elements is 0"),
        ({"tensor_group": [0, 1]}, "must be a process group"),
        ({"mpu": object()}, "needs get_model_parallel_group"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        half_job(**options)
