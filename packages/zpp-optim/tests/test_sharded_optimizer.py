"""Under DDP, and in stages 1 and 2."""

import contextlib
import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ranks
from memory import scratch_bytes, tensor_bytes
from zpp_core import Topology, predict_memory
from zpp_optim import DynamicLossScaler, MixedPrecisionOptimizer, StaticLossScaler

EXACTLY = {"rtol": 0, "atol": 0}


class Awkward(nn.Module):
    """Tiny, strided, unused and frozen parameters, and a layer whose gradient comes twice."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        self.layers = nn.ModuleList(nn.Linear(45, 45) for _ in range(4))
        self.scalar, self.three = nn.Parameter(torch.rand(())), nn.Parameter(torch.randn(3))
        self.empty = nn.Parameter(torch.zeros(0, 2))
        self.layers[0].bias.requires_grad_(False)

    def forward(self, step, micro_batch, rank, *, same_graph=False):
        generator = torch.Generator().manual_seed(100 * step + 10 * micro_batch + rank)
        x = torch.randn(2, 3, 4, 4, generator=generator).to(self.scalar)
        x = self.layers[0](self.convolution(x).flatten(1)).tanh()
        for _ in range(0 if same_graph else 2):
            x = checkpoint(self.layers[1], x, use_reentrant=True)
        if not same_graph and rank == 1 and step != 1:
            x = self.layers[2](x)
        return ((x[:, :3] * self.three * self.scalar).float() - 1).square().mean()


def build(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    model = Awkward().to(ranks.device(), dtype)
    return model, optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def wrapped(stage, dtype=torch.float32, **options):
    model, inner = build(dtype, seed=dist.get_rank() if stage else 0)
    options = {"max_grad_norm": 0.5, "bucket_elements": 700} | options
    return model, MixedPrecisionOptimizer(inner, stage=stage, **options)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.backward(model(step, 0, dist.get_rank()))
        optimizer.step()


def micro_batches(step, rank, ddp):
    return range(2 if ddp else (step + rank) % 3)


def with_zpp(stage, ddp, plain):
    scaler = StaticLossScaler(1 if plain else 64)
    model, optimizer = wrapped(stage, loss_scaler=scaler, count_zero_gradients=True)
    call = DistributedDataParallel(model, find_unused_parameters=True) if ddp else model
    history = []
    for step in range(4):
        for index in micro_batches(step, dist.get_rank(), ddp):
            with call.no_sync() if ddp and stage == index == 0 else contextlib.nullcontext():
                loss = call(step, index, dist.get_rank(), same_graph=ddp)
                loss.backward() if plain and index else optimizer.backward(loss)
        optimizer.step()
        queries = optimizer.grad_norm, optimizer.weight_norm(), optimizer.zero_gradient_count
        history.append((queries, copy.deepcopy(model.state_dict())))
    return history


def with_plain_torch(size, ddp):
    (model, optimizer), history = build(), []
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for step in range(4):
        optimizer.zero_grad()
        for rank in range(size):
            for index in micro_batches(step, rank, ddp):
                (model(step, index, rank, same_graph=ddp) / size).backward()
        zeros = sum(int((p.grad == 0).sum()) for p in trained if p.grad is not None)
        norm = nn.utils.clip_grad_norm_(trained, 0.5).item()
        optimizer.step()
        weight_norm = nn.utils.get_total_norm(trained).item()
        history.append(((norm, weight_norm, zeros), copy.deepcopy(model.state_dict())))
    return history


@pytest.mark.parametrize(
    ("size", "stage", "ddp", "plain"),
    [
        *((size, stage, False, False) for size in (1, 3, 4) for stage in (1, 2)),
        *((2, stage, False, True) for stage in (1, 2)),
        *((2, stage, True, False) for stage in (0, 1)),
    ],
)
def test_ranks_with_uneven_work_equal_one_process(size, stage, ddp, plain):
    actual = ranks.run(1, size, with_zpp, stage, ddp, plain)
    assert_close(actual, [with_plain_torch(size, ddp)] * size, rtol=1e-5, atol=1e-5)


def stage_2_around_ddp():
    model = nn.Linear(1, 1, bias=False, device=ranks.device())
    optimizer = MixedPrecisionOptimizer(optim.SGD(model.parameters()), stage=2)
    call = DistributedDataParallel(model)
    for _ in range(2):
        optimizer.backward(call(model.weight.new_tensor([1.0 + 2 * dist.get_rank()])).sum())
    optimizer.step()
    return optimizer.grad_norm


def test_ddp_left_around_stage_2_counts_no_gradient_twice():
    assert ranks.run(1, 2, stage_2_around_ddp) == [4, 4]


def overflow_on_one_rank(stage, dtype):
    model, optimizer = wrapped(stage, dtype, loss_scaler=DynamicLossScaler(64, hysteresis=1))
    train(model, optimizer, [0])
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    poison = model.three[1] * (math.inf if dist.get_rank() == 2 else 0)
    optimizer.backward(model(1, 0, dist.get_rank()) + poison)
    optimizer.step()
    assert (optimizer.step_applied, optimizer.loss_scale) == (False, 32)
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, **EXACTLY)
    train(model, optimizer, [2])
    assert optimizer.step_applied
    return model.state_dict()


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_inf_in_one_element_on_one_rank_skips_the_step_on_all(stage, dtype):
    first, *others = ranks.run(2, 2, overflow_on_one_rank, stage, dtype)
    assert_close(others, [first] * 3, **EXACTLY)


def grow_save_and_resume(stage):
    def job():
        model, _ = build(torch.bfloat16, dist.get_rank())
        model.three.data = model.three.data.float()
        inner = optim.AdamW(model.layers.parameters(), lr=0.01)
        optimizer = MixedPrecisionOptimizer(inner, stage=stage, bucket_elements=700)
        rest = [p for name, p in model.named_parameters() if "layers" not in name]
        optimizer.add_param_group({"params": rest, "lr": 0.1})
        return model, optimizer

    (model, optimizer), (resumed, loaded) = job(), job()
    train(model, optimizer, range(2))
    assert not torch.equal(model.three, resumed.three)
    states = [None] * 2
    dist.all_gather_object(states, optimizer.state_dict())
    with pytest.raises(ValueError, match="give each rank the state that it saved"):
        loaded.load_state_dict(states[0])
    with pytest.raises(ValueError, match="saved count of applied steps is 0 on rank 0 but 2"):
        loaded.load_state_dict(states[1] if dist.get_rank() else loaded.state_dict())
    loaded.load_state_dict(states[dist.get_rank()])
    train(model, optimizer, range(2, 4))
    train(resumed, loaded, range(2, 4))
    assert_close(resumed.state_dict(), model.state_dict(), **EXACTLY)

    with torch.no_grad():
        model.layers[0].weight.fill_(3)
    train(model, optimizer, [4])
    assert_close(model.layers[0].weight.float().cpu(), torch.full((45, 45), 3.0), rtol=0, atol=0.05)


@pytest.mark.parametrize("stage", [1, 2])
def test_added_groups_mixed_dtypes_saved_state_and_edits_work_when_sharded(stage):
    ranks.run(1, 2, grow_save_and_resume, stage)


def mistakes_on_the_last_rank(stage):
    is_last = dist.get_rank() == 1
    for options, message in [
        ({"max_grad_norm": -1}, "max_grad_norm is -1"),
        ({"max_grad_norm": 2}, "max_grad_norm is 0.5 on rank 0 but 2.0 on rank 1"),
        ({"dtype": torch.bfloat16}, "parameter 0 in group 0 is .*float32.* but .*bfloat16"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrapped(stage, **options if is_last else {})
    with pytest.raises(TypeError, match="Adafactor is not an elementwise"):
        MixedPrecisionOptimizer(optim.Adafactor(build()[0].parameters()), stage=stage)

    model, optimizer = wrapped(stage, torch.float16, loss_scaler=StaticLossScaler(8))
    before = copy.deepcopy(model.state_dict())
    (torch.Tensor.backward if is_last else optimizer.backward)(model(0, 0, 0))
    with pytest.raises(RuntimeError, match="clip with max_grad_norm"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(RuntimeError, match=r"call optimizer\.backward"):
        optimizer.step()
    for owner, message in [(model, "as by model.zero_grad"), (optimizer, "only some ranks")]:
        if stage == 2:
            optimizer.backward(model(0, 0, 0))
            if is_last:
                owner.zero_grad()
            with pytest.raises(RuntimeError, match=message):
                optimizer.step()
            optimizer.zero_grad()
    optimizer.step()
    assert not optimizer.step_applied
    assert_close(model.state_dict(), before, **EXACTLY)
    train(model, optimizer, [0])
    assert optimizer.step_applied


@pytest.mark.parametrize("stage", [1, 2])
def test_one_ranks_mistake_raises_on_all(stage):
    ranks.run(1, 2, mistakes_on_the_last_rank, stage)


def scratch(action):
    if ranks.device().type == "cpu":
        return scratch_bytes(action)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    action()
    return torch.cuda.max_memory_allocated() - before


def memory_of(stage, dtype, count):
    start = tensor_bytes()
    weights = nn.ParameterList(
        torch.ones(256, 256, dtype=dtype, device=ranks.device()) for _ in range(count)
    )
    inner = optim.AdamW(weights)
    optimizer = MixedPrecisionOptimizer(inner, stage=stage, bucket_elements=1 << 16)
    for _ in range(2):
        optimizer.step()
        loss = sum(weight.sum() for weight in weights)
        in_backward = scratch(lambda: optimizer.backward(loss))  # noqa: B023
    return tensor_bytes() - start, in_backward, scratch(optimizer.step)


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_memory_is_as_predicted_and_scratch_is_a_few_buckets(stage, precision):
    dtype, count = {"bf16": torch.bfloat16, "fp32": torch.float32}[precision], 200
    predicted = predict_memory(
        [(256, 256)] * count, Topology(1, 2), layout="replicated", stage=stage, precision=precision
    )
    for held, in_backward, in_step in ranks.run(1, 2, memory_of, stage, dtype, count, fresh=True):
        assert held == pytest.approx(predicted.total_bytes, rel=0.01)
        bucket_bytes = 4 << 16
        assert in_step < 20 * bucket_bytes
        assert (in_backward < 20 * bucket_bytes) == (stage == 2)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_on_a_gpu_fp16_follows_the_cpu(stage):
    on_gpu = ranks.run(1, 1, norms, stage, backend="nccl")
    assert_close(on_gpu, ranks.run(1, 1, norms, stage, backend="gloo"), rtol=0.02, atol=0)


def norms(stage):
    model = build(torch.float16)[0]
    inner, scaler = optim.SGD(model.parameters(), lr=0.1), StaticLossScaler(64)
    optimizer = MixedPrecisionOptimizer(inner, stage=stage, loss_scaler=scaler, max_grad_norm=0.5)
    train(model, optimizer, range(3))
    return optimizer.grad_norm, optimizer.weight_norm()
