"""transformers and PEFT, on tiny models that the tests build and save themselves."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
import zpp_quant
from loops import EXACT, both_layouts, sgd
from zpp_train import Config, full_state_dict, prepare

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings)")
TOKENS = {"vocab_size": 67, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def build(kind):
    if kind == "t5":
        config = transformers.T5Config(
            **TOKENS, d_model=32, d_kv=16, d_ff=48, num_layers=2, num_heads=2, dropout_rate=0.0
        )
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config)
    if kind == "gpt2":
        dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = transformers.GPT2Config(**TOKENS, **dropouts, n_embd=32, n_layer=2, n_head=2)
        return transformers.GPT2LMHeadModel(config)
    if kind == "GPTNeoX":
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
        config = transformers.GPTNeoXConfig(**TOKENS, **sizes, num_attention_heads=2)
        return transformers.AutoModelForCausalLM.from_config(config)
    config = transformers.LlamaConfig(
        **TOKENS,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    return transformers.LlamaForCausalLM(config)


def saved(kind, folder):
    torch.manual_seed(0)
    model = build(kind)
    model.save_pretrained(folder, max_shard_size="30KB")
    return model


def with_lora(model, **options):
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    options = {"target_modules": "all-linear"} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type=task, **options))


def tokens(step, rank):
    return torch.randint(3, 67, (2, 9), generator=torch.Generator().manual_seed(10 * step + rank))


def loss_of(model, step, rank):
    return model(input_ids=tokens(step, rank), labels=tokens(step, rank)).loss


def generated(model, rank):
    """Each rank asks for another length."""
    return model.generate(input_ids=tokens(7, rank), max_new_tokens=2 + rank, do_sample=False)


def fine_tune(kind, folder, config, lora, reentrant=None):
    with torch.device("meta"):
        model = build(kind)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = model if lora is None else with_lora(model, **lora)
    model, optimizer = prepare(model, sgd(model), Config(**config), pretrained=folder)
    start, rank = full_state_dict(model), dist.get_rank()
    first = generated(model.eval(), rank)
    for step in range(3):
        optimizer.backward(loss_of(model.train(), step, rank))
        optimizer.step()
    last = generated(model.eval(), rank)
    dist.barrier()  # which a rank that is still generating would never reach
    adapter = full_state_dict(model, include_frozen=False)
    if lora is not None and rank == 0:
        model.save_pretrained(folder / "adapter", state_dict=adapter)
    return {"start": start, "end": full_state_dict(model), "generated": (first, last)}


def rounded(model, format):
    zpp_quant.quantize_frozen(model, format)
    zpp_quant.dequantize_frozen(model)
    return model


@pytest.mark.parametrize(("layout", "stage"), [("node", 3), ("world", 3), ("node", 2)])
@pytest.mark.parametrize(
    ("kind", "lora", "reentrant"),
    [
        ("llama", None, None),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}, False),
        ("gpt2", {"modules_to_save": ["lm_head"]}, True),
        ("t5", {}, None),
    ],
    ids=["llama-full", "llama-lora", "gpt2-lora", "t5-lora"],
)
def test_fine_tuning_and_generating_match_one_process(
    kind, lora, reentrant, layout, stage, tmp_path
):
    plain = saved(kind, tmp_path)
    config = EXACT | {"layout": layout, "stage": stage, "frozen": None if lora is None else "int8"}
    results = ranks.run(2, 2, fine_tune, kind, tmp_path, config, lora, reentrant)

    start = results[0]["start"]
    plain = plain if lora is None else rounded(with_lora(plain, **lora), "int8")
    adapters = {name: value for name, value in start.items() if "lora_" in name}
    assert_close(start, plain.state_dict() | adapters, rtol=0, atol=0)
    assert sum(bool(value.any()) for value in adapters.values()) == len(adapters) / 2
    plain.load_state_dict(start)
    first, optimizer = [generated(plain.eval(), rank) for rank in range(4)], sgd(plain)
    for step in range(3):
        for rank in range(4):
            (loss_of(plain.train(), step, rank) / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(results[0]["end"], plain.state_dict(), rtol=1e-5, atol=1e-5)
    for rank, result in enumerate(results):
        assert_close(result["generated"], (first[rank], generated(plain.eval(), rank)))
    if lora is not None:
        reopened = peft.PeftModel.from_pretrained(build(kind), tmp_path / "adapter")
        ours = {n: p for n, p in plain.named_parameters() if p.requires_grad}
        assert_close({n: reopened.get_parameter(n) for n in ours}, ours, rtol=1e-5, atol=1e-5)


def continue_from(folder, lora):
    with torch.device("meta"):
        model = with_lora(build("gpt2"), **lora)
    sources = [folder, folder / "adapter"]
    return full_state_dict(prepare(model, sgd(model), Config(**EXACT), pretrained=sources)[0])


def test_a_trained_adapter_loads_beside_its_base(tmp_path):
    lora = {"target_modules": ["c_attn", "wpe"], "modules_to_save": ["lm_head"]}
    plain = with_lora(saved("gpt2", tmp_path), **lora)
    for parameter in plain.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    plain.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    state = ranks.run(1, 2, continue_from, tmp_path, lora)[0]
    assert_close(state, plain.state_dict(), rtol=0, atol=0)


def load_unusual_models(folder):
    def load(kind, lora=None, sources=(), **options):
        with torch.device("meta"):
            model = build(kind)
        model = model if lora is None else with_lora(model, **lora)
        sources = [folder / name for name in (kind, *sources)]
        return prepare(model, sgd(model), Config(**EXACT), pretrained=sources, **options)[0]

    for arguments, options, message in [
        (("llama", {"layer_replication": [(1, 2), (0, 1)]}), {}, "layer_replication"),
        (("llama", {"lora_alpha": 3}, ["adapter"]), {}, "lora_alpha is 3 in the model but 8"),
        (("llama", {"target_modules": ["q_proj"]}, ["adapter"]), {}, "no place for"),
        (("llama", None, ["adapter"]), {}, "holds an adapter, but the model has 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(*arguments, **options)
    return full_state_dict(load("GPTNeoX"))


def test_renamed_tensors_load_and_what_would_load_wrongly_is_refused(tmp_path):
    plain = {kind: saved(kind, tmp_path / kind) for kind in ("GPTNeoX", "llama")}
    with_lora(plain["llama"]).save_pretrained(tmp_path / "adapter")
    state = ranks.run(1, 1, load_unusual_models, tmp_path)[0]
    assert_close(state, plain["GPTNeoX"].state_dict(), rtol=0, atol=0)


def merge_in_place():
    torch.manual_seed(0)
    model = with_lora(
        build("GPTNeoX"), init_lora_weights=False, target_modules=["dense", "lm_head"]
    )
    model, _ = prepare(model, sgd(model), Config(layout="world", **EXACT))
    start = full_state_dict(model)
    with torch.no_grad():
        before = loss_of(model, 0, 0), generated(model, 0)
        model.merge_adapter()
        assert torch.equal(generated(model, 0), before[1])
        assert_close(loss_of(model, 0, 0), before[0], rtol=1e-5, atol=0)
        model.unmerge_adapter()
        assert_close(loss_of(model, 0, 0), before[0], rtol=1e-5, atol=0)
    assert_close(full_state_dict(model), start)


def test_merging_into_dense_shards_reaches_the_hpz_copy():
    ranks.run(2, 2, merge_in_place)


def train_mixed_dtypes(layout):
    torch.manual_seed(0)
    model = with_lora(build("llama").bfloat16())
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16, torch.float32}
    model, optimizer = prepare(model, sgd(model), Config(layout=layout, frozen="int8"))
    start, losses = full_state_dict(model), []
    for _ in range(4):
        optimizer.backward(loss := loss_of(model, 0, dist.get_rank()))
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    return start, full_state_dict(model)


@both_layouts
def test_a_bf16_base_with_fp32_adapters_trains_only_the_adapters_and_merges(layout):
    start, end = ranks.run(2, 2, train_mixed_dtypes, layout)[0]
    changed = {name for name in start if not torch.equal(start[name], end[name])}
    assert changed == {name for name in start if "lora_" in name}
    plain = with_lora(build("llama"))
    plain.load_state_dict(end)
    before = loss_of(plain, 0, 0)
    assert_close(loss_of(plain.merge_and_unload(), 0, 0), before, rtol=1e-5, atol=0)


def test_merging_into_codes_raises_and_works_after_the_way_back():
    torch.manual_seed(0)
    model = with_lora(build("gpt2"), init_lora_weights=False)
    zpp_quant.quantize_frozen(model, "int8")
    before = loss_of(model, 0, 0)
    with pytest.raises(RuntimeError, match="dequantize_frozen"):
        model.merge_and_unload()
    zpp_quant.dequantize_frozen(model)
    assert_close(loss_of(model.merge_and_unload(), 0, 0), before, rtol=1e-5, atol=0)
