"""`zero.Init` gives the plain model's weights, and keeps them out of a rank's memory."""

import copy
import gc
import os
import re
import resource
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import ranks
from memory import memory_samples
from zpp_train import full_state_dict, initialize, zero
from zpp_train._loading import scratch

CONFIG = {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}, "zero_optimization": {"stage": 3}}
WIDTH = 128


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """For the scratch files. It counts as a disk, wherever it is."""
    monkeypatch.setattr(tempfile, "tempdir", tempfile.gettempdir())
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(scratch, "_is_in_memory", lambda folder: False)
    return tmp_path


def is_in_a_file(tensor):
    return tensor.untyped_storage().filename is not None


class Edited(nn.Module):
    """Its constructor does what real ones do to weights, once their layers are built."""

    def __init__(self, width=WIDTH, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(width + 3, width, padding_idx=1)
        block = nn.Linear(width, width)
        self.blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(layers))
        self.head = nn.Linear(width, width + 3)
        self.head.weight = self.embedding.weight
        self.mixer = nn.Parameter(values := torch.empty(width, width))
        nn.init.trunc_normal_(values, std=0.02)
        for block in self.blocks:
            nn.init.normal_(block.weight, std=0.02)
            block.weight.data[:3].mul_(layers**-0.5)
        self.blocks[1].weight.data = torch.randn(width, width) / 50
        self.gain = self.blocks[0].weight.std().item()

    def forward(self, tokens):
        x = self.embedding(tokens) @ self.mixer
        for block in self.blocks:
            x = x + self.gain * block(x)
        return self.head(x).square().mean()


def built_both_ways(build):
    torch.manual_seed(0)
    plain, state = build(), torch.get_rng_state()
    torch.manual_seed(0)
    with zero.Init():
        model = build()
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    return model, plain


@pytest.mark.parametrize("build", [Edited, lambda: Edited().double()], ids=["as built", "cast"])
def test_a_constructors_edits_and_ties_are_kept(build, folder):
    model, plain = built_both_ways(build)
    assert all(is_in_a_file(p) for p in model.parameters() if p.dim() == 2)
    assert model.head.weight is model.embedding.weight
    assert torch.equal(model(torch.arange(4)), plain(torch.arange(4)))
    assert not list(folder.iterdir())


def test_hugging_face_builds_and_loads_the_same_model(folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 256, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=200, tie_word_embeddings=True, **sizes)
    auto = transformers.AutoModelForCausalLM
    model, plain = built_both_ways(lambda: auto.from_config(config))
    assert is_in_a_file(model.lm_head.weight)
    plain.bfloat16().save_pretrained(folder)
    model, plain = built_both_ways(lambda: auto.from_pretrained(folder, dtype=torch.float32))
    assert all(is_in_a_file(p) for p in model.parameters() if p.dim() == 2)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(*(each(torch.arange(4)[None]).logits for each in (model, plain)))
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_on_a_full_disk_it_stays_in_memory_and_says_so(folder, caplog, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # To a writer, a full disk.
    try:
        model, _ = built_both_ways(Edited)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(map(is_in_a_file, model.parameters()))
    (said,) = caplog.messages
    assert f"cannot keep the model in {folder} (File too large)" in said


@pytest.mark.skipif(not Path("/dev/shm").is_mount(), reason="needs /dev/shm")
def test_a_folder_in_memory_is_warned_of(monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.gettempdir())
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    built_both_ways(Edited)
    assert "/dev/shm (that folder is in memory too)" in caplog.text


def resident_bytes():
    """With the pages of mapped files."""
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def build_and_train(folder):
    ranks.patch(tempfile, "tempdir", tempfile.gettempdir())
    os.environ["TMPDIR"] = str(folder)
    ranks.patch(scratch, "_is_in_memory", lambda folder: False)
    torch.manual_seed(dist.get_rank())
    with zero.Init():  # As DeepSpeed allows, the block is still open.
        engine = initialize(model=Edited(), config=CONFIG)[0]
        engine.backward(engine(torch.arange(4, device=engine.device)))
        engine.step()
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text()

    with memory_samples(resident_bytes) as samples, zero.Init():
        large = Edited(512, 64)
    share = (max(samples) - samples[0]) / sum(p.nbytes for p in large.parameters())
    return full_state_dict(engine.module, engine.optimizer), share


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_trains_from_rank_0s_weights_and_no_rank_holds_a_quarter_of_them(tmp_path):
    torch.manual_seed(0)
    plain = Edited()
    plain(torch.arange(4)).backward()
    nn.utils.clip_grad_norm_(plain.parameters(), 1)
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    (weights, share), (_, other_share) = ranks.run(2, 1, build_and_train, tmp_path)
    assert_close(weights, plain.state_dict())
    assert max(share, other_share) < 0.25
