"""Every way out writes the files that the plain model's `save_pretrained` would."""

import json
import logging
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import ranks
import zpp_train
from loops import EXACT, sgd
from test_hugging_face import TOKENS, peft, transformers
from zpp_train._checkpoint.export import export
from zpp_train._checkpoint.format import Checkpoint, manifest_text, newest_in
from zpp_train._hf.tensor_files import TensorRef

pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = TOKENS | SIZES | {"num_key_value_heads": 2}
KINDS = {
    "gpt_neox": ("CausalLM", TEXT),  # renames its output layer
    "mixtral": ("CausalLM", TEXT | {"num_local_experts": 11, "tie_word_embeddings": True}),
    "llava": (
        "ImageTextToText",
        {"text_config": TEXT, "vision_config": SIZES | {"image_size": 8, "patch_size": 4}},
    ),
    "nomic_bert": ("MaskedLM", TEXT),  # stores three layers as one
}
# Each model's source, and its files. Those that are compiled also get `prepare(pretrained=)`.
CASES = [
    *((kind, "config", None) for kind in KINDS),
    *((kind, "prepare", kind) for kind in KINDS),
    ("mixtral", "compiled", "mixtral"),
    ("mixtral", "from_pretrained", "mixtral"),
    ("mixtral", "from_pretrained", "stacked"),
    ("mixtral", "prepare", "stacked"),
]
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="gaussian"),
    "compiled": lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["o_proj"]),
    "dora": lambda: peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    "computed": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    "added": lambda: peft.LoraConfig(target_modules=["q_proj"]),
}


def auto(kind):
    return getattr(transformers, f"AutoModelFor{KINDS[kind][0]}")


def build(kind):
    torch.manual_seed(0)
    settings = json.loads(json.dumps(KINDS[kind][1]))  # A config edits the dicts that it gets.
    return auto(kind).from_config(transformers.AutoConfig.for_model(kind, **settings))


def with_adapter(name):
    model = build("mixtral")
    if name != "added":
        return peft.get_peft_model(model, ADAPTERS[name]())
    model.add_adapter(ADAPTERS[name]())
    return model


def compile_blocks(model):
    (layers,) = (module for name, module in model.named_modules() if name.endswith(".layers"))
    layers[0] = torch.compile(layers[0], backend="eager")
    return model


def save_both_ways(model, folder, pretrained=None):
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True)
    config = zpp_train.Config(**EXACT)
    trainer = zpp_train.Trainer(model, arguments, zpp_config=config, pretrained=pretrained)
    trainer.save_model(str(folder / "trainer"))
    zpp_train.save(folder / "checkpoints", model, trainer.optimizer)


def save_everything(root):
    for kind, source, files in CASES:
        if source == "from_pretrained":
            model = auto(kind).from_pretrained(root / files)
        else:
            with torch.device("cpu" if files is None else "meta"):
                model = build(kind)
        if source == "compiled":
            model = compile_blocks(model)
        pretrained = root / files if source in ("prepare", "compiled") else None
        save_both_ways(model, root / f"{kind}-{source}-{files}", pretrained)
    for name in ADAPTERS:
        model = with_adapter(name)
        save_both_ways(compile_blocks(model) if name == "compiled" else model, root / name)

    read, keys = TensorRef.read, []
    ranks.patch(TensorRef, "read", lambda ref, rows=None: note(keys, ref, rows) or read(ref, rows))
    with torch.device("meta"):
        model = compile_blocks(with_adapter("lora"))
    config = zpp_train.Config(**EXACT)
    pair = zpp_train.prepare(model, sgd(model), config, pretrained=root / "mixtral")
    pair[1].backward(model(torch.arange(9).view(1, 9)).logits.square().sum())
    pair[1].step()
    zpp_train.save(root / "without-base" / "checkpoints", *pair, include_frozen=False)

    with torch.device("meta"):
        other = build("mixtral")
    for name, message in (("no-w3", "cannot make .*gate_up_proj"), ("no-w2", "has shape")):
        with pytest.raises(ValueError, match=message):
            zpp_train.prepare(other, sgd(other), config, pretrained=root / name)
    dist.barrier()
    return zpp_train.full_state_dict(model), keys


def note(keys, ref, rows):
    if rows is None and ".w2." in ref.key:
        keys.append(int(ref.key.split(".")[-3]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    for kind in KINDS:
        build(kind).save_pretrained(root / kind)
    build("mixtral").save_pretrained(root / "stacked", save_original_format=False)
    for name in ("w2", "w3"):
        kept = {k: t for k, t in tensors(root / "mixtral").items() if f".7.{name}." not in k}
        (root / f"no-{name}").mkdir()
        save_file(kept, root / f"no-{name}" / "model.safetensors")
    return root, ranks.run(1, 2, save_everything, root, backend="gloo")


def tensors(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def exported(folder, output, **options):
    export(Checkpoint(newest_in(folder / "checkpoints")), output, torch.float32, **options)
    return tensors(output)


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "source", "files"), CASES)
def test_the_trainer_and_an_export_write_the_plain_models_tensors(
    saved, kind, source, files, tmp_path
):
    root = saved[0]
    plain = build(kind) if files is None else auto(kind).from_pretrained(root / files)
    plain.save_pretrained(tmp_path / "plain")
    expected, folder = tensors(tmp_path / "plain"), root / f"{kind}-{source}-{files}"
    assert (expected.keys() <= plain.state_dict().keys()) == (files == "stacked")
    assert_same(tensors(folder / "trainer"), expected)
    assert_same(exported(folder, tmp_path / "exported", shard_bytes=20_000), expected)


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_trainer_and_an_export_write_the_plain_adapters_tensors(saved, name, tmp_path):
    with_adapter(name).save_pretrained(tmp_path / "plain")
    expected, folder = tensors(tmp_path / "plain"), saved[0] / name
    assert_same(tensors(folder / "trainer"), expected)
    if name == "computed":
        with pytest.raises(ValueError, match="an export runs no model"):
            exported(folder, tmp_path / "exported")
    else:
        assert_same(exported(folder, tmp_path / "exported"), expected)


def test_an_adapter_merges_into_a_base_whose_files_hold_each_expert_apart(saved, tmp_path):
    root, results = saved
    plain = with_adapter("lora")
    plain.load_state_dict({k.replace("_orig_mod.", ""): t for k, t in results[0][0].items()})
    plain.merge_and_unload().save_pretrained(tmp_path / "plain")
    options = {"merge": True, "base": str(root / "mixtral")}
    merged = exported(root / "without-base", tmp_path / "merged", **options)
    assert_close(merged, tensors(tmp_path / "plain"))
    key = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.allclose(merged[key], tensors(root / "mixtral")[key])


def test_each_rank_reads_only_the_experts_that_it_keeps(saved):
    assert [keys for _, keys in saved[1]] == [list(range(6)), list(range(6, 11))]


@pytest.mark.parametrize("case", ["an earlier release", "an unknown rule", "no transformers"])
def test_an_export_without_the_rules_has_the_models_own_names_and_still_opens(
    saved, case, tmp_path, caplog, monkeypatch
):
    shutil.copytree(saved[0] / "mixtral-config-None" / "checkpoints", tmp_path / "checkpoints")
    checkpoint = Checkpoint(newest_in(tmp_path / "checkpoints"))
    facts = checkpoint.body["hugging_face"]
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING, "zpp"):
        if case == "an earlier release":
            del facts["rules"], facts["tied"], facts["unsaved"]
        elif case == "an unknown rule":
            facts["rules"][0]["class"] = "ThreadPoolExecutor"
        else:
            patch.setitem(sys.modules, "transformers", None)
        (checkpoint.path / "manifest.json").write_bytes(manifest_text(checkpoint.body))
        found = exported(tmp_path, tmp_path / "exported")
    assert ("keep the names" in caplog.text) == (case != "an earlier release")
    assert "model.layers.0.mlp.experts.gate_up_proj" in found
    opened = auto("mixtral").from_pretrained(tmp_path / "exported")
    assert_same(opened.state_dict(), build("mixtral").state_dict())
