"""Trained weights that were saved without their frozen base, on that base and on others."""

import json
import logging
import zlib
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import ranks
import zpp_train
from test_export import zpp
from zpp_train import Config, full_state_dict, load, prepare, resume, save
from zpp_train._checkpoint.format import Checkpoint
from zpp_train._cli.launch import UsageError
from zpp_train._hf import base_traits

ANOTHER, CLOSE = "was trained on another base", "is close to the one"


@contextmanager
def warns(text):
    """On rank 0 alone, and with None not at all."""
    with mock.patch.object(logging.getLogger("zpp"), "warning") as warning:
        yield
    lines = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    is_expected = text is not None and not (dist.is_initialized() and dist.get_rank())
    assert [text in line for line in lines] == [True] * is_expected if text else not lines, lines


def build(seed=0, source=torch.float32, edit=0.0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(150, 67, bias=False), nn.Linear(67, 3))
    model[0].requires_grad_(False).to(source).float().weight[5, 7] += edit
    return model


def job(model, **config):
    return prepare(model, torch.optim.AdamW(model.parameters()), Config(**config))


def save_head(folder, frozen):
    save(folder, *job(build(), frozen=frozen, precision="fp32"), include_frozen=False)


def load_on_each_base(folder, frozen):
    rounded = CLOSE if frozen else None  # Codes of a rounded source are other codes.
    for model, config, warning in [
        (build(), {"layout": "world"}, None),
        (build(source=torch.bfloat16), {"stage": 2}, rounded),
        (build(source=torch.float16), {"precision": "fp16"}, CLOSE),
        (build(edit=0.05), {}, CLOSE),
    ]:
        pair = job(model, frozen=frozen, **config)
        with warns(warning):
            assert resume(folder, *pair) == {}
    pair = job(build(seed=1), frozen=frozen)
    before = full_state_dict(*pair)
    for read in (load, resume):
        with pytest.raises(ValueError, match=rf"{ANOTHER} .* 0\.weight"):
            read(folder, *pair)
    assert_close(full_state_dict(*pair), before, rtol=0, atol=0)
    with warns(ANOTHER):
        load(folder, *pair, weights_only=True)


@pytest.mark.parametrize("frozen", [None, "nf4"])
def test_another_base_is_refused_and_another_precision_or_topology_is_not(frozen, tmp_path):
    ranks.run(2, 2, save_head, tmp_path, frozen)
    ranks.run(3, 1, load_on_each_base, tmp_path, frozen)


def load_in_engines(folder):
    settings = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}}
    first, other = (zpp_train.initialize(model=build(s), config=settings)[0] for s in (0, 1))
    first.save_checkpoint(folder, "tag", exclude_frozen_parameters=True)
    with pytest.raises(ValueError, match=ANOTHER):
        other.load_checkpoint(folder)

    body = Checkpoint(path := folder / "tag/zpp-000001").body
    del body["parameters"]["0.weight"]["base"]
    crc32 = zlib.crc32(json.dumps(body, separators=(",", ":")).encode())
    whole = {"zpp_checkpoint": 1, "crc32": crc32, "body": body}
    (path / "manifest.json").write_text(json.dumps(whole))
    with warns("is from an earlier zpp"):
        first.load_checkpoint(folder)


def test_an_engine_refuses_another_base_and_warns_if_the_checkpoint_cannot_tell(tmp_path):
    ranks.run(1, 1, load_in_engines, tmp_path)


def lora_job(base, frozen, *adapter):
    import peft
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(base)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    adamw = torch.optim.AdamW(model.parameters())
    return prepare(model, adamw, Config(frozen=frozen), pretrained=[base, *adapter])


def save_adapter(folder, frozen):
    save(folder / "saved", *lora_job(folder / "base", frozen), include_frozen=False)


def continue_adapter(folder):
    for base, warning in (("same", None), ("base", ANOTHER)):
        with warns(warning):
            lora_job(folder / base, None, folder / "adapter")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("frozen", [None, "int8", "rot3"])
def test_an_adapter_meets_no_other_base_without_a_word(frozen, tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 51, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, intermediate_size=160, tie_word_embeddings=True)
    torch.manual_seed(0)
    model, other = (transformers.LlamaForCausalLM(config) for _ in range(2))
    for name in ("base", "same"):
        model.save_pretrained(tmp_path / name)
    model.bfloat16().save_pretrained(tmp_path / "bf16")
    ranks.run(1, 2, save_adapter, tmp_path, frozen)
    other.save_pretrained(tmp_path / "base")

    with pytest.raises(UsageError, match=f"{ANOTHER} .* --base"):
        zpp("export", tmp_path / "saved", tmp_path / "out", "--merge")
    assert not (tmp_path / "out").exists()
    for base, warning in (("same", None), ("bf16", CLOSE if frozen else None), ("base", ANOTHER)):
        with warns(warning):
            paths = tmp_path / "saved", tmp_path / f"on-{base}"
            zpp("export", *paths, "--merge", "--base", tmp_path / base)
    zpp("export", tmp_path / "saved", tmp_path / "adapter")
    ranks.run(1, 1, continue_adapter, tmp_path)


def test_the_checksum_shows_swapped_rows_and_not_how_a_weight_is_sharded():
    def checksum(values, start=0):
        return base_traits.traits_of(values.flatten(), start, weight.numel())["checksum"]

    weight = torch.randn(300, 64, generator=torch.Generator().manual_seed(0))
    assert checksum(weight) == checksum(weight[:200]) + checksum(weight[200:], 200 * 64)
    assert checksum(weight) != checksum(weight[[1, 0, *range(2, 300)]])
