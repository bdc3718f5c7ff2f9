import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from torch.nn.parallel import DistributedDataParallel

import ranks
import zpp_quant
from quant_cases import (
    assert_same,
    assert_same_result,
    balanced_jobs,
    formats,
    jobs,
    randn,
    shifted,
    solved,
)
from zpp_quant import QuantizedTensor, _backends, _cuda, quantize
from zpp_quant._formats import FORMATS
from zpp_quant._kernel_job import run_reference

pytestmark = pytest.mark.cuda


def test_the_last_gpu_gets_the_kernels_of_every_format():
    """The tests that call `quantize` would pass with the reference too."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    is_fast, line = _backends.describe(device, FORMATS)
    assert is_fast, line


@formats
@pytest.mark.parametrize("run", [_cuda.run_cuda, run_reference])
def test_a_gpu_gives_the_bytes_of_the_reference_on_the_cpu(format, run):
    @settings(max_examples=100)
    @given(jobs(format) | jobs(format, plain=True) | balanced_jobs(format))
    def check(job):
        there = job.with_tensors(lambda tensor: shifted(tensor.cuda(), tensor.storage_offset()))
        run(there)
        assert_same_result(there.copy_to(torch.device("cpu")), solved(job))

    check()


@formats
def test_a_large_strided_tensor_gives_the_bytes_of_the_cpu(format):
    x = randn(4099, 10_000).bfloat16()
    cpu, gpu = quantize(x.t(), format), quantize(x.cuda().t(), format)
    assert_same(QuantizedTensor.unpack(gpu.pack()).to("cpu"), cpu)
    assert torch.equal(gpu.dequantize(rows=[9999, 1]).cpu(), cpu.dequantize(rows=[9999, 1]))
    assert torch.equal(gpu.dequantize().cpu(), cpu.dequantize())


def test_kernels_can_be_captured_so_they_use_the_callers_stream_and_never_sync():
    def round_trip():
        return quantize(x, "int4", rotate=True, rounding="stochastic", seed=1).dequantize()

    x, graph = randn(64, 1024).cuda(), torch.cuda.CUDAGraph()
    round_trip()
    with torch.cuda.graph(graph):
        result = round_trip()
    x.neg_()
    graph.replay()
    assert torch.equal(result, round_trip())


def on_nccl():
    x, out = randn(4, 300).cuda(), torch.empty(4, 300, device="cuda")
    zpp_quant.all_gather(out, x, "int8", async_op=True).wait()
    assert torch.equal(out.view(-1), quantize(x.view(-1), "int8").dequantize())
    model = DistributedDataParallel(torch.nn.Linear(300, 5).cuda())
    zpp_quant.register_ddp_hook(model, "int4")
    model(x).sum().backward()
    assert torch.allclose(model.module.weight.grad, x.sum(0), atol=1e-5)
    dist.destroy_process_group()


def on_gloo():
    x = randn(1000, seed=dist.get_rank())
    on_gpu = x.cuda()
    zpp_quant.all_reduce(x, "rot3")
    zpp_quant.all_reduce(on_gpu, "rot3")
    assert torch.equal(on_gpu.cpu(), x)


def test_collectives_work_on_one_nccl_rank_and_on_two_gloo_ranks():
    ranks.run(1, 1, on_nccl, backend="nccl")
    ranks.run(2, 1, on_gloo)
