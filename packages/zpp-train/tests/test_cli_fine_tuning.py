"""`zpp train --model`, on a tiny model and tokenizer that the tests save themselves."""

import contextlib
import io
import json
import re
import shutil

import pytest
import torch
import torch.distributed as dist

import ranks
from zpp_train._cli import main

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

WORDS = ["<end>", "<unknown>", "user", "assistant", *(f"w{number}" for number in range(60))]
SENTENCE = " ".join(WORDS[4:20])
CHAT = [{"role": "user", "content": SENTENCE}, {"role": "assistant", "content": SENTENCE}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers

    folder = tmp_path_factory.mktemp("fine-tuning")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    tokenizer.save_pretrained(folder / "model")
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(folder / "model", max_shard_size="500kB")
    lines = [{"text": SENTENCE}, {"messages": CHAT}] * 8
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, lines)), "utf-8-sig")
    return folder


def run_command(*argv):
    arguments, output = main.parse(["train", *map(str, argv)]), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        return arguments.run_rank(arguments), output.getvalue()


def figure(label, output):
    return float(re.search(rf"{label} +([\d.]+)", output)[1])


@pytest.mark.parametrize(
    ("options", "most_bits"),
    [
        ("--lora --frozen int8", 6),
        # A shard of an adapter has two rows, and a gain of eight bits for each column.
        ("--lora --frozen nf4 --frozen-embeddings int8 --layout world", 9),
        ("--layout world", 6.7),
    ],
)
def test_a_model_is_fine_tuned_and_the_result_opens(options, most_bits, folder, tmp_path):
    argv = folder / "data.jsonl", "--model", folder / "model", "--output", tmp_path / "out"
    options = f"{options} --context 16 --steps 8 --lr 5e-3".split()
    codes, (output, *_) = zip(*ranks.run(2, 2, run_command, *argv, *options), strict=True)
    assert codes == (0,) * 4, output
    assert f"on {8 * (17 + 34)} tokens" in output
    assert figure("Held-out loss:", output) < 0.9 * figure("before training:", output)
    assert 4.25 < figure(r"zpp \(counted\).* bytes", output) < most_bits

    open_model = transformers.AutoModelForCausalLM.from_pretrained
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")([SENTENCE]).input_ids
    tokens = torch.tensor(tokens)
    before = open_model(folder / "model")(tokens, labels=tokens).loss
    assert open_model(tmp_path / "out")(tokens, labels=tokens).loss < 0.9 * before

    if "nf4" in " ".join(options):
        code, output = ranks.run(1, 2, run_command, *argv, *options, "--steps", 9)[0]
        assert (code, "Resumed at step 8" in output) == (0, True), output
        code, output = ranks.run(1, 1, run_command, *argv, *options, "--seed", 1)[0]
        assert (code, "--seed is 1, but was 0" in output) == (2, True), output


def fine_tune_locally(folder, output):
    argv = folder / "data.jsonl", "--model", folder / "model", "--context=16", "--lr=5e-3"
    options = "--optimizer=muon", "--local-steps=4", "--steps=8"
    return [
        run_command(*argv, *options, "--output", output / name, *more)
        for name, more in (("whole", ()), ("lora", ("--lora", "--lr=3e-2")))
    ]


def test_muon_and_local_steps_fine_tune_the_whole_model_or_adapters(folder, tmp_path):
    for code, output in ranks.run(2, 1, fine_tune_locally, folder, tmp_path)[0]:
        assert code == 0, output
        assert figure("Held-out loss:", output) < 0.9 * figure("before training:", output)
        assert 0.4 < figure(r"zpp \(counted\).* bytes", output) < 1
    assert (tmp_path / "whole" / "model.safetensors").is_file()
    assert (tmp_path / "lora" / "adapter_model.safetensors").is_file()


def make_each_mistake(folder, broken):
    import huggingface_hub

    huggingface_hub.constants.HF_HUB_OFFLINE = True
    good, results = {"text": folder / "data.jsonl", "model": folder / "model"}, []
    for change in [
        {"model": "nobody/no-model"},
        {"model": broken / "missing"},
        {"model": broken / "shape"},
        {"text": broken / "bad.jsonl"},
        {"options": ["--lora"]},
    ]:
        given = good | (change if dist.get_rank() >= 2 else {})
        options = "--context", 16, *given.get("options", ())
        results.append(run_command(given["text"], "--model", given["model"], *options))
    results.append(run_command(good["text"], "--model", good["model"], "--output", broken))
    results.append(run_command(good["text"], "--model", good["model"], "--context", 99999))
    return results


def test_bad_input_on_one_node_stops_all_ranks_with_one_line_a_node(folder, tmp_path):
    for name in ("missing", "shape"):
        shutil.copytree(folder / "model", tmp_path / name)
    min((tmp_path / "missing").glob("*.safetensors")).unlink()
    config = tmp_path / "shape" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 100}))
    (tmp_path / "bad.jsonl").write_text('{"text": "w1"}\n{"text": w2}')
    messages = [
        "'nobody/no-model' is no folder",
        "safetensors, which is missing",
        r"has shape \(100, 128\), but",
        "line 2 of .* is not valid JSON",
        "--lr is .* on rank 0|--lora is False on rank 0",
        "is not empty",
        "the model takes at most",
    ]
    for rank, results in enumerate(ranks.run(2, 2, make_each_mistake, folder, tmp_path)):
        for (code, output), message in zip(results, messages, strict=True):
            assert code == 2
            assert re.fullmatch("" if rank % 2 else f"zpp train: error: .*({message}).*\n", output)
