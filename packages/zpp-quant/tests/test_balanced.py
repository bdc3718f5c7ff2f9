"""A balanced message keeps the error of each row and column to its own scale."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from quant_cases import ERRORS, PLAIN, formats, randn
from zpp_quant._balanced import Balanced, unbiased
from zpp_quant._pieces import Pieces, matrix_columns


def sent(matrix, format, stream=0, offset=0):
    """What arrives of the values from `offset` on."""
    values = matrix.flatten()[offset:]
    pieces = Pieces([(0, len(values), matrix.shape[1], offset)])
    wire = Balanced(unbiased(format), pieces).for_stream(stream)
    padded = pad(values, (0, -len(values) % 128), value=math.nan)  # No padding is looked at.
    wire.write(message := torch.empty(wire.message_bytes(len(padded)), dtype=torch.uint8), padded)
    wire.read(message, padded)
    return pad(padded[: len(values)], (offset, 0)).view_as(matrix)


def rms(values, dim=None):
    return values.double().square().mean(dim).sqrt()


@formats
@pytest.mark.parametrize("shape", [(256, 256), (300, 50), (128, 576)], ids=str)
def test_each_row_and_column_has_the_error_of_its_own_scale(format, shape):
    scales = torch.outer(*((3 * randn(count, seed=count)).exp() for count in shape))
    matrix = randn(*shape) * scales
    errors = (sent(matrix, format) - matrix) / scales / ERRORS[format]
    assert 0.8 < rms(errors) < 1.8  # Stochastic rounding has 1.4.
    assert max(rms(errors, 0).max(), rms(errors, 1).max()) < 4 * rms(errors)


@formats
@given(st.integers(2, 40), st.integers(2, 200), st.integers(0, 300), st.integers(0, 99))
def test_rows_and_columns_of_zeros_stay_zero(format, rows, columns, offset, seed):
    lives = torch.outer(randn(rows, seed=seed) > 0, randn(columns, seed=seed + 1) > -1)
    arrived = sent(randn(rows, columns) * lives, format, seed, offset % (rows * columns))
    assert not arrived[~lives].any()


def awkward(kind, seed=0):
    matrix = randn(32, 96, seed=seed)
    if kind == "loud column":
        matrix[:, 3] *= 1e5
    elif kind == "loud row":
        matrix[3] *= 1e5
    else:
        matrix += 300 * torch.eye(32, 96)
    return matrix


@pytest.mark.parametrize("kind", ["loud column", "loud row", "loud diagonal"])
@pytest.mark.parametrize("format", ["int4", "nf4", "fp4_e2m1"])
def test_the_mean_of_many_messages_is_the_matrix(format, kind):
    errors = torch.stack([sent(awkward(kind), format, n) for n in range(200)]) - awkward(kind)
    in_standard_errors = errors.mean(0) / errors.std(0) * len(errors) ** 0.5
    assert 0.9 < rms(in_standard_errors) < 1.1


@pytest.mark.parametrize("kind", ["loud column", "loud row"])
@pytest.mark.parametrize("format", ["rot2", "rot1"])
def test_the_rot_formats_keep_the_whole_of_quiet_values_beside_a_loud_line(format, kind):
    matrices = [awkward(kind, seed) for seed in range(200)]
    quiet = torch.stack(matrices)[:, 4:, 4:]
    arrived = torch.stack([sent(each, format, n) for n, each in enumerate(matrices)])[:, 4:, 4:]
    shares = (arrived * quiet).sum((0, 1)) / quiet.square().sum((0, 1))
    assert shares.mean() == pytest.approx(1, abs=0.01)
    assert shares.min() > 0.9


@pytest.mark.parametrize("columns", [2, 5, 12, 256])
@pytest.mark.parametrize("format", ["rot3", "rot2", "rot1"])
def test_the_rot_formats_have_little_bias_however_few_columns_are_used(format, columns):
    matrix = pad(randn(32, columns), (0, 256 - columns))
    errors = torch.stack([sent(matrix, format, n) for n in range(400)]) - matrix
    bias = 0.04 if columns == 2 else 0.005  # Two values stay on a lattice through both rotations.
    assert rms(errors.mean(0)) < 1.2 * rms(errors) / 400**0.5 + bias * rms(matrix)


@pytest.mark.parametrize("kind", ["half empty", "sparse", "triangular"])
def test_a_matrix_that_is_no_product_of_two_vectors_has_an_error_of_its_own_size(kind):
    matrix = randn(128, 128)
    if kind == "half empty":
        matrix[:64, 64:], matrix[64:, :64] = 0, 1e-6 * matrix[64:, :64]
    elif kind == "sparse":
        matrix *= (randn(128, 128, seed=1) > 2) * (2 * randn(128, 128, seed=2)).exp()
    else:
        matrix = matrix.triu()
    assert rms(sent(matrix, "int4") - matrix) < 2 * ERRORS["int4"] * rms(matrix)


@pytest.mark.parametrize("exponent", [-100, -60, 16, 100])
def test_gradients_of_any_size_arrive(exponent):
    matrix = randn(128, 128) * 2.0**exponent
    assert rms(sent(matrix, "int4") - matrix) < 1.1 * ERRORS["int4"] * rms(matrix)


@pytest.mark.parametrize("format", [PLAIN[0], "rot1"])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("others", [0, 1e-30, 1])
def test_a_value_that_is_not_finite_stays_so(format, value, others):
    matrix = others * randn(9, 50)
    matrix[4, 7] = value
    assert not sent(matrix, format)[4, 7].isfinite()


@pytest.mark.parametrize(
    ("shape", "columns"),
    [((7, 5), 5), ((64, 32, 3, 3), 288), ((8, 256, 512), 512), ((1, 197, 768), 768), ((9,), 9)],
)
def test_a_tensor_counts_as_the_matrix_with_the_fewest_gains(shape, columns):
    assert matrix_columns(shape) == columns
