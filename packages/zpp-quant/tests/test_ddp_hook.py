import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import quant_cases
import ranks
from zpp_quant import register_ddp_hook


def randn(*shape, **options):
    return quant_cases.randn(*shape, **options).to(ranks.device())


def wrap(module, **options):
    return DistributedDataParallel(module.to(ranks.device()), **options)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(100, 100) for _ in range(4)))
        self.faint, self.unused = nn.Parameter(torch.ones(100)), nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.layers(x).square().mean() + 1e-9 * (self.faint * x).mean()


def gradients(options):
    model, size = Model().to(ranks.device()), dist.get_world_size()
    plain, results = copy.deepcopy(model), []
    ddp = wrap(model, bucket_cap_mb=0.03, **options)
    register_ddp_hook(ddp, "int8")
    for step in range(3):
        batches = randn(2, size, 16, 100, seed=step)
        ddp.zero_grad(), plain.zero_grad()
        if step and "static_graph" not in options:
            with ddp.no_sync():
                ddp(batches[1, dist.get_rank()]).backward()
            plain(batches[1]).backward()
        ddp(batches[0, dist.get_rank()]).backward()
        plain(batches[0]).backward()
        assert model.unused.grad is None
        for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
            if exact.grad is not None:
                assert (ours.grad - exact.grad).norm() < 0.015 * exact.grad.norm()
                results.append(ours.grad.clone())
    return results


@pytest.mark.parametrize(
    ("world_size", "options"),
    [
        (1, {"find_unused_parameters": True}),
        (2, {"static_graph": True}),
        (2, {"static_graph": True, "bucket_cap_mb_list": [0.01] * 4}),
        (3, {"find_unused_parameters": True, "gradient_as_bucket_view": True}),
    ],
)
def test_each_gradient_is_close_to_the_mean_and_identical_on_all_ranks(world_size, options):
    results = ranks.run(world_size, 1, gradients, options)
    assert all(all(map(torch.equal, result, results[0])) for result in results)


def uneven_inputs_in_a_subgroup():
    group = dist.new_group([0, 1])
    if dist.get_rank() == 2:
        return None
    ddp = wrap(Model().layers, process_group=group, bucket_cap_mb=0.03)
    register_ddp_hook(ddp, "int4", rounding="stochastic")
    results = []
    with ddp.join():
        for _ in range(3 + dist.get_rank()):
            ddp.zero_grad()
            ddp(randn(8, 100)).sum().backward()
            results.append(ddp.module[0].weight.grad.clone())
    return results


def test_it_follows_the_models_group_and_join_and_rounds_anew_each_step():
    first, second, _ = ranks.run(3, 1, uneven_inputs_in_a_subgroup)
    assert all(map(torch.equal, first, second))
    assert not torch.equal(first[1], first[2])
    assert 0.48 < second[3].norm() / second[2].norm() < 0.52


def join_dividing_by_active_ranks():
    ddp = wrap(nn.Linear(8, 8))
    register_ddp_hook(ddp, "int8")
    with (
        pytest.raises(ValueError, match="cannot honour divide_by_initial_world_size=False"),
        ddp.join(divide_by_initial_world_size=False),
    ):
        ddp(randn(1, 8)).sum().backward()


def test_a_join_that_divides_by_the_active_ranks_is_refused():
    ranks.run(2, 1, join_dividing_by_active_ranks)


def written_bytes():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def bytes_a_step(format):
    model = wrap(nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).bfloat16())
    hook = format and register_ddp_hook(model, format)
    for _ in range(3):
        counted, before = hook and hook.sent_bytes, written_bytes()
        model(randn(1, 512).bfloat16()).sum().backward()
        dist.barrier()
    return written_bytes() - before, hook and hook.sent_bytes - counted


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes")
@pytest.mark.parametrize("world_size", [2, 4])
def test_int4_writes_under_30_percent_of_bf16s_bytes_to_its_sockets(world_size):
    plain, ours = (
        ranks.run(world_size, 1, bytes_a_step, f, backend="gloo") for f in (None, "int4")
    )
    for (baseline, _), (written, counted) in zip(plain, ours, strict=True):
        assert 0.25 < written / baseline < 0.3
        assert counted == pytest.approx(written, rel=0.01)


def misuse():
    for model, format, message in [
        (nn.Linear(2, 2), "int4", "must be a DistributedDataParallel"),
        (wrap(nn.Linear(2, 2)), ["int4", "int8"][dist.get_rank()], "with int4.*with int8"),
        (wrap(nn.Linear(2, 2).double()), "int4", "weight is torch.float64"),
        (wrap(nn.Embedding(2, 2, sparse=True)), "int4", "sparse gradients"),
        (wrap(nn.Linear(2, 2), skip_all_reduce_unused_params=True), "int4", "leave it off"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            register_ddp_hook(model, format)


def test_misuse_is_refused_on_every_rank():
    ranks.run(2, 1, misuse)
