"""Frozen weights of four bits, whose scales and gains are fitted."""

import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from zpp_quant import quantize, quantize_frozen
from zpp_quant._frozen_storage import Storage

FORMATS = ["nf4", "int4", "fp4_e2m1"]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def rounded(weight, format="nf4"):
    storage = Storage.fitted(format, tuple(weight.shape))
    return storage.decode(*storage.quantize(weight), torch.float32)


def error(found, weight, dim=None):
    return (found - weight).double().norm(dim=dim) / weight.double().norm(dim=dim)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [1e-25, 1, 1e30])
def test_the_error_is_less_than_with_blocks_of_64_and_the_bytes_are_fewer(format, size):
    weight = size * normal(512, 512)
    plain = quantize(weight, format, 64)
    assert error(rounded(weight, format), weight) < 0.92 * error(plain.dequantize(), weight)
    assert sum(p.nbytes for p in Storage.fitted(format, (512, 512)).zeros("meta")) < plain.nbytes


def test_loud_rows_and_columns_cost_the_others_nothing():
    weight = normal(256, 256)
    weight[:, ::32] *= 30
    weight[::16] *= 1e4
    quiet = slice(1, None, 2)
    assert error(rounded(weight)[quiet], weight[quiet], dim=0).max() < 0.15
    assert error(quantize(weight, "nf4", 32).dequantize(), weight, dim=0).median() > 0.5


def test_zeros_stay_zeros_and_a_value_that_is_not_finite_spoils_only_its_row():
    weight = normal(40, 70)
    weight[3], weight[:, 5], weight[9, 32:64] = 0, 0, 0
    weight[20, 1], weight[21, 69] = torch.nan, -torch.inf
    found, others = rounded(weight), [*range(20), *range(22, 40)]
    assert found[20:22].isnan().all()
    assert not found[others][weight[others] == 0].any()
    assert error(found[others], weight[others]) < 0.1
    assert not rounded(torch.zeros(40, 70)).any()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([2, 7, 45, 1100]), st.integers(32, 140), st.sampled_from(FORMATS), st.data())
def test_no_cut_of_the_rows_changes_a_byte(rows, columns, format, data):
    weight = normal(rows, columns) * normal(columns, seed=1).exp()
    storage, cut = Storage.fitted(format, (rows, columns)), data.draw(st.integers(0, rows))
    sample = weight[list(storage.sampled_rows)].tensor_split([cut // 3])
    energies = sum(storage.energies([part], weight.device) for part in sample)
    parts = storage.zeros("cpu")
    for at in (slice(0, cut), slice(cut, rows)):
        storage.encode(weight[at], at.start, energies, *(part[at] for part in parts))
    assert all(map(torch.equal, parts, storage.quantize(weight)))
    whole = storage.decode(*parts, torch.float32)
    assert error(whole, weight) < 0.16
    assert torch.equal(storage.decode(*parts, torch.float32, lambda p: p[cut:]), whole[cut:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_weight_in_any_dtype_is_a_cast_of_that_in_fp32(dtype):
    storage = Storage.fitted("nf4", (40, 70))
    parts = storage.quantize(normal(40, 70) * (3 * normal(70, seed=1)).exp() / 1e3)
    assert torch.equal(storage.decode(*parts, dtype), storage.decode(*parts, torch.float).to(dtype))


def test_each_expert_is_rounded_as_it_would_be_alone():
    stack = normal(3, 20, 50) * normal(3, 1, 50, seed=1).exp()
    assert torch.equal(rounded(stack), torch.stack([rounded(matrix) for matrix in stack]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_version_two_never_changes(device):
    """An adapter is checked against its base by the codes, so the encoder is part of the format."""
    weight = (torch.arange(1, 45 * 70 + 1) ** 2 * 37 % 251 - 125).view(45, 70) / 128
    weight = (weight * torch.arange(1, 71)).to(device)
    storage = Storage.fitted("nf4", (45, 70))
    parts = storage.quantize(weight)
    tensors = (*parts, storage.decode(*parts, torch.float32))
    found = [zlib.crc32(each.cpu().numpy().tobytes()) for each in tensors]
    assert found == [984405255, 2729359708, 405638906]


def test_version_two_decodes_as_the_docs_say():
    codes = torch.full((2, 32), 0x73, dtype=torch.uint8)  # The int4 levels 3 and 7.
    gains = torch.full((2, 32), 128, dtype=torch.uint8)
    gains[1, 0] = 128 + 8 + 4  # Of column 32: 2 × 1.5.
    scales = torch.tensor([[16 + 8, 128 + 32, 127], [0, 4, 126]], dtype=torch.uint8)
    found = Storage.fitted("int4", (2, 64)).decode(codes, torch.cat([scales, gains], 1), torch.half)
    assert found[:, [0, 1, 32, 33]].tolist() == [[9, 21, -36, -28], [1.5, 3.5, 5.625, 4.375]]


def test_a_weight_that_a_file_left_unaligned_is_quantized():
    layer, weight = nn.Linear(40, 40), normal(40, 40)
    data = bytearray(b"\0" + weight.numpy().tobytes())
    mapped = torch.frombuffer(data, dtype=torch.float32, offset=1).view(40, 40)
    layer.weight = nn.Parameter(mapped, requires_grad=False)
    quantize_frozen(layer, "int8")
    assert torch.equal(layer.weight, quantize(weight, "int8").dequantize())
