"""`zpp export` and `zpp inspect`, with no process group."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import models
import ranks
from loops import Recipe, prepared, take_step
from zpp_train import Config, full_state_dict, load, prepare, save
from zpp_train._checkpoint.export import export
from zpp_train._checkpoint.format import Checkpoint
from zpp_train._cli import main
from zpp_train._cli.launch import UsageError

load_file = pytest.importorskip("safetensors.torch").load_file


def zpp(*argv):
    arguments = main.parse(list(map(str, argv)))
    return arguments.start(arguments, argv)


class Odd(models.Tied):
    def __init__(self):
        super().__init__()
        self.odd = nn.ParameterList(torch.randn(size) for size in (7, 5, 53))
        self.blocks[1].down.requires_grad_(False)
        self.register_buffer("counts", torch.arange(3))

    def forward(self, x, place):
        return super().forward(x, place) + sum(each.float().square().sum() for each in self.odd)


def in_groups(model):
    rest = [p for name, p in model.named_parameters() if not name.startswith("odd")]
    return torch.optim.AdamW([{"params": some} for some in (*model.odd, rest)])


def train_and_save(folder):
    model, optimizer = prepared(Recipe(Odd, in_groups, config={"frozen": "nf4"}))
    take_step(model, optimizer, 0)
    save(folder, model, optimizer, extra={"position": 1})
    save(folder / "without", model, optimizer, include_frozen=False)
    return full_state_dict(model, optimizer), [g["params"][0] for g in optimizer.param_groups[:3]]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return folder, ranks.run(2, 2, train_and_save, folder)


def test_an_export_has_the_masters_bit_for_bit_and_both_tied_names(saved, tmp_path):
    folder, results = saved
    assert zpp("export", folder, tmp_path) == 0
    assert not dist.is_initialized()
    exported, expected = load_file(tmp_path / "model.safetensors"), results[0][0]
    Odd().load_state_dict(exported, strict=True)
    for index in range(3):
        masters = torch.cat([own[index] for _, own in results])
        assert torch.equal(exported[f"odd.{index}"].sort()[0], masters.sort()[0])
    cast = {name: tensor.to(expected[name].dtype) for name, tensor in exported.items()}
    assert_close(cast, expected, rtol=0, atol=0)


def test_no_shard_is_larger_than_asked(saved, tmp_path):
    checkpoint = Checkpoint(saved[0] / "zpp-000001")
    export(checkpoint, tmp_path, torch.float32)
    export(checkpoint, tmp_path, torch.bfloat16, shard_bytes=9000)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert {path.name for path in tmp_path.glob("*.safetensors")} == set(index.values())
    shards = [load_file(tmp_path / name) for name in set(index.values())]
    assert max(sum(t.nbytes for t in shard.values()) for shard in shards) <= 9000
    whole = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert (whole["stem.weight"].dtype, whole["counts"].dtype) == (torch.bfloat16, torch.int64)
    Odd().load_state_dict(whole, strict=True)


def test_inspect_describes_and_verifies_and_export_refuses_what_it_cannot_do(
    saved, tmp_path, capsys
):
    folder = saved[0]
    assert zpp("inspect", folder) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("1 applied", "2,160 frozen", "AdamW", "position"))
    for argv, message in [
        ((folder / "without", tmp_path / "out"), "include_frozen=False"),
        ((folder, tmp_path / "out", "--merge"), "no adapter to merge"),
        ((folder, folder), "is not empty"),
        ((tmp_path, tmp_path / "out"), "there is no checkpoint"),
    ]:
        with pytest.raises(UsageError, match=message):
            zpp("export", *argv)
    assert list(tmp_path.iterdir()) == []
    (folder / "without" / "zpp-000001" / "rank-00001.safetensors").unlink()
    assert zpp("inspect", folder / "without") == 1
    assert "rank-00001.safetensors is missing" in capsys.readouterr().out


TOKENS = torch.arange(24).view(2, 12)


def fine_tune(base, folder, lora, frozen):
    import peft
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(base)
        model = transformers.AutoModelForCausalLM.from_config(config)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    adamw, config = (
        torch.optim.AdamW(model.parameters(), 0.01),
        Config(precision="fp32", frozen=frozen, weights="exact"),
    )
    model, optimizer = prepare(model.eval(), adamw, config, pretrained=base)
    for _ in range(3):
        optimizer.backward(model(TOKENS, labels=TOKENS).loss)
        optimizer.step()
    save(folder, model, optimizer, include_frozen=not lora or frozen is not None)
    if lora:
        layer = next(
            module
            for module in model.modules()
            if hasattr(module, "scaling") and hasattr(module, "lora_A")
        )
        layer.scaling["default"] *= 2
        with pytest.raises(ValueError, match="the LoRA scaling of"):
            load(folder, model, optimizer)
        layer.scaling["default"] /= 2
    return model(TOKENS, labels=TOKENS).loss.item()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "lora", "frozen"),
    [
        ("gpt2", None, None),
        ("gpt2", {"target_modules": ["c_attn", "wte"], "bias": "lora_only"}, None),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, None),
        ("llama", {"target_modules": "all-linear", "use_rslora": True}, "int8"),
    ],
    ids=["whole", "embedding", "saved head", "codes"],
)
def test_transformers_and_peft_open_the_export_with_the_same_loss(kind, lora, frozen, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 64, "tie_word_embeddings": True}
    auto, base, folder = transformers.AutoModelForCausalLM, tmp_path / "base", tmp_path / "saved"
    auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(base)
    expected = ranks.run(2, 1, fine_tune, base, folder, lora, frozen)[0]
    zpp("export", folder, tmp_path / "model", *(["--merge"] if lora else []))
    opened = [auto.from_pretrained(tmp_path / "model")]
    if lora and not frozen:
        zpp("export", folder, tmp_path / "adapter")
        opened.append(
            peft.PeftModel.from_pretrained(auto.from_pretrained(base), tmp_path / "adapter")
        )
    for model in opened:
        assert model(TOKENS, labels=TOKENS).loss.item() == pytest.approx(expected, rel=1e-5)
