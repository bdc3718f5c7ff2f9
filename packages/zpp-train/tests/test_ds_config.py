"""Reading a ds_config.json. Nothing here starts a job."""

import json
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zpp_optim import DynamicLossScaler, StaticLossScaler
from zpp_train import Config
from zpp_train._base.files import parse_json
from zpp_train._frontends.ds_config import keys
from zpp_train._frontends.ds_config.building import build_config, build_optimizer, build_schedule
from zpp_train._frontends.ds_config.reader import read
from zpp_train._frontends.ds_config.settings import Batch, batch_of, filled, remarks

CLEAN = {
    "train_batch_size": 500_000_000,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.001, "betas": [0.9, 0.95]}},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
}
AS_SAVED = """// for the big run
{
  "Train_Batch_Size": 5e8,  # all ranks
  "_comment": "see http://wiki/* and , }",
  "bfloat16": {"enabled": "TRUE",},
  /* was "Lamb",
     once */
  "optimizer": {"type": "adamw", "params": {"lr": "1e-3", "betas": [0.9, "0.95", /* ! */ ]}},
  "zero_optimization": {"stage": "3", "cpu_offload": 1, "offload_param": null},
}
"""
EXACT = {"precision": "fp32", "weights": "exact", "gradients": "exact", "max_grad_norm": 1.0}
LOCAL = {"local_steps": 8, "outer_lr": 0.5, "outer_momentum": 0}


def zero(**settings):
    return {"zero_optimization": settings}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it_reads_as_a_clean_one(encoding, newline, tmp_path):
    (tmp_path / "a.json").write_text(AS_SAVED, encoding, newline=newline)
    found = read(tmp_path / "a.json")
    assert repr(found.values) == repr(read(CLEAN).values)
    assert found.idle == []


JSON = st.recursive(
    st.booleans() | st.integers() | st.text('ab"\\/#*,]}:\n'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('ab"\\/#,:'), inner),
    max_leaves=12,
)


@given(JSON)
def test_comments_and_trailing_commas_change_no_value(value):
    lines = json.dumps(value, indent=1).split("\n")
    text = "\n".join(f'{line}{"" if line[-1] in ",[{" else ","} /* ] */ // "' for line in lines)
    assert parse_json(text, Path("a")) == value


def test_numbers_and_escapes_read_as_in_plain_json():
    text = '[1.0, 5e8, -0.0, 1e400, NaN, -Infinity, "\\ud83d\\ude00", {"\\u0061": null}]'
    assert repr(parse_json(text, Path("a"))) == repr(json.loads(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"fp16": {},\n/*\n*/ "fp16": {}}', 'line 3 of .* repeats the key "fp16"'),
        ('{"a": 1,\n"\\u0061": 2}', "line 2 of .* repeats the key"),
        ('{\n// a\n"a": 1\n"b": 2}', "line 4 of .* is not valid JSON"),
        ('{"a": True, "b": 1\n}', "line 1 of .* is not valid JSON"),
        ('{"a": 1}\n{"b": 2}', "line 2 of .* is not valid JSON"),
        ('{"a": 1', "line 1 of .* is not valid JSON"),
        ('{"a": [,]}', "line 1 of .* is not valid JSON"),
        ('{"a": 1,,}', "line 1 of .* is not valid JSON"),
        ('{"a": 1}\n/* open', "line 2 of .* never closed"),
        ("[" * 900_000, "more than 32 levels"),
        ('"\\' * 400_000, "is not valid JSON"),
        (" " * 1_000_001, "the limit is 1,000,000"),
        ("[1]", "one JSON object"),
        ("// nothing", "one JSON object"),
    ],
    ids=lambda value: value[:12],
)
def test_a_broken_file_says_where(text, message, tmp_path):
    (tmp_path / "a.json").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, {"stage": 2}),
        ({"zero_optimization": True, "gradient_clipping": 0}, {"stage": 2, "max_grad_norm": None}),
        (zero(stage=3), {"layout": "world", "hpz": False}),
        (
            zero(stage=3, zero_quantized_weights=True, zero_hpz_partition_size=16),
            {"layout": "world", "hpz": 4, "weights": "int8"},
        ),
        (
            zero(stage=2, zero_quantized_gradients=True, zero_quantized_nontrainable_weights=True),
            {"layout": "world", "hpz": False, "stage": 2, "gradients": "int4", "frozen": "int8"},
        ),
        (zero(stage=3, mics_shard_size=2), {"ranks_per_node": 2}),
        (zero(stage=2, cpu_offload=True), {"stage": 2, "offload_optimizer": True}),
        (
            zero(stage=3, mics_shard_size=64, cpu_offload_params=True),
            {"ranks_per_node": 4, "offload_optimizer": True, "offload_parameters": True},
        ),
        ({"zpp": {"layout": "node"}}, {"weights": "auto", "gradients": "auto"}),
        (
            zero(stage=3, zero_quantized_weights=False) | {"zpp": {"layout": "World"}},
            {"layout": "world", "gradients": "auto"},
        ),
        ({"zpp": {"timeout": 60, "frozen": "NF4"}}, {"stage": 2, "timeout": 60, "frozen": "nf4"}),
        (zero(stage=3) | {"zpp": LOCAL}, LOCAL | {"weights": "auto", "gradients": "auto"}),
        (
            zero(zero_quantized_weights=False) | {"zpp": LOCAL},
            LOCAL | {"stage": 2, "gradients": "auto"},
        ),
        ({"zpp": {"gradients": "auto"}}, {"stage": 2, "gradients": "auto"}),
        (
            {"fp16": {"enabled": True, "loss_scale": 128}},
            {"stage": 2, "precision": "fp16", "loss_scaler": StaticLossScaler(128)},
        ),
        (
            {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 7.0}},
            {"stage": 2, "precision": "fp16", "loss_scaler": DynamicLossScaler(16, 7)},
        ),
        ({"fp16": {"enabled": "auto"}, "gradient_clipping": "auto"}, {"stage": 2}),
    ],
)
def test_a_config_is_exact_but_for_what_it_switches_on(config, expected):
    assert build_config(read(config), ranks=4) == Config(**EXACT | expected)


def test_tuning_keys_and_their_misspellings_are_listed():
    found = read(
        zero(stage=3, overlap_com=True, stage3_prefetch_bucket_size=15099494.4, steps_per_print=1)
        | {"aio": {"anything": 1}, "my_seed": 3, "amp": {"enabled": False, "opt_level": "O1"}}
    )
    names = "overlap_com stage3_prefetch_bucket_size steps_per_print aio my_seed amp"
    assert [key.rpartition(".")[2] for key in found.idle] == names.split()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (zero(offload_param={"device": "NVMe"}), "offload_param.device is 'NVMe'.*\"cpu\""),
        ({"optimizer": {"type": "Lamb", "params": {"max_coeff": 1}}}, "'Lamb'.* a Lamb of your"),
        ({"optimizer": {"type": "Muon", "params": {"per_head_muon": True}}}, "lacks .*per_head"),
        ({"zpp": {"local_steps": 0}}, "zpp.local_steps is 0; it must be a whole number"),
        ({"pipeline": {"stages": 4}}, "lacks pipeline .*stage 3"),
        ({"amp": {"enabled": "true"}}, "lacks amp .*bf16.enabled"),
        ({"gradient_allreduce_op": "sum"}, "lacks gradient_allreduce_op"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction"),
        ({"gradient_cliping": 0.5}, "did you mean gradient_clipping"),
        ({"zero_optimisation": {}}, "did you mean zero_optimization"),
        (zero(zero_quantised_weights=True), "did you mean .*zero_quantized_weights"),
        ({"zero_quantized_weights": True}, "wrong place.*zero_optimization.zero_quantized_w"),
        ({"zpp": {"colour": 1}}, "zpp.colour is unknown; zpp takes"),
        ({"deepspeed": {"train_batch_size": 4}}, "none of its keys .deepspeed."),
        ({"fp16": True}, "must be an object"),
        ({"fp16": {"enabled": "yes please"}}, "true or false"),
        ({"fp16": {"enabled": 1}, "bf16": {"enabled": 1}}, "both true"),
        ({"bf16": {"enabled": 0}, "bfloat16": {"enabled": 1}}, "one setting, and disagree"),
        ({"train_batch_size": 2.5}, "a whole number"),
        ({"train_batch_size": True}, "a whole number"),
        ({"gradient_clipping": float("nan")}, "a number of at least 0"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.type must name"),
        ({"scheduler": {"type": "WarmupLR", "params": {"cos_min_ratio": 0}}}, "nothing to Warm"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=message):
        read(config)


def batch(total=None, micro=None, steps=None):
    return read({keys.BATCH: total, keys.MICRO_BATCH: micro, keys.ACCUMULATION: steps})


def test_any_two_batch_sizes_give_the_third():
    for sizes in ((24, 3, 2), (24, 3, "auto"), (24, None, 2), ("auto", 3, 2)):
        assert batch_of(batch(*sizes), 4) == Batch(3, 2, 4)
    assert batch_of(batch(24), 4) == Batch(6, 1, 4)
    assert batch_of(batch(), 4) == Batch(1, 1, 4)
    for sizes in ((24, 3, 3), (24, 4), (24, None, 4), (2,), (8, 8, 1), (8, 16)):
        with pytest.raises(ValueError, match="train_batch_size is"):
            batch_of(batch(*sizes), 4)


def test_a_file_for_one_rank_keeps_its_step_size_and_says_so():
    assert batch_of(batch(8, 8), 4) == Batch(2, 1, 4)
    assert "micro-batches of 2, not 8" in remarks(batch(8, 8), 4)[0]
    assert remarks(batch(8, 2), 4) == []


def test_the_caller_fills_auto_and_must_agree_with_the_rest():
    given = {keys.MICRO_BATCH: ("the size", 3)}
    assert filled(batch(micro="auto"), given).values == {keys.MICRO_BATCH: 3}
    with pytest.raises(ValueError, match="= 4, but the size is 3"):
        filled(batch(micro=4), given)


def optimizer(kind, **params):
    config = read({"optimizer": {"type": kind, "params": params}})
    model = torch.nn.Linear(2, 2)
    return build_optimizer(config, model.parameters(), model)


def muon_groups(model, parameters=None, **params):
    config = read({"optimizer": {"type": "Muon", "params": params}})
    built = build_optimizer(config, parameters or model.parameters(), model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    found = []
    for member in built.members:
        (group,) = member.param_groups
        own = ("momentum",) if "momentum" in group else ("betas", "eps")
        settings = (group[key] for key in ("lr", "weight_decay", *own))
        found.append((type(member).__name__, " ".join(map(names.get, group["params"])), *settings))
    return found


def test_muon_has_deepspeeds_halves_defaults_and_keys():
    layers = {"Embed": torch.nn.Conv1d(2, 2, 1, bias=False), "up": torch.nn.Linear(2, 2)}
    model = torch.nn.ModuleDict(layers | {"lm_head": torch.nn.Linear(2, 2, bias=False)})
    rest = "Embed.weight up.bias lm_head.weight"
    assert muon_groups(model, ns_method="standard") == [
        ("Muon", "up.weight", 0.02, 0, 0.95),
        ("AdamW", rest, 3e-4, 0, (0.9, 0.95), 1e-10),
    ]
    shared = {"lr": 0.1, "weight_decay": 0.2, "momentum": 0.5, "eps": 0.3, "betas": [0.1, 0.2]}
    assert muon_groups(model, **shared, adam_lr=0.4, adam_w_mode=False) == [
        ("Muon", "up.weight", 0.1, 0.2, 0.5),
        ("Adam", rest, 0.4, 0.2, (0.1, 0.2), 0.3),
    ]
    groups = [{"params": model.lm_head.weight, "lr": 0.7}]
    groups.append({"params": model.up.parameters(), "weight_decay": 0})
    assert [each[1:4] for each in muon_groups(model, groups, **shared, muon_lr=0.6)] == [
        ("lm_head.weight", 0.7, 0.2),
        ("up.weight", 0.6, 0),
        ("up.bias", 0.1, 0),
    ]
    with pytest.raises(ValueError, match="nesterov is nothing to Muon"):
        muon_groups(model, nesterov=False)
    with pytest.raises(ValueError, match="would update weight, which has 4 dimensions"):
        muon_groups(torch.nn.Conv2d(2, 2, 1))


def test_a_schedule_that_overrides_muons_own_rate_is_remarked_on():
    config = {"optimizer": {"type": "Muon", "params": {"muon_lr": 0.02, "adam_lr": 0.001}}}
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.001}}
    (remark,) = remarks(read(config), 1)
    assert "muon_lr has no effect" in remark


@pytest.mark.parametrize(
    ("config", "own", "message"),
    [
        (
            zero(stage=3, zero_quantized_weights=True),
            {},
            "zero_quantized_weights chooses the world",
        ),
        (zero(stage=3, zero_hpz_partition_size=2), {}, "hpz_partition_size chooses the world"),
        ({}, {"layout": "world"}, "only layout='node' supports"),
        ({}, {"outer_momentum": 1}, "outer_momentum is 1"),
        ({}, {"local_steps": None, "outer_lr": 1}, "set local_steps too"),
    ],
)
def test_a_clash_with_local_steps_is_refused(config, own, message):
    with pytest.raises(ValueError, match=message):
        build_config(read(config | {"zpp": {"local_steps": 8} | own}), ranks=4)


def test_optimizers_have_deepspeeds_defaults():
    assert type(optimizer("adam")) is torch.optim.AdamW
    assert type(optimizer("Adam", adam_w_mode=False)) is torch.optim.Adam
    assert type(optimizer("AdamW", adam_w_mode=False)) is torch.optim.AdamW
    assert optimizer("AdamW", weight_decay="auto").defaults["weight_decay"] == 0
    assert optimizer("sgd", momentum=0.5).defaults["momentum"] == 0.5
    with pytest.raises(ValueError, match="betas is nothing to SGD"):
        optimizer("SGD", betas=[0.1, 0.2])


RECORDED = json.loads(Path(__file__).with_name("schedule_traces.json").read_text("utf-8"))


@pytest.mark.parametrize("trace", RECORDED, ids=lambda trace: trace["scheduler"]["type"])
def test_a_schedule_gives_the_rates_and_betas_recorded_from_deepspeed(trace):
    adam = optimizer("Adam", lr=0.5)
    schedule = build_schedule(read({"scheduler": trace["scheduler"]}), adam)
    (group,) = adam.param_groups
    for expected in trace["steps"]:
        assert [group["lr"], *group["betas"]] == pytest.approx(expected, abs=1e-9)
        assert schedule.get_last_lr() == [group["lr"]]
        schedule.step()


def test_the_manual_names_every_key_that_has_an_effect():
    page = (Path(__file__).parents[3] / "docs/deepspeed.md").read_text("utf-8")
    words = set(re.findall(r"\w+", page))
    names = {key.rpartition(".")[2] for key in keys.USED if ".params." not in key}
    assert names - words == set()
