import os
import sys
import threading
from pathlib import Path

import pytest
import torch

import ranks
from quant_cases import (
    DTYPES,
    ERRORS,
    PLAIN,
    ROTATING,
    assert_same,
    assert_same_bits,
    backend,  # noqa: F401
    formats,
    randn,
    schemes,
)
from zpp_quant import QuantizedTensor, _backends, _core, _native, quantize
from zpp_quant._formats import FORMATS

on_each_backend = pytest.mark.usefixtures("backend")


def assert_within_bound(x, q):
    """Half the widest step for each element; rotation keeps a bound for the root mean square."""
    decoded, format = q.dequantize(torch.float32), FORMATS[q.format]
    assert decoded.shape == x.shape
    levels = torch.tensor(format.levels, dtype=torch.float64)
    half_step = levels[levels.abs() <= format.top].unique().diff().max() / format.top / 2 * 1.001
    x, decoded = (torch.atleast_1d(t).double().split(q.block_size, -1) for t in (x, decoded))
    for block, result in zip(x, decoded, strict=True):
        if not block.numel():
            continue
        error, peak = result - block, block.abs().amax(-1)
        if q.format in ROTATING:
            assert (error.norm(dim=-1) <= 2 * ERRORS[q.format] * block.norm(dim=-1)).all()
        elif q.rotate:
            assert (error.square().mean(-1).sqrt() <= half_step * peak * 32**0.5).all()
        else:
            assert (error.abs().amax(-1) <= half_step * peak).all()


@on_each_backend
@schemes
def test_any_shape_comes_back_within_the_bound(format, rotate):
    for shape in [(), (0,), (3, 0), (0, 5), (1,), (2305,), (2, 3, 131)]:
        x = randn(*shape)
        q = quantize(x, format, rotate=rotate)
        assert_within_bound(x, q)
        if shape:
            assert q.codes.shape == (*shape[:-1], -(-shape[-1] * FORMATS[format].bits // 8))
            assert q.scales.shape == (*shape[:-1], -(-shape[-1] // 128))


@formats
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_every_block_size_gives_the_bytes_of_the_reference(format, rounding, monkeypatch):
    options = (
        {"rounding": rounding, "seed": 9}
        if (format in PLAIN, rounding) == (True, "stochastic")
        else {}
    )
    x = randn(3, 8192).half()
    sizes = [32, 64, 128, 256, 512, 1024, 2048, 4096]
    fast = [quantize(x, format, size, **options) for size in sizes]
    monkeypatch.setattr(_backends, "CPU_BACKEND", "reference")
    for size, q in zip(sizes, fast, strict=True):
        assert_same(q, quantize(x, format, size, **options))


@on_each_backend
@schemes
def test_a_strided_view_gives_the_bytes_of_its_copy(format, rotate):
    negated = torch.complex(randn(200), randn(200)).conj().imag
    for view in (randn(200, 3).t(), randn(3, 400)[:, ::2], randn(1, 200).expand(3, 200), negated):
        assert_same(
            *(quantize(x, format, rotate=rotate) for x in (view, view.clone().contiguous()))
        )


@on_each_backend
@schemes
def test_a_zero_block_has_a_finite_scale_and_decodes_to_zeros(format, rotate):
    x = randn(3, 128)
    x[1] = 0
    for values in (x.flatten(), torch.zeros(384)):
        q = quantize(values, format, rotate=rotate)
        assert q.scales.isfinite().all()
        assert torch.equal(q.dequantize()[128:256], x[1])


@on_each_backend
@schemes
def test_a_non_finite_value_spoils_its_own_block_only(format, rotate):
    for value in (torch.inf, -torch.inf, torch.nan):
        x = randn(384)
        expected = quantize(x, format, rotate=rotate).dequantize()
        x[200], expected[128:256] = value, torch.nan
        for dtype in DTYPES:
            assert_same_bits(
                quantize(x, format, rotate=rotate).dequantize(dtype), expected.to(dtype)
            )


@on_each_backend
@schemes
def test_bf16_far_outside_the_range_of_fp16_is_within_the_bound(format, rotate):
    for size in (1e30, 1, 1e-30):
        x = (randn(300) * size).bfloat16()
        q = quantize(x, format, rotate=rotate)
        assert q.dequantize().dtype == torch.bfloat16
        assert_within_bound(x, q)


@on_each_backend
@pytest.mark.parametrize("format", PLAIN)
def test_the_largest_float_stays_finite(format):
    for dtype in DTYPES:
        x = torch.full((128,), torch.finfo(dtype).max, dtype=dtype)
        assert torch.allclose(quantize(x, format).dequantize(), x, rtol=1e-6)


@on_each_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_and_written_exactly(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 32)
    total = quantize(torch.zeros_like(values), "int8").add_to(values.clone())
    assert_same_bits(total, values + 0)


def test_rotation_spreads_outliers_and_seeds_are_independent():
    x = randn(64, 128)
    x[:, 5] *= 50
    plain = (quantize(x, "int4").dequantize() - x).norm()
    errors = [quantize(x, "int4", rotate=True, seed=seed).dequantize() - x for seed in range(16)]
    assert errors[0].norm() < plain / 2
    assert torch.stack(errors).mean(0).norm() < errors[0].norm() / 3


def test_stochastic_rounding_follows_its_seed_or_else_torchs_generator():
    def codes(**seed):
        return quantize(randn(128).repeat(2, 1), "int4", rounding="stochastic", **seed).codes

    assert torch.equal(codes(seed=2**64 - 1), codes(seed=2**64 - 1))
    assert not torch.equal(codes(seed=1), codes(seed=2))
    assert not torch.equal(*codes(seed=1))
    torch.manual_seed(0)
    first, second = codes(), codes()
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(codes(), first)


@schemes
def test_codes_and_scales_can_be_taken_apart_and_put_together(format, rotate):
    q = quantize(randn(5, 201).half(), format, 64, rotate=rotate, seed=4 * rotate)
    names = ("format", "shape", "dtype", "block_size", "rotate", "seed")
    again = QuantizedTensor(q.codes.clone(), q.scales.clone(), **{n: getattr(q, n) for n in names})
    assert torch.equal(again.dequantize(), q.dequantize())


@on_each_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_add_to_sums_in_fp32_and_rounds_once(dtype):
    q, base = quantize(randn(300), "int4"), randn(300, seed=1).to(dtype)
    expected = (base.float() + q.dequantize()).to(dtype)
    assert torch.equal(q.add_to(base), expected)


def test_out_is_reused_and_takes_the_new_seed():
    x, out = randn(256).half(), QuantizedTensor.empty((256,), "int4")
    assert quantize(x, "int4", rotate=True, seed=7, out=out) is out
    assert_same(out, quantize(x, "int4", rotate=True, seed=7))


@on_each_backend
def test_autograd_notices_when_a_saved_tensor_is_overwritten():
    weight, saved = randn(128).requires_grad_(), randn(128)
    loss = (weight * saved).sum()
    quantize(weight, "int8").add_to(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_works_in_inference_mode_and_on_the_meta_device():
    expected = quantize(randn(300), "nf4").dequantize()
    with torch.inference_mode():
        assert torch.equal(quantize(randn(300), "nf4").dequantize(), expected)
    q = quantize(torch.empty(2**20, 2**20, device="meta"), "int4")
    assert (q.nbytes, q.dequantize().shape) == (2**40 * 4.25 / 8, (2**20, 2**20))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@formats
def test_threads_change_no_byte(format, threads):
    x, results = randn(7, 50_001), []
    for count in (1, 5):
        threads(count)
        q = quantize(
            x, format, **({"rounding": "stochastic", "seed": 1} if format in PLAIN else {})
        )
        results.append((q, q.add_to(x.clone())))
    assert_same(results[0][0], results[1][0])
    assert torch.equal(results[0][1], results[1][1])


def threads_started_by_a_call(count):
    x, tasks = torch.zeros(1 << 20), Path("/proc/self/task")
    out = quantize(x, "int8")
    torch.set_num_threads(count)
    before = set(tasks.iterdir())
    quantize(x, "int8", out=out)
    return len(set(tasks.iterdir()) - before)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("count", [1, 3])
def test_a_call_uses_as_many_threads_as_torch(count):
    assert ranks.run(1, 1, threads_started_by_a_call, count, backend=None) == [count - 1]


def test_other_python_threads_run_during_a_call(monkeypatch):
    """With the GIL held, no thread could see some scales written and others not."""
    x = torch.ones(1 << 24)
    out = quantize(x, "rot3")
    scales, seen_half_done = out.scales.numpy(), False
    monkeypatch.setattr(_backends, "CPU_BACKEND", "portable")
    for _ in range(20):
        scales[:] = 0
        thread = threading.Thread(target=lambda: quantize(x, "rot3", out=out))
        thread.start()
        while thread.is_alive():
            seen_half_done |= scales[0] != 0 and scales[-1] == 0
        if seen_half_done:
            return
    pytest.fail("the main thread never ran during a call")


def freed(size=0):
    x = randn(256)
    x.untyped_storage().resize_(size)
    return x


def assembled(q, **changes):
    parts = {"codes": q.codes, "scales": q.scales, "format": q.format, "shape": q.shape}
    return QuantizedTensor(**parts | changes)


def unaligned():
    return torch.frombuffer(bytearray(1025), dtype=torch.float32, offset=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, q: quantize(x, "int5"), "format is 'int5'"),
        (lambda x, q: quantize(x, ["int4"]), r"format is \['int4'\]"),
        (lambda x, q: quantize(x, "int4", 48), "block_size is 48"),
        (lambda x, q: quantize(x, "int4", 8192), "block_size is 8192"),
        (lambda x, q: quantize(x, "int4", seed=1), "seed has no effect"),
        (lambda x, q: quantize(x, "int4", rotate=True, seed=-1), "seed is -1"),
        (lambda x, q: quantize(x, "int4", rounding="stochastic", seed=2**64), "seed is 1844"),
        (lambda x, q: quantize(x, "int4", rounding="up"), "rounding is 'up'"),
        (lambda x, q: quantize(x, "rot2", rounding="stochastic"), "rot2 has no stochastic"),
        (lambda x, q: quantize(x, "rot2", rotate=False), "rot2 always rotates"),
        (lambda x, q: quantize(x.double(), "int4"), "x is torch.float64"),
        (lambda x, q: quantize(x.tolist(), "int4"), "x is a list"),
        (lambda x, q: quantize(x.to_sparse(), "int4"), "must be dense"),
        (lambda x, q: quantize(freed(), "int4"), "memory was freed"),
        (lambda x, q: quantize(freed(1000), "int4"), "memory was freed"),
        (lambda x, q: quantize(x, "int8", out=q), "out has format int4"),
        (lambda x, q: quantize(x, "int4", out=x), "out is a Tensor"),
        (lambda x, q: quantize(x[:128], "int4", out=q), "out has shape"),
        (lambda x, q: quantize(x.to("meta"), "int4", out=q), "out has device cpu"),
        (lambda x, q: q.dequantize(torch.int8), "dtype is torch.int8"),
        (lambda x, q: q.dequantize(out=x[:255]), "out has shape"),
        (lambda x, q: q.dequantize(out=x.double()), "out is torch.float64"),
        (lambda x, q: q.dequantize(torch.bfloat16, out=x), "out is torch.float32"),
        (lambda x, q: q.dequantize(out=x.to("meta")), "out is on meta"),
        (lambda x, q: q.dequantize(out=freed()), "memory was freed"),
        (lambda x, q: q.dequantize(out=unaligned()), "not aligned"),
        (lambda x, q: q.add_to(x[:1].expand(256)), "must be contiguous"),
        (lambda x, q: q.add_to(x.requires_grad_()), "out requires grad"),
        (lambda x, q: q.to(torch.float16), "call dequantize"),
        (lambda x, q: assembled(q, scales=x[:2]).add_to(x), "share memory"),
        (lambda x, q: assembled(q, shape=(300,)), "codes has shape"),
        (lambda x, q: assembled(q, scales=q.scales.half()), "scales is torch.float16"),
        (lambda x, q: (q.scales.resize_(1), q.dequantize()), "scales has shape"),
        (lambda x, q: torch.add(x, q), "add does not take a QuantizedTensor"),
    ],
)
def test_bad_input_is_refused_by_name_before_native_code_runs(call, message, monkeypatch):
    x = randn(256)
    q = quantize(x, "int4")
    monkeypatch.setattr(_core, "run_cpu", lambda *_: pytest.fail("native code ran"))
    with pytest.raises((TypeError, ValueError), match=message):
        call(x, q)


def test_kernels_that_are_wrong_are_refused_on_every_use(monkeypatch):
    def one_bit_off(instruction_set, job):
        run_cpu(instruction_set, job)
        job.codes.view(-1)[-1] ^= 1

    run_cpu, out = _native.run_cpu, QuantizedTensor.empty((128,), "int8")
    out.codes.zero_()
    _backends._backend.cache_clear()
    monkeypatch.setattr(_native, "run_cpu", one_bit_off)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="int8 kernel on cpu differs from the reference"):
            quantize(randn(128), "int8", out=out)
    assert not out.codes.any()


def test_the_self_check_ignores_torchs_defaults_and_leaves_its_generator_alone():
    _backends._backend.cache_clear()
    x, state = randn(128), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast("cpu"):
            assert all(quantize(x, format).scales.isfinite() for format in FORMATS)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(not os.environ.get("ZPP_TEST_HUGE"), reason="needs 7 GB: set ZPP_TEST_HUGE=1")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("shape", [(2**31 + 256,), (2**19, 4100)])
def test_the_last_block_of_more_than_2_to_the_31_elements_is_right(device, shape):
    x = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    tail = x[-128:] if len(shape) == 1 else x[-1]
    expected = quantize(tail.copy_(randn(len(tail))), "fp6_e3m2").dequantize()
    q = quantize(x, "fp6_e3m2")
    q.dequantize(out=x.zero_())
    assert torch.equal(tail, expected)
