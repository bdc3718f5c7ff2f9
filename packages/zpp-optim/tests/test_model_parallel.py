"""Norms under tensor and pipeline parallelism, against the whole model in one process."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ranks
from zpp_optim import MixedPrecisionOptimizer, StaticLossScaler

# Ranks are laid out as (data, pipeline, tensor).
NAMES = ("split 0", "split 1", "whole 0", "whole 1", "tied")


def whole(name, kind):
    seed = 2 * NAMES.index(name) + (kind == "gradient")
    return torch.randn(6, generator=torch.Generator().manual_seed(seed)).relu().to(ranks.device())


def groups_of(shape):
    grid = torch.arange(math.prod(shape)).view(shape)
    rows = [grid.movedim(dim, -1).reshape(-1, size) for dim, size in enumerate(shape)]
    return [dist.new_subgroups_by_enumeration(r.tolist())[0] for r in (*rows, grid.flatten(1))]


def run_parallel(shape, stage, style):
    data, pipeline, tensor, model = groups_of(shape)
    values, gradients = [], []
    for name in NAMES:
        if shape[1] > 1 and name[-1] == str(1 - pipeline.rank()):
            continue
        part = (lambda x: x.chunk(shape[2])[tensor.rank()]) if "split" in name else torch.clone
        values.append(nn.Parameter(part(whole(name, "value"))))
        gradients.append(part(whole(name, "gradient")))
        mark = "model_parallel" if name == "split 0" else "tensor_model_parallel"
        setattr(values[-1], mark, "split" in name)
        values[-1].ds_pipe_replicated = name == "tied" and pipeline.rank() > 0
    options = {"tensor_group": tensor, "pipeline_group": pipeline, "group": data if stage else None}
    if style != "groups":
        getters = {"get_model_parallel_rank": model.rank, style: tensor.rank}
        getters |= {"get_model_parallel_group": lambda: model}
        options = {"mpu": SimpleNamespace(get_data_parallel_group=lambda: data, **getters)}
    optimizer = MixedPrecisionOptimizer(
        optim.SGD(values, lr=0), stage=stage, count_zero_gradients=True, **options
    )
    optimizer.backward(sum(v.dot(g) for v, g in zip(values, gradients, strict=True)))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        optimizer.step()
    assert all_reduce.call_count == 1 + (stage > 0)  # Sharded ranks first say what they used.
    results = optimizer.grad_norm, optimizer.weight_norm(), optimizer.zero_gradient_count

    # The last rank's copy counts in no norm, but its overflow must.
    is_last = dist.get_rank() == dist.get_world_size() - 1
    optimizer.backward(values[-1].sum() * (math.inf if is_last else 1))
    optimizer.step()
    assert not optimizer.step_applied
    return results


@pytest.mark.parametrize(
    ("shape", "stage", "style"),
    [
        ((1, 2, 2), 0, "groups"),
        ((1, 2, 2), 0, "get_tensor_model_parallel_rank"),
        ((1, 2, 2), 0, "get_slice_parallel_rank"),
        ((2, 1, 2), 2, "get_model_parallel_rank"),
        ((2, 2, 1), 1, "groups"),
    ],
)
def test_norms_and_counts_are_those_of_the_whole_model(shape, stage, style):
    gradient, value = (torch.cat([whole(n, kind) for n in NAMES]) for kind in ("gradient", "value"))
    expected = gradient.norm().item(), value.norm().item(), int((gradient == 0).sum())
    actual = ranks.run(2, 2, run_parallel, shape, stage, style)
    assert_close(actual, [expected] * 4, rtol=1e-6, atol=0)


def transfer(way, tensor, peer):
    for work in dist.batch_isend_irecv([dist.P2POp(way, tensor, peer)]):
        work.wait()


def two_stages():
    weight = nn.Parameter(torch.tensor([3.0 + dist.get_rank()]).to(ranks.device(), torch.float16))
    optimizer = MixedPrecisionOptimizer(
        optim.SGD([weight]), loss_scaler=StaticLossScaler(128), pipeline_group=dist.group.WORLD
    )
    passed = weight.new_zeros(1)
    if dist.get_rank() == 0:
        transfer(dist.isend, (output := weight * 1).detach(), 1)
        transfer(dist.irecv, passed, 1)
        optimizer.backward(output, scaled_gradient=passed)
    else:
        transfer(dist.irecv, passed, 0)
        optimizer.backward((passed.requires_grad_() * weight).sum())
        transfer(dist.isend, passed.grad, 0)
    optimizer.step()
    with pytest.raises(ValueError, match="both have ranks"):
        MixedPrecisionOptimizer(optim.SGD([weight]), stage=1, tensor_group=dist.group.WORLD)
    mixed = nn.Parameter(weight.float() if dist.get_rank() else weight)
    with pytest.raises(ValueError, match=r"loss_scaler is Dynamic.* on rank 0 but Static"):
        MixedPrecisionOptimizer(optim.SGD([mixed]), pipeline_group=dist.group.WORLD)
    return optimizer.grad_norm


def test_a_pipeline_passes_scaled_gradients_between_its_stages():
    assert ranks.run(1, 2, two_stages) == [5, 5]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **kwargs or {})


def test_a_step_reads_one_result_and_runs_no_more_kernels_for_more_tensors():
    counts = []
    for tensors in (10, 300):
        weights = nn.ParameterList(torch.ones(8) for _ in range(tensors))
        inner, scaler = optim.SGD(weights), StaticLossScaler(8)
        optimizer = MixedPrecisionOptimizer(inner, loss_scaler=scaler, max_grad_norm=1)
        optimizer.backward(sum(weight.sum() for weight in weights))
        reads = mock.Mock(side_effect=torch.Tensor.tolist)
        with mock.patch.object(torch.Tensor, "tolist", lambda x, f=reads: f(x)), Calls() as calls:
            optimizer.step()
        assert reads.call_count == 1
        assert not any("_local_scalar" in name for name in calls.names)
        counts.append(sum("view" not in name for name in calls.names))
    assert counts[0] == counts[1]
