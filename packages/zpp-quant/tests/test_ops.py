"""The torch operators, and the public functions under torch.compile."""

import pytest
import torch
from torch._inductor import config as inductor

from quant_cases import assert_same, formats, randn
from zpp_quant import QuantizedTensor, quantize

encode, decode = torch.ops.zpp_quant.encode.default, torch.ops.zpp_quant.decode.default
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # For a few tiny kernels, trying each instruction set and precompiling headers do not pay.
    with inductor.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield


@devices
@pytest.mark.parametrize(
    ("format", "noise"), [("int8", None), ("fp6_e3m2", torch.tensor(-3)), ("rot3", None)]
)
def test_the_operators_pass_opcheck(device, format, noise):
    x = randn(3, 200).bfloat16().to(device)
    q = quantize(-x, format, 64, rotate=True, seed=5)
    arguments = (x, q.codes, q.scales, format, 64, True, 5)
    results = [torch.library.opcheck(encode, (*arguments, noise))]
    results += [torch.library.opcheck(decode, (*arguments, add)) for add in (False, True)]
    assert {status for result in results for status in result.values()} == {"SUCCESS"}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_operators_check_their_own_arguments(device):
    x, q = randn(256).to(device), quantize(randn(256), "int4")
    with pytest.raises(ValueError, match="codes has shape"):
        encode(x, q.codes, q.scales, "int8", 128, False, 0, None)
    with pytest.raises(ValueError, match="scales has shape"):
        decode(x, q.codes, q.scales, "int4", 32, False, 0, False)


@formats
def test_a_round_trip_is_one_graph(format):
    def round_trip(x):
        q = quantize(x.t() * 2, format, 64)
        return q, q.dequantize(torch.float32) + 1

    x = randn(200, 3).half()
    q, result = torch.compile(round_trip, fullgraph=True, backend="aot_eager")(x)
    assert_same(q, round_trip(x)[0])
    assert torch.equal(result, round_trip(x)[1])


@devices
def test_inductor_compiles_rows_out_and_add_to(device):
    def step(x, out, rows, total):
        q = quantize(x.t() * 2, "int4", rotate=True, seed=2**63 + 1, out=out)
        QuantizedTensor.cat(q.chunk(2)[::-1]).add_to(total)
        return q.dequantize(rows=rows) * 2, q[1:].dequantize()

    def run(function):
        x, out = randn(200, 4).to(device), QuantizedTensor.empty((4, 200), "int4", device=device)
        total = torch.ones(4, 200, device=device)
        return out, total, *function(x, out, torch.tensor([3, 0], device=device), total)

    (out, *results), (expected_out, *expected) = run(torch.compile(step, fullgraph=True)), run(step)
    assert_same(out, expected_out)
    assert all(map(torch.equal, results, expected))


def test_new_shapes_and_seeds_do_not_recompile_for_ever():
    def round_trip(x, seed):
        return quantize(x, "int4", rotate=True, rounding="stochastic", seed=seed).dequantize()

    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=3):
        for seed in range(2, 10):
            x = randn(seed, 150 * seed)
            assert torch.equal(compiled(x, seed), round_trip(x, seed))


def test_compiled_stochastic_rounding_without_a_seed_is_fresh_on_every_call():
    @torch.compile(fullgraph=True)
    def twice(x):
        return [quantize(x, "int4", rounding="stochastic").codes for _ in range(2)]

    assert len(torch.stack(twice(randn(256)) + twice(randn(256))).unique(dim=0)) == 4


def test_gradients_flow_past_a_compiled_frozen_weight():
    q, x = quantize(randn(8, 128), "nf4"), randn(2, 128).requires_grad_()
    layer = torch.compile(lambda x: x @ q.dequantize().t(), fullgraph=True, backend="aot_eager")
    layer(x).sum().backward()
    assert torch.allclose(x.grad, q.dequantize().sum(0).expand(2, -1), atol=1e-6)


def test_a_compiled_backward_can_quantize_and_decode():
    class Frozen(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x @ q.dequantize().t()

        @staticmethod
        def backward(ctx, gradient):
            return quantize(gradient, "int8").dequantize() @ q.dequantize()

    q, x = quantize(randn(8, 128), "nf4"), randn(2, 128).requires_grad_()
    torch.compile(lambda x: Frozen.apply(x), fullgraph=True, backend="aot_eager")(
        x
    ).sum().backward()
    assert torch.allclose(x.grad, q.dequantize().sum(0).expand(2, -1), atol=1e-5)


@pytest.mark.parametrize(
    ("pick", "index"),
    [
        (lambda q, i: q[i], int),
        (lambda q, i: q[i : i + 2], int),
        (lambda q, i: q[i], torch.tensor),
        (lambda q, i: QuantizedTensor.cat([q, q[i:]]), int),
    ],
)
def test_new_rows_do_not_recompile_for_ever(pick, index):
    compiled = torch.compile(
        lambda q, i: pick(q, i).dequantize(), fullgraph=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(recompile_limit=3):
        for i in range(2, 8):
            q = quantize(randn(10 + i, 200), "int4")
            assert torch.equal(compiled(q, index(i)), pick(q, i).dequantize())


def test_inductor_takes_seeds_of_all_64_bits():
    def codes(x, seed):
        return quantize(x, "int4", rounding="stochastic", seed=seed).codes

    compiled = torch.compile(codes, fullgraph=True)
    for seed in (5, 2**63 + 1, 2**64 - 1):
        assert torch.equal(compiled(randn(256), seed), codes(randn(256), seed))


def test_an_exported_module_gives_the_same_values():
    class Rounding(torch.nn.Module):
        def forward(self, x):
            return quantize(x, "fp6_e3m2").dequantize()

    exported = torch.export.export(Rounding(), (randn(3, 200),)).module()
    assert torch.equal(exported(randn(3, 200, seed=1)), Rounding()(randn(3, 200, seed=1)))
