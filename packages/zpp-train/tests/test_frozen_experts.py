"""Stacks of experts as codes. The reference is one process with the same rounded weights."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
import zpp_quant
from loops import EXACT
from test_export import zpp
from zpp_train import Config, full_state_dict, prepare, save

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"vocab_size": 51, "hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 40}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
SIZES |= {"num_experts_per_tok": 2, "initializer_range": 0.2}
KINDS = {
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 48},
    "gpt_oss": {"num_local_experts": 3},  # Its experts are transposed, and have biases.
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 40},
}


def base(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def adapted(model, targets="all-linear"):
    """For Mixtral and Qwen, PEFT counts the experts among all linear layers."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def dense_copy(model):
    zpp_quant.dequantize_frozen(model := copy.deepcopy(model))
    return model


def loss_of(model, seed):
    tokens = torch.randint(51, (2, 7), generator=torch.Generator().manual_seed(seed))
    tokens = tokens.to(next(model.parameters()).device)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@pytest.mark.parametrize(
    ("kind", "implementation", "targets"),
    [
        ("mixtral", "grouped_mm", "all-linear"),
        ("mixtral", "grouped_mm", ["q_proj"]),
        ("mixtral", "eager", "all-linear"),
        ("qwen3_moe", "batched_mm", "all-linear"),
        ("gpt_oss", "grouped_mm", "all-linear"),
        ("gpt_oss", "eager", "all-linear"),
        ("llama4_text", "eager", ["q_proj"]),
    ],
)
def test_experts_compute_what_their_decoded_weights_would(kind, implementation, targets):
    model, saved = adapted(base(kind, experts_implementation=implementation), targets), []
    names = zpp_quant.quantize_frozen(model, "nf4")
    assert sum(".experts." in name for name in names) == 2

    def results(model):
        trained = [p for p in model.parameters() if p.requires_grad]
        return loss_of(model, 0), torch.autograd.grad(loss_of(model, 1), trained)

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = results(model)
    assert_close(found, results(dense := dense_copy(model)), rtol=1e-4, atol=1e-4)
    if implementation != "batched_mm":  # which copies an expert for each token
        shapes = {dense.get_parameter(name).shape[-2:] for name in names if ".experts." in name}
        kept = {t.shape[-2:] for t in saved if t.is_floating_point()}
        assert not kept & (shapes | {shape[::-1] for shape in shapes})
    with pytest.raises(RuntimeError, match="dequantize_frozen"):
        model.merge_and_unload()


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)


def train(folder, kind, implementation, settings):
    with torch.device("meta"):
        model = adapted(base(kind, experts_implementation=implementation))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config, sources = Config(frozen="nf4", **EXACT, **settings), [folder / "base", folder / "lora"]
    model, optimizer = prepare(model, sgd(model), config, pretrained=sources)
    for step in range(2):
        optimizer.backward(loss_of(model, 10 * step + dist.get_rank()))
        optimizer.step()
    save(folder / "saved", model, optimizer, include_frozen=False)
    return full_state_dict(model)


@pytest.mark.parametrize(
    ("kind", "implementation", "settings"),
    [("mixtral", "eager", {"layout": "world"}), ("qwen3_moe", "grouped_mm", {})],
)
def test_adapters_over_experts_train_as_in_one_process(kind, implementation, settings, tmp_path):
    (plain := base(kind)).save_pretrained(tmp_path / "base")
    (plain := adapted(plain)).save_pretrained(tmp_path / "lora")
    # The simulated GPU lacks a histogram of integers, which transformers' grouped_mm takes there.
    backend = {"backend": "gloo"} if implementation == "grouped_mm" else {}
    state = ranks.run(2, 2, train, tmp_path, kind, implementation, settings, **backend)[0]
    names = zpp_quant.quantize_frozen(plain, "nf4")
    optimizer = sgd(plain := dense_copy(plain))
    for step in range(2):
        (sum(loss_of(plain, 10 * step + rank) for rank in range(4)) / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(state, plain.state_dict(), rtol=1e-4, atol=1e-5)
    assert all(torch.equal(state[name], plain.get_parameter(name)) for name in names)
    zpp("export", tmp_path / "saved", tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base(kind), tmp_path / "adapter").state_dict()
    assert all(torch.equal(loaded[name], state[name]) for name in state if "lora_" in name)
