import dataclasses
import os
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zpp_quant import QuantizedTensor, _core, _dispatch, quantize

TOP_CODE = {"int8": 127, "int4": 7}
DTYPES = [torch.float32, torch.bfloat16]
formats = pytest.mark.parametrize("format", TOP_CODE)
rotations = pytest.mark.parametrize("rotate", [False, True])


@pytest.fixture(params=["avx2", "portable", "reference"])
def backend(request, monkeypatch):
    if request.param not in [*_core.instruction_sets(), "reference"]:
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setattr(_dispatch, "CPU_BACKEND", request.param)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same_bits(actual, expected):
    """Equal bit patterns, except that any NaN stands for any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.isnan(), expected.isnan())
    bits = [t.float().masked_fill(t.isnan(), 0).view(torch.int32) for t in (actual, expected)]
    assert torch.equal(*bits)


def assert_within_bound(x, q):
    """Half a step for each element; rotation keeps that bound for the root mean square."""
    decoded = q.dequantize(torch.float32)
    assert decoded.shape == x.shape
    x, decoded = (torch.atleast_1d(t).double() for t in (x, decoded))
    for block, result in zip(
        x.split(q.block_size, -1), decoded.split(q.block_size, -1), strict=True
    ):
        if block.numel():
            half_step = block.abs().amax(-1) / TOP_CODE[q.format] / 2 * 1.001
            error = (result - block).abs()
            if q.rotate:
                assert (error.square().mean(-1).sqrt() <= half_step * 8).all()
            else:
                assert (error.amax(-1) <= half_step).all()


@st.composite
def tensors(draw):
    shape = [*draw(st.lists(st.integers(1, 3), max_size=2)), draw(st.integers(1, 9000))]
    x = randn(*shape, seed=draw(st.integers(0, 99))) * 2.0 ** draw(st.integers(-145, 124))
    if draw(st.booleans()):
        x = (randn(*shape) * 6).round().clamp(-14, 14) / 2  # full of rounding ties
    for value in draw(st.lists(st.floats(width=32), max_size=3)):
        x.view(-1)[draw(st.integers(0, x.numel() - 1))] = value
    return x.to(draw(st.sampled_from(DTYPES)))


@pytest.mark.parametrize("backend", ["avx2", "portable"], indirect=True)
@formats
@rotations
@given(tensors(), st.integers(5, 12), st.integers(0, 2**64 - 1), st.sampled_from(DTYPES))
def test_kernels_give_the_bytes_of_the_reference(backend, format, rotate, x, power, seed, dtype):
    def run():
        q = quantize(x, format, 1 << power, rotate=rotate, seed=seed * rotate)
        return q, q.dequantize(dtype), q.add_to(x.flip(-1).to(dtype))

    q, decoded, summed = run()
    with mock.patch.object(_dispatch, "CPU_BACKEND", "reference"):
        expected, expected_decoded, expected_sum = run()
    assert torch.equal(q.codes, expected.codes)
    assert torch.equal(q.scales.view(torch.int32), expected.scales.view(torch.int32))
    assert_same_bits(decoded, expected_decoded)
    assert_same_bits(summed, expected_sum)


def test_codes_are_twos_complement_with_the_first_element_in_the_low_nibble(backend):
    q = quantize(torch.tensor([14.0, -14.0, 1.0, 3.0, -2.0]), "int4")
    assert (q.codes.tolist(), q.scales.tolist(), q.nbytes) == ([0x97, 0x20, 0x0F], [2.0], 7)
    assert quantize(torch.tensor([127.0, -1.0, 2.5]), "int8").codes.tolist() == [127, 255, 2]


@formats
@rotations
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 5), (1,), (2305,), (2, 3, 131)])
def test_any_shape_comes_back_within_the_bound(backend, format, rotate, shape):
    x = randn(*shape)
    assert_within_bound(x, quantize(x, format, rotate=rotate))


@pytest.mark.parametrize(("format", "limit"), [("int8", 0.008), ("int4", 0.14)])
@pytest.mark.parametrize("columns", [128, 100])
@rotations
def test_gaussian_values_have_the_expected_relative_error(backend, format, limit, columns, rotate):
    x = randn(200, columns)
    assert (quantize(x, format, rotate=rotate).dequantize() - x).norm() / x.norm() < limit


@formats
@rotations
def test_a_strided_view_gives_the_bytes_of_its_copy(backend, format, rotate):
    for view in (randn(200, 3).t(), randn(3, 400)[:, ::2], randn(1, 200).expand(3, 200)):
        q, expected = (quantize(x, format, rotate=rotate) for x in (view, view.contiguous()))
        assert torch.equal(q.codes, expected.codes)
        assert torch.equal(q.scales, expected.scales)


@formats
@rotations
def test_a_zero_block_has_a_finite_scale_and_decodes_to_zeros(backend, format, rotate):
    x = randn(3, 128)
    x[1] = 0
    q = quantize(x.flatten(), format, rotate=rotate)
    assert q.scales.isfinite().all()
    assert torch.equal(q.dequantize()[128:256], x[1])


@formats
@rotations
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_non_finite_value_spoils_its_own_block_only(backend, format, rotate, value):
    x = randn(384)
    expected = quantize(x, format, rotate=rotate).dequantize()
    x[200], expected[128:256] = value, torch.nan
    assert_same_bits(quantize(x, format, rotate=rotate).dequantize(), expected)


@formats
@rotations
def test_bf16_above_the_range_of_fp16_is_within_the_bound(backend, format, rotate):
    x = (randn(300) * 1e30).bfloat16()
    q = quantize(x, format, rotate=rotate)
    assert q.dequantize().dtype == torch.bfloat16
    assert_within_bound(x, q)


@formats
def test_the_largest_float_stays_finite(backend, format):
    x = torch.full((128,), torch.finfo(torch.float32).max)
    assert_within_bound(x, quantize(x, format))


def test_rotation_spreads_outliers_and_seeds_are_independent(backend):
    x = randn(64, 128)
    x[:, 5] *= 50
    plain = (quantize(x, "int4").dequantize() - x).norm()
    errors = [quantize(x, "int4", rotate=True, seed=seed).dequantize() - x for seed in range(16)]
    assert errors[0].norm() < plain / 2
    assert torch.stack(errors).mean(0).norm() < errors[0].norm() / 3


@formats
@rotations
def test_codes_and_scales_can_be_taken_apart_by_rows(backend, format, rotate):
    q = quantize(randn(5, 201), format, 64, rotate=rotate)
    rows = QuantizedTensor(
        q.codes[2:4], q.scales[2:4], format=format, shape=(2, 201), block_size=64, rotate=rotate
    )
    assert torch.equal(rows.dequantize(), q.dequantize()[2:4])


@pytest.mark.parametrize("dtype", DTYPES)
def test_add_to_sums_in_fp32_and_rounds_once(backend, dtype):
    q, base = quantize(randn(300), "int4"), randn(300, seed=1).to(dtype)
    expected = (base.float() + q.dequantize()).to(dtype)
    assert torch.equal(q.add_to(base), expected)


def test_out_is_reused_and_takes_the_new_seed(backend):
    x, out = randn(256), quantize(randn(256, seed=1), "int4")
    assert quantize(x, "int4", rotate=True, seed=7, out=out) is out
    assert torch.equal(out.dequantize(), quantize(x, "int4", rotate=True, seed=7).dequantize())


def test_autograd_notices_when_a_saved_tensor_is_overwritten(backend):
    weight, saved = randn(128).requires_grad_(), randn(128)
    loss = (weight * saved).sum()
    quantize(weight, "int8").add_to(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def freed():
    x = randn(256)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, q: quantize(x, "int5"), "format is 'int5'"),
        (lambda x, q: quantize(x, "int4", 48), "block_size is 48"),
        (lambda x, q: quantize(x, "int4", seed=1), "pass rotate=True"),
        (lambda x, q: quantize(x, "int4", rotate=True, seed=-1), "seed is -1"),
        (lambda x, q: quantize(x.double(), "int4"), "x is torch.float64"),
        (lambda x, q: quantize(x.tolist(), "int4"), "x is a list"),
        (lambda x, q: quantize(x.to_sparse(), "int4"), "must be dense"),
        (lambda x, q: quantize(freed(), "int4"), "memory was freed"),
        (lambda x, q: quantize(x, "int8", out=q), "out has format int4"),
        (lambda x, q: quantize(x[:128], "int4", out=q), "out has shape"),
        (lambda x, q: q.dequantize(out=x[:255]), "out has shape"),
        (lambda x, q: q.dequantize(torch.bfloat16, out=x), "out is torch.float32"),
        (lambda x, q: q.dequantize(out=x.to("meta")), "out is on meta"),
        (lambda x, q: q.add_to(x[:1].expand(256)), "must be contiguous"),
        (lambda x, q: q.add_to(x.requires_grad_()), "out requires grad"),
        (lambda x, q: dataclasses.replace(q, scales=x[:2]).add_to(x), "share memory"),
        (lambda x, q: dataclasses.replace(q, shape=(300,)), "codes has shape"),
        (lambda x, q: (q.scales.resize_(1), q.dequantize()), "scales has shape"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    x = randn(256)
    with pytest.raises((TypeError, ValueError), match=message):
        call(x, quantize(x, "int4"))


@pytest.mark.skipif(not os.environ.get("ZPP_TEST_HUGE"), reason="needs 7 GB: set ZPP_TEST_HUGE=1")
@pytest.mark.parametrize("backend", ["avx2", "portable"], indirect=True)
def test_the_last_block_of_more_than_2_to_the_31_elements_is_right(backend):
    x = torch.zeros(2**31 + 256, dtype=torch.bfloat16)
    x[-128:] = randn(128)
    expected = quantize(x[-128:], "int4").dequantize()
    assert torch.equal(quantize(x, "int4").dequantize(out=x)[-128:], expected)
