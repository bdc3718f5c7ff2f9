"""Inputs and comparisons that the tests of zpp-quant share."""

import dataclasses

import pytest
import torch
from hypothesis import strategies as st

from zpp_quant import _backends, _native
from zpp_quant._formats import FORMATS
from zpp_quant._kernel_job import Action, Balance, KernelJob, run_reference
from zpp_quant._pieces import Pieces
from zpp_quant._scheme import Scheme

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CPU_KERNELS = ["avx512", "avx2", "neon", "portable"]
# The relative error on Gaussian values, in blocks of 128.
ERRORS = {
    "int8": 0.0065,
    "int4": 0.117,
    "nf4": 0.096,
    "rot3": 0.186,
    "rot2": 0.361,
    "rot1": 0.754,
    "fp8_e4m3": 0.0257,
    "fp8_e5m2": 0.0513,
    "fp6_e3m2": 0.0513,
    "fp4_e2m1": 0.109,
    "fp12_e4m7": 0.0016,
}
SHIFTS = st.sampled_from([2, 2, 0, 1, 5, 7])
ROTATING = ["rot3", "rot2", "rot1"]
PLAIN = [format for format in FORMATS if format not in ROTATING]
formats = pytest.mark.parametrize("format", FORMATS)
schemes = pytest.mark.parametrize(
    ("format", "rotate"), [(f, False) for f in PLAIN] + [(f, True) for f in FORMATS]
)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same_bits(actual, expected):
    """Equal bit patterns, except that any NaN stands for any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.isnan(), expected.isnan())
    bits = [t.float().masked_fill(t.isnan(), 0).view(torch.int32) for t in (actual, expected)]
    assert torch.equal(*bits)


def assert_same(actual, expected):
    assert repr(actual) == repr(expected)
    assert torch.equal(actual.codes, expected.codes)
    assert torch.equal(actual.scales.view(torch.int32), expected.scales.view(torch.int32))


@st.composite
def jobs(draw, format, plain=False):
    """Encoding of awkward values, or decoding of arbitrary bytes, at any alignment.

    `plain` ones are as near to Note [Plain] as the format allows, which few others are.
    """
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    action = draw(st.sampled_from([Action.ENCODE, Action.ENCODE, Action.DECODE, Action.ADD]))
    fixed, seeds = format in ROTATING, st.integers(0, 2**64 - 1)
    rotate = fixed or (not plain and draw(st.booleans()))
    scheme = Scheme(format, 1 << draw(st.integers(5, 12)), rotate, rotate * draw(seeds))
    columns = st.integers(1, 200) | st.integers(1, 9000) | st.integers(1, 160).map(lambda n: 32 * n)
    if plain:
        columns = columns.map(lambda count: count + -count % scheme.block_size)
    shape = (draw(st.integers(1, 3)), draw(columns))
    values = _values(draw, format, shape, generator).to(draw(st.sampled_from(DTYPES)))
    codes = torch.randint(256, scheme.codes_shape(shape), generator=generator, dtype=torch.uint8)
    scales = _values(draw, format, scheme.scales_shape(shape), generator)
    if draw(st.booleans()):
        scales.view(torch.int32)[0, 0] = draw(st.sampled_from([0x7FFFFFFF, -1, 0x7F800001]))
    offset = 0 if plain else draw(st.sampled_from([0, 0, 1, 3]))
    tensors = (shifted(tensor, offset) for tensor in (values, codes, scales))
    return KernelJob(action, scheme, *tensors, None if fixed or plain else draw(st.none() | seeds))


@st.composite
def balanced_jobs(draw, format):
    """Pieces of awkward matrices with gaps between them. Gains are measured, or arbitrary bytes."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    action = draw(st.sampled_from([Action.MEASURE, *Action]))
    fixed, seeds, block_size = format in ROTATING, st.integers(0, 2**64 - 1), 32 << draw(SHIFTS)
    rotate = fixed or draw(st.booleans())
    scheme = Scheme(format, block_size, rotate, rotate * draw(seeds))
    places, size = [], 0
    for _ in range(draw(st.sampled_from([1, 2, 3, 0]))):
        size += block_size * draw(st.sampled_from([0, 0, 1]))
        columns = draw(st.sampled_from([50, 8, 1, 3, 128, 333, 2100]))
        own = draw(st.sampled_from([2500, 4300, 100, 1])) + draw(st.integers(0, 40))
        places.append((size, own, columns, draw(st.integers(0, 3000))))
        size += own + -own % block_size
    pieces = Pieces(places, by_columns=draw(st.sampled_from([True, True, False])))
    size = size or block_size
    values = _values(draw, format, (1, size), generator)[0]
    values[: draw(st.integers(0, 700))] = 0
    codes, gains = (
        torch.randint(256, (count,), generator=generator, dtype=torch.uint8)
        for count in (scheme.code_bytes(size), pieces.gain_count)
    )
    scales = _values(draw, format, (1, size // block_size), generator)[0].bfloat16()
    job = KernelJob(Action.MEASURE, scheme, values, codes, scales, None, Balance(pieces, gains))
    if action is not Action.MEASURE:
        job = solved(job) if draw(st.sampled_from([True, True, False])) else job
        values = values.to(draw(st.sampled_from(DTYPES)))
        noise_seed = None if fixed else draw(st.none() | seeds)
        job = dataclasses.replace(job, action=action, values=values, noise_seed=noise_seed)
        if draw(st.booleans()):
            job = job.with_tensors(lambda tensor: torch.stack([tensor, tensor.flip(0)]))
    offset = draw(st.sampled_from([0, 0, 1, 3]))
    return job.with_tensors(lambda tensor: shifted(tensor, offset))


def _values(draw, format, shape, generator):
    values = torch.randn(shape, generator=generator)
    kind = draw(st.sampled_from(["gaussian", "any size", "many sizes", "ties", "sparse"]))
    if kind == "any size":
        values *= 2.0 ** draw(st.integers(-145, 126))
    elif kind == "many sizes":
        values *= 2.0 ** torch.randint(-30, 10, shape, generator=generator)
    elif kind == "sparse":
        values *= torch.rand(shape, generator=generator) < 0.01
    elif kind == "ties":
        levels = torch.tensor(FORMATS[format].levels, dtype=torch.float32)
        levels = levels[levels.abs() <= FORMATS[format].top].unique()
        points = torch.cat((levels, (levels[1:] + levels[:-1]) / 2))
        values = points[torch.randint(len(points), shape, generator=generator)]
        values[:, ::32] = FORMATS[format].top
    for value in draw(st.lists(st.floats(width=32), max_size=3)):
        values.view(-1)[draw(st.integers(0, values.numel() - 1))] = value
    return values


def shifted(tensor, offset):
    return tensor.new_empty(offset + tensor.numel())[offset:].view(tensor.shape).copy_(tensor)


def solved(job):
    """A copy of a job, done by the reference."""
    copy = job.copy_to(torch.device("cpu"))
    run_reference(copy)
    return copy


def assert_same_result(job, expected):
    """Inputs are compared too: they must not change."""
    what = f"{job.action.name} {job.scheme} {job.values.dtype} {tuple(job.values.shape)}"
    assert torch.equal(job.codes, expected.codes), what
    assert torch.equal(job.scales.view(torch.uint8), expected.scales.view(torch.uint8)), what
    assert not job.balance or torch.equal(job.balance.gains, expected.balance.gains), what
    assert_same_bits(job.values, expected.values)


def need_instruction_set(name):
    if name not in _native.instruction_sets():
        pytest.skip(f"this processor has no {name}")


@pytest.fixture(params=["fastest", "portable", "reference"])
def backend(request, monkeypatch):
    if request.param != "fastest":
        monkeypatch.setattr(_backends, "CPU_BACKEND", request.param)
