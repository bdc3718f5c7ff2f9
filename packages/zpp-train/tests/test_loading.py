"""Filling a model that is on the meta device."""

import json
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import models
import ranks
import zpp_quant
from loops import EXACT, each_way, sgd, take_step
from memory import allocated_bytes, memory_samples, own_bytes
from zpp_train import Config, full_state_dict, prepare
from zpp_train._base.sizes import Sizes
from zpp_train._runtime.prepare import prepare_with


class Model(models.Tied):
    def __init__(self):
        super().__init__()
        self.blocks[1].up.weight = nn.Parameter(torch.randn(53, models.WIDTH))
        self.blocks[0].requires_grad_(False)
        self.statistics = nn.BatchNorm1d(3)
        self.nothing = nn.Parameter(torch.zeros(0, 4))
        self.gain = nn.Parameter(torch.randn(()))


def empty(build=Model):
    with torch.device("meta"):
        return build()


def save(folder, state, files=2):
    """As Hugging Face does: a tied weight once, and an index."""
    from safetensors.torch import save_file

    folder.mkdir(exist_ok=True)
    keys = [key for key in state if key != "head.weight"]
    places = {key: f"model-{at % files}.safetensors" for at, key in enumerate(keys)}
    for name in set(places.values()):
        save_file({key: state[key] for key in keys if places[key] == name}, folder / name)
    # As in older files, the data of the first starts at an odd byte.
    data = (folder / "model-0.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    header = (size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" "
    (folder / "model-0.safetensors").write_bytes(header + data[8 + size :])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def stored_state():
    torch.manual_seed(0)
    model = Model()
    model.statistics(torch.randn(5, 3))
    return model.state_dict()


def trained(model, config, **source):
    sizes = Sizes(piece_elements=200)
    model, optimizer = prepare_with(model, sgd(model), Config(**config), sizes, **source)
    start = full_state_dict(model)
    take_step(model, optimizer, 0)
    return start, full_state_dict(model)


def load_both_ways(folder, config):
    whole = Model()
    whole.load_state_dict(stored_state())
    return trained(empty(), config, pretrained=folder), trained(whole, config)


@each_way
@pytest.mark.parametrize("config", [EXACT, {"frozen": "nf4"}], ids=["exact", "default-nf4"])
def test_files_give_the_bits_that_a_whole_model_gives(config, layout, stage, tmp_path):
    folder, way = save(tmp_path, stored_state()), {"layout": layout, "stage": stage}
    from_files, from_whole = ranks.run(3, 2, load_both_ways, folder, config | way)[0]
    assert_close(from_files, from_whole, rtol=0, atol=0)
    expected = stored_state()["blocks.0.up.weight"]
    if config is EXACT:
        assert_close(from_files[0], stored_state(), rtol=0, atol=0)
    else:
        (plain := Model()).load_state_dict(stored_state())
        zpp_quant.quantize_frozen(plain, "nf4")
        expected = plain.bfloat16().blocks[0].up.weight.clone()
    assert torch.equal(from_files[1]["blocks.0.up.weight"], expected)


def init(module):
    """Each module has its own seed, and parents overrule their children."""
    if hasattr(module, "reset_parameters"):
        torch.manual_seed(sum(p.numel() for p in module.parameters()) + 100 * dist_rank())
        module.reset_parameters()
    if isinstance(module, models.Block):
        module.down.weight.data.mul_(0.5)
    if isinstance(module, Model):
        nn.init.constant_(module.gain, 3)


def dist_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def initialize(layout, stage=3, **source):
    """Also what one process would get, on a device whose generator may not be the CPU's."""
    state = trained(empty(), EXACT | {"layout": layout, "stage": stage}, init=init, **source)[0]
    return state, Model().to(ranks.device()).apply(init).state_dict()


@each_way
def test_init_gives_what_apply_gives_on_rank_zero(layout, stage):
    state, expected = ranks.run(2, 2, initialize, layout, stage)[0]
    assert_close(state, expected, rtol=0, atol=0)


def test_init_fills_only_what_the_files_lack(tmp_path):
    stored = {key: value for key, value in stored_state().items() if "blocks.2." not in key}
    state, applied = ranks.run(1, 2, initialize, "node", pretrained=save(tmp_path, stored))[0]
    assert_close(state, applied | stored, rtol=0, atol=0)


def overrule_a_block(module):
    init(module)
    if isinstance(module, Model):
        nn.init.zeros_(module.blocks[0].up.weight)


def make_each_mistake(folders):
    last_node = dist.get_rank() >= 2
    for source, message in [
        ({"pretrained": folders["missing"]}, r"lists model-1\.safetensors, which is missing"),
        ({"pretrained": folders["cut"]}, r"cannot read .*model-0\.safetensors"),
        ({"pretrained": folders["shape"]}, r"stem\.bias has shape \(40,\), but .* has \(41,\)"),
        ({"pretrained": folders["lacks"]}, r"lacks stem\.bias"),
        ({"pretrained": folders["int"]}, r"stem\.weight in .* is I8"),
        ({"pretrained": folders["other"]}, r"disagree: the start of stem\.weight"),
        ({"pretrained": folders["one value"]}, r"\[0, 1\] and \[2, 3\] read different weights"),
        ({"pretrained": folders["good"] / "absent"}, "there is no folder"),
        ({"pretrained": folders["good"].parent}, r"has no \.safetensors file"),
        ({"pretrained": "nobody/no-model"}, "'nobody/no-model' is no folder"),
        ({"pretrained": 7}, "pretrained is a int"),
        ({}, "has no values yet; give prepare"),
    ]:
        refused(source if last_node else {"pretrained": folders["good"]}, message)
    refused({"init": lambda _: None}, "was left without values")
    refused({"init": lambda _: 1 / 0}, "init raised ZeroDivisionError")
    refused({"init": overrule_a_block}, r"init wrote to blocks\.0\.up\.weight")
    refused({"pretrained": folders["good"]}, "this one has its values", Model())


def refused(source, message, model=None):
    model = empty() if model is None else model
    before = list(map(id, (*model.parameters(), *model.buffers(), *map(type, model.modules()))))
    with pytest.raises((TypeError, ValueError), match=message):
        prepare(model, sgd(model), Config(frozen="int8"), **source)
    assert (
        list(map(id, (*model.parameters(), *model.buffers(), *map(type, model.modules()))))
        == before
    )


def without_the_hub(folders):
    if "huggingface_hub" in sys.modules:
        sys.modules["huggingface_hub"].constants.HF_HUB_OFFLINE = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        make_each_mistake(folders)


def test_bad_files_on_one_node_raise_on_all_ranks_and_change_nothing(tmp_path):
    good = stored_state()
    weight = good["stem.weight"]
    states = {
        "good": good,
        "missing": good,
        "cut": good,
        "shape": good | {"stem.bias": torch.zeros(41)},
        "lacks": {key: value for key, value in good.items() if key != "stem.bias"},
        "int": good | {"stem.weight": weight.to(torch.int8)},
        "other": good | {"stem.weight": -weight},
        "one value": good | {"stem.weight": weight.index_fill(0, torch.tensor(39), 1)},
    }
    folders = {name: save(tmp_path / name, state) for name, state in states.items()}
    (folders["missing"] / "model-1.safetensors").unlink()
    cut = folders["cut"] / "model-0.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    ranks.run(2, 2, without_the_hub, folders)


LAYERS, LARGE_WIDTH = 32, 1536


def large():
    model = nn.Sequential(*(nn.Linear(LARGE_WIDTH, LARGE_WIDTH) for _ in range(LAYERS)))
    model.requires_grad_(False)[0].bias.requires_grad_(True)
    return model.bfloat16()


def fill_with_ones(module):
    for parameter in module.parameters(recurse=False):
        nn.init.ones_(parameter)


def growth_while_loading(config, source, measure):
    model = empty(large)
    optimizer = sgd(model)
    with memory_samples(measure) as samples:
        prepare(model, optimizer, Config(**config), **source)
    return max(samples) - samples[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("config", "share", "from_files", "backend", "measure"),
    [
        ({"frozen": "int8"}, 8.25 / 16 / 2, True, "default", own_bytes),
        ({"layout": "world"}, 1 / 4, True, "default", own_bytes),
        ({"layout": "world", "frozen": "nf4"}, 4.25 / 16 / 4, False, "gloo", own_bytes),
        # The holes that fitting leaves in glibc's heap would not be in a GPU's memory.
        ({"layout": "world", "frozen": "nf4"}, 4.25 / 16 / 4, False, "strict", allocated_bytes),
    ],
)
def test_no_rank_holds_much_more_than_its_share(
    config, share, from_files, backend, measure, tmp_path
):
    source = {"init": fill_with_ones}
    if from_files:
        state = {k: torch.ones_like(v, device="cpu") for k, v in empty(large).state_dict().items()}
        source = {"pretrained": save(tmp_path, state)}
    layer = 2 * LARGE_WIDTH**2
    job = growth_while_loading, config, source, measure
    for growth in ranks.run(2, 2, *job, backend=backend, fresh=True):
        assert 0.9 * share * LAYERS * layer < growth <= (share + 0.1) * LAYERS * layer + layer
