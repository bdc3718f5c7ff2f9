import pytest
import torch

from zpp_quant import quantize


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_gives_the_bytes_of_the_cpu(format, rotate, dtype):
    x = torch.randn(7, 2305, generator=torch.Generator().manual_seed(0)).to(dtype)
    x[0, :128] = 0
    cpu, gpu = (quantize(t, format, rotate=rotate, seed=3 * rotate) for t in (x, x.cuda()))
    assert torch.equal(gpu.codes.cpu(), cpu.codes)
    assert torch.equal(gpu.scales.cpu(), cpu.scales)
    assert torch.equal(gpu.add_to(x.cuda()).cpu(), cpu.add_to(x.clone()))
