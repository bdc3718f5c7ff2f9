"""What the codes mean, against independent definitions."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from quant_cases import ERRORS, PLAIN, ROTATING, assert_same_bits, backend, formats, randn  # noqa: F401
from zpp_quant import QuantizedTensor, quantize
from zpp_quant._formats import FORMATS

pytestmark = pytest.mark.usefixtures("backend")
STANDARD = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}


def every_level(format):
    """The value of each code. In a row of its own, a code is the low bits of the row's bytes."""
    bits = FORMATS[format].bits
    codes = torch.arange(1 << bits, dtype=torch.int16).view(torch.uint8).view(-1, 2)
    codes = codes[:, : -(-bits // 8)].contiguous()
    q = QuantizedTensor(codes, torch.ones(1 << bits, 1), format=format, shape=(1 << bits, 1))
    return q.dequantize().view(-1)


def at_scale_one(values, format, **options):
    q = quantize(
        torch.stack((values, torch.full_like(values, FORMATS[format].top)), 1), format, **options
    )
    assert (q.scales == 1).all()
    return q.dequantize()[:, 0]


def around_every_tie(levels):
    levels = levels[levels.isfinite()].unique()
    ties = (levels[1:] + levels[:-1]) / 2
    return torch.cat((levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1])))


@pytest.mark.parametrize(("format", "dtype"), STANDARD.items())
def test_floats_agree_with_ml_dtypes_on_every_code_and_tie(format, dtype):
    codes = np.arange(1 << FORMATS[format].bits, dtype=np.uint8)
    levels = torch.from_numpy(codes.view(dtype).astype(np.float32))
    assert_same_bits(every_level(format), levels)
    values = around_every_tie(levels)
    expected = torch.from_numpy(values.numpy().astype(dtype).astype(np.float32))
    assert_same_bits(at_scale_one(values, format), expected)


def test_fp12_is_bf16_with_four_bits_of_exponent():
    levels = every_level("fp12_e4m7")
    assert levels[:3].tolist() == [0, 2**-13, 2**-12]
    assert (levels.max(), len(levels.unique())) == (510, 4095)
    values = around_every_tie(levels)
    subnormal = (values * 2**13).round() / 2**13
    expected = values.bfloat16().float().where(values.abs() >= 2**-6, subnormal)
    assert_same_bits(at_scale_one(values, "fp12_e4m7"), expected)


def test_nf4_has_the_levels_of_bitsandbytes_and_rounds_to_the_nearest():
    functional = pytest.importorskip("bitsandbytes.functional")
    levels = functional.get_4bit_type("nf4", device="cpu")
    assert torch.equal(every_level("nf4"), levels)
    values = around_every_tie(levels)
    nearest = (values.double().unsqueeze(1) - levels).abs().amin(1)
    assert ((at_scale_one(values, "nf4") - values).abs() <= nearest + 1e-7).all()


@pytest.mark.parametrize(
    ("format", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_fp8_codes_can_be_viewed_as_float8(format, dtype):
    q = quantize(randn(5, 128), format)
    assert torch.equal(q.codes.view(dtype).float() * q.scales, q.dequantize())


def test_codes_are_a_little_endian_stream_of_bits():
    q = quantize(torch.tensor([14.0, -14.0, 1.0, 3.0, -2.0]), "int4")
    assert (q.codes.tolist(), q.scales.tolist(), q.nbytes) == ([0x97, 0x20, 0x0F], [2.0], 7)
    assert quantize(torch.tensor([127.0, -1.0, 2.5]), "int8").codes.tolist() == [127, 255, 2]
    fp6 = quantize(torch.tensor([28.0, -1.0, 0.0625]), "fp6_e3m2").codes
    assert int.from_bytes(bytes(fp6.tolist()), "little") == 0b000001_101100_011111


@formats
@pytest.mark.parametrize("columns", [128, 100])
def test_gaussian_values_have_the_documented_error(format, columns):
    x = randn(500, columns)
    error = (quantize(x, format).dequantize() - x).norm() / x.norm()
    assert error == pytest.approx(ERRORS[format], rel=0.05)


@pytest.mark.parametrize("format", ROTATING)
def test_rot_levels_are_the_centroids_of_their_gaussian_cells(format):
    levels = torch.tensor(FORMATS[format].magnitudes)
    edges = torch.cat((torch.zeros(1), (levels[1:] + levels[:-1]) / 2, torch.tensor([math.inf])))
    density, mass = (-edges.square() / 2).exp() / math.sqrt(2 * math.pi), torch.special.ndtr(edges)
    assert torch.allclose(-density.diff() / mass.diff(), levels, atol=1 / 512)


@pytest.mark.parametrize("format", ROTATING)
@pytest.mark.parametrize("block_size", [32, 128, 4096])
def test_rot_scales_make_the_error_orthogonal_to_each_block(format, block_size):
    x = randn(8, 4096 + 50) * randn(8, 4096 + 50, seed=1).exp()
    decoded = quantize(x, format, block_size, seed=3).dequantize()
    for block, result in zip(x.split(block_size, 1), decoded.split(block_size, 1), strict=True):
        assert torch.allclose((block * result).sum(1), block.square().sum(1), rtol=0.005)


@pytest.mark.parametrize("format", ROTATING)
def test_rot_errors_average_out_over_seeds_where_a_block_is_one_group(format):
    x = randn(8, 128)
    mean = torch.stack([quantize(x, format, 32, seed=s).dequantize() for s in range(100)]).mean(0)
    assert (mean - x).norm() / x.norm() < ERRORS[format] / 7


@pytest.mark.parametrize("format", PLAIN)
def test_stochastic_rounding_picks_a_neighbour_and_is_right_on_average(format):
    levels = every_level(format)
    levels = levels[levels.abs() <= FORMATS[format].top].unique()
    assert torch.equal(at_scale_one(levels, format, rounding="stochastic", seed=1), levels)
    cells = torch.linspace(0, len(levels) - 2, 15).long()
    low, high = levels[cells], levels[cells + 1]
    values = torch.lerp(low, high, 0.3).repeat(4000)
    rounded = at_scale_one(values, format, rounding="stochastic", seed=1).view(4000, -1)
    assert ((rounded == low) | (rounded == high)).all()
    assert (((rounded == high).float().mean(0) - 0.3).abs() < 0.03).all()
