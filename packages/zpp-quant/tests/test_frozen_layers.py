import copy
import operator

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from zpp_quant import (
    FrozenLayer,
    _frozen_product,
    _ops,
    dequantize_frozen,
    quantize,
    quantize_frozen,
)


class ScaledEmbedding(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head = ScaledEmbedding(50, 40), nn.Linear(40, 50, bias=False)
        self.head.weight = self.tokens.weight
        self.up, self.down = nn.Linear(40, 133), nn.Linear(133, 40)
        self.attention = nn.MultiheadAttention(40, 2)  # it reads its projection's weight itself
        self.small = nn.Linear(40, 8)
        self.requires_grad_(False)
        self.adapter = nn.Linear(40, 40)
        self.up.bias.requires_grad_(True)

    def forward(self, tokens):
        x = self.adapter(self.tokens(tokens))
        x = self.down(self.up(x).relu_())
        x = x + self.attention(x, x, x)[0]
        return self.head(x).float().square().mean() + self.small(x).float().mean()


NAMES = ["tokens.weight", "up.weight", "down.weight", "attention.out_proj.weight"]
TOKENS = torch.arange(24).view(4, 6)


def pair(format="int8", dtype=torch.float32, device="cpu"):
    """A quantized model, and a dense one with the same rounded weights."""
    model, dense = Model().to(device, dtype), Model().to(device, dtype)
    assert quantize_frozen(model, format, embeddings=format) == NAMES
    for name in NAMES:
        dense.get_parameter(name).copy_(operator.attrgetter(name)(model))
    return model, dense


def loss_and_gradients(model, call=None):
    loss = (model if call is None else call)(TOKENS.to(model.adapter.weight.device))
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", ["int8", "int4", "nf4", "fp8_e4m3", "fp6_e3m2", "rot3"])
def test_a_frozen_model_computes_what_its_decoded_weights_would(format, dtype, device):
    assert_close(*map(loss_and_gradients, pair(format, dtype, device)))


def test_autocast_gives_the_dense_result():
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(*map(loss_and_gradients, pair()), rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant):
    layer, x = pair()[0].up, torch.randn(3, 40, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).square().sum(), x)
    checkpoint(layer, x, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(x.grad, expected)


def test_a_compiled_model_gives_the_same_result():
    model, dense = pair()
    compiled = torch.compile(model, backend="aot_eager")
    assert_close(loss_and_gradients(model, compiled), loss_and_gradients(dense))


def conv1d():
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(70, 40)
    nn.init.normal_(layer.bias)
    return layer


@pytest.mark.parametrize("build", [lambda: nn.Linear(40, 70), conv1d], ids=["Linear", "Conv1D"])
def test_backward_keeps_the_codes_and_no_decoded_weight(build):
    layer, x, saved = build(), torch.randn(2, 3, 40, requires_grad=True), []
    layer.weight.requires_grad_(False)
    assert quantize_frozen(layer, "int8") == ["weight"]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = layer(x)
    assert [tensor.dtype for tensor in saved] == [torch.uint8, torch.int32]
    gradients = torch.autograd.grad(output.square().sum(), (x, layer.bias))
    dequantize_frozen(layer)
    assert_close(output, layer(x))
    assert_close(gradients, torch.autograd.grad(layer(x).square().sum(), (x, layer.bias)))


def test_an_embedding_decodes_only_the_rows_looked_up(monkeypatch):
    model, decoded, decode = pair()[0], [], _ops.decode
    monkeypatch.setattr(_ops, "decode", lambda *a: (decoded.append(a[1].shape), decode(*a)))
    model.tokens(torch.tensor([[3, 7]]))
    assert decoded == [(1, 2, 40)]
    for token in (-1, 50):
        with pytest.raises(IndexError):
            model.tokens(torch.tensor([token]))


def test_a_second_call_finds_only_what_was_frozen_since():
    model = pair()[0]
    codes = model.up.weight_codes
    assert quantize_frozen(model, "int4") == []
    model.adapter.requires_grad_(False)
    assert quantize_frozen(model, "int4", dry_run=True) == ["adapter.weight"]
    assert not isinstance(model.adapter, FrozenLayer)
    assert quantize_frozen(model, "int4") == ["adapter.weight"]
    assert model.up.weight_codes is codes


def test_the_way_back_restores_classes_names_order_and_ties():
    model, dense = pair()
    assert model.head.weight_codes is model.tokens.weight_codes
    dequantize_frozen(model)
    assert list(map(type, model.modules())) == list(map(type, dense.modules()))
    assert list(model.state_dict()) == list(dense.state_dict())
    assert_close(model.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert model.head.weight is model.tokens.weight
    assert not model.up.weight.requires_grad


def test_a_weight_that_something_else_holds_too_stays_dense():
    model = Model()
    model.shared = model.up.weight
    assert "up.weight" not in quantize_frozen(model, "int8")


def test_casts_and_copies_leave_the_scales_alone():
    model = pair()[0]
    cast = copy.deepcopy(model).bfloat16()
    assert torch.equal(cast.up.weight_scales, model.up.weight_scales)
    assert torch.equal(cast.up.weight, model.up.weight.bfloat16())
    assert copy.deepcopy(model).double()(TOKENS).item() == pytest.approx(model(TOKENS).item())


@pytest.mark.parametrize(("format", "version"), [("int8", 1), ("nf4", 2)])
def test_a_state_dict_loads_only_into_its_own_format(format, version):
    model = pair(format)[0]
    state = model.state_dict()
    assert f"up.weight_scales_{format}_v{version}" in state
    with torch.device("meta"):
        empty = Model()
    quantize_frozen(empty, format, embeddings=format)
    empty.load_state_dict(state, assign=True)
    assert torch.equal(empty(TOKENS), model(TOKENS))
    with pytest.raises(RuntimeError, match="weight_codes_int4_v2"):
        pair("int4")[0].load_state_dict(state)


@pytest.mark.parametrize(("format", "block_size"), [("int8", 128), ("rot3", 128), ("nf4", 64)])
def test_what_is_not_fitted_is_stored_as_quantize_gives_it(format, block_size):
    model, expected = Model(), quantize(Model().up.weight, format, block_size)
    quantize_frozen(model, format, block_size)
    assert torch.equal(model.state_dict()[f"up.weight_codes_{format}_v1"], expected.codes)
    assert torch.equal(model.up.weight_scales, expected.scales.view(torch.int32))
    assert torch.equal(model.up.weight, expected.dequantize())


class Untied(Model):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(40, 50).requires_grad_(False)

    def get_output_embeddings(self):
        return self.head


@pytest.mark.parametrize(
    ("format", "given", "expected"),
    [("nf4", None, "int8"), ("fp8_e4m3", None, "fp8_e4m3"), ("int8", "int4", "int4")],
)
def test_embeddings_and_the_output_layer_keep_eight_bits_unless_told(format, given, expected):
    quantize_frozen(nn.Sequential(model := Untied()), format, embeddings=given)
    found = [repr(layer.weight).split()[2] for layer in (model.tokens, model.head, model.up)]
    assert found == [expected, expected, format]


@pytest.mark.parametrize("format", ["int8", "nf4"])
@pytest.mark.parametrize("build", [lambda: nn.Linear(40, 70), conv1d], ids=["Linear", "Conv1D"])
def test_a_large_weight_is_decoded_in_parts(build, format, monkeypatch):
    layer, x = build(), torch.randn(2, 3, 40, requires_grad=True)
    layer.weight.requires_grad_(False)
    quantize_frozen(layer, format)

    def results():
        return layer(x), torch.autograd.grad(layer(x).square().sum(), (x, layer.bias))

    expected, sizes, decode = results(), [], _ops.decode
    monkeypatch.setattr(_frozen_product, "_DECODED_ELEMENTS_ON_CPU", 1000)
    monkeypatch.setattr(_ops, "decode", lambda *a: (sizes.append(a[1].numel()), decode(*a)))
    assert_close(results(), expected)
    assert 900 < max(sizes) <= 1000


@pytest.mark.parametrize(
    "edit",
    [
        "layer.weight.data += 1",
        "layer.weight.data = other",
        "layer.weight = nn.Parameter(other)",
        "layer.weight[0] = 0",
        "layer.weight.detach().mul_(2)",
        "layer.weight.requires_grad_()",
        "layer.weight.requires_grad = True",
        "nn.init.normal_(layer.weight)",
        "torch.add(other, 1, out=layer.weight)",
    ],
)
def test_a_change_to_the_weight_raises_instead_of_being_lost(edit):
    with pytest.raises(RuntimeError, match="dequantize_frozen"):
        exec(edit, globals(), {"layer": pair()[0].up, "other": torch.zeros(133, 40)})


def test_bad_input_changes_nothing():
    model = Model()
    model.down.double()
    with pytest.raises(ValueError, match="format is 'int3'"):
        quantize_frozen(model, "int3")
    with pytest.raises(TypeError, match=r"down\.weight is torch\.float64"):
        quantize_frozen(model, "int8")
    assert not any(isinstance(module, FrozenLayer) for module in model.modules())
