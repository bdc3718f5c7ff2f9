"""`zpp plan`."""

import json
import re
import sys

import pytest
import torch

from commands import output_of
from peaks import Case, save_random_model
from zpp_train._cli.launch import UsageError
from zpp_train._cli.main import parse
from zpp_train._cli.plan.configs import llama_of
from zpp_train._cli.plan.shapes import of_count, of_sizes


def run(*argv):
    arguments = parse(list(map(str, argv)))
    return arguments.start(arguments, argv)


def rows(output):
    """For each name: whether it fits, its bits, and its seconds."""
    found = re.findall(r"^(.+?)  +[\d,.]+ \w+ +(yes|no) .* ([\d.]+) +([\d,.]+)$", output, re.M)
    return {n: (fits == "yes", float(b), float(s.replace(",", ""))) for n, fits, b, s in found}


def test_the_largest_plan_needs_no_torch():
    script = "import sys; from zpp_train._cli.main import main; main(); print(sorted(sys.modules))"
    command = sys.executable, "-c", script, "plan", "--parameters=405B", "--nodes=1024"
    output = output_of(*command, backend="gloo")  # Strict mode would import torch itself.
    assert "405,000,000,000 parameters" in output
    assert "Recommended: Config(layout='world', hpz=False" in output
    assert "'zpp_core'" in output
    assert "'torch'" not in output


def test_bits_and_seconds_follow_the_design(capsys):
    job = "--parameters 1e9 --ranks-per-node 2 --link-mbit 1000 --compute-seconds 3"
    run("plan", *job.split(), "--backend", "gloo")
    output = capsys.readouterr().out
    # The link is the limit, so only compute that overlaps with nothing adds to its time.
    alone = 3 * of_count(10**9).gathered_parameters / 1e9
    # Gains add under 0.01 bits to each message, whose scales have 0.125, or 0.25 in differences.
    assert rows(output) == {
        # The weights, half of the bytes, cannot overlap with the forward, a third of the compute.
        "zpp, node in stage 2": (True, 4.19, pytest.approx(1 + 4.1875, abs=0.01)),
        "zpp, node": (True, 4.19, pytest.approx(4.1875, abs=0.01)),
        "zpp, world": (True, 6.13, pytest.approx(alone + 6.13, abs=0.01)),
        "zpp, world without hpZ": (True, 10.2, pytest.approx(alone + 10.2, abs=0.01)),
        "zpp, 8 local steps": (True, pytest.approx(2.14 / 8, abs=0.002), 3),
        "HSDP": (True, 16, 19),
        "ZeRO-3": (True, 48, 51),
    }
    assert "Recommended: Config(accumulation_steps=1)" in output
    assert "calls for local steps" not in output


@pytest.mark.parametrize(("option", "is_advised"), [("", False), ("--compute-seconds=0.01", True)])
def test_only_a_measured_step_calls_for_local_steps_to_gain_milliseconds(
    option, is_advised, capsys
):
    run("plan", "--parameters=135M", *option.split())
    output = capsys.readouterr().out
    assert rows(output)["zpp, node"][2] > 2 * rows(output)["zpp, 8 local steps"][2]
    assert ("calls for local steps" in output) == is_advised


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--link-mbit=400000", ["may not need zpp"]),
        ("--nodes=1", ["may not need zpp"]),
        ("", ["prefer Config(stage=2, accumulation_steps=16)"]),
        ("--memory-gb=24", []),
    ],
)
def test_it_names_a_simpler_choice_that_fits_and_is_as_fast(options, advice, capsys):
    run("plan", "--parameters=7B", "--micro-batches=16", *options.split())
    assert re.findall(r"may not need zpp|prefer .*\)", capsys.readouterr().out) == advice


@pytest.mark.parametrize(
    ("gigabytes", "layout"),
    [(80, ""), (60, "layout='world', "), (24, "layout='world', hpz=False, ")],
)
def test_with_offload_it_takes_the_fastest_layout_that_fits(gigabytes, layout, capsys):
    run("plan", "--parameters=70B", f"--memory-gb={gigabytes}")
    assert f"more nodes, or Config({layout}offload_optimizer=True" in capsys.readouterr().out


@pytest.mark.parametrize(("mbit", "is_named"), [(1000, True), (400_000, False)])
def test_it_names_a_much_faster_layout_that_offload_makes_room_for(mbit, is_named, capsys):
    run("plan", "--parameters=7B", "--micro-batches=8", "--memory-gb=12", f"--link-mbit={mbit}")
    output = capsys.readouterr().out
    assert "Recommended: Config(layout='world', " in output
    assert ("fits with offload: Config(offload_optimizer=True, acc" in output) == is_named


def test_local_steps_that_need_offload_must_beat_offload_alone(capsys):
    job = "--parameters=7B --micro-batches=8 --memory-gb=13 --link-mbit=16000 --compute-seconds=6"
    run("plan", *job.split())
    table = rows(output := capsys.readouterr().out)
    assert "Recommended: Config(layout='world', acc" in output
    assert table["zpp, world"][2] > 1.5 * table["zpp, 8 local steps"][2]
    assert "local steps:" not in output


def local_row(capsys, options):
    run("plan", "--parameters=8B", "--compute-seconds=1", *options.split())
    output = capsys.readouterr().out
    ((name, row),) = (each for each in rows(output).items() if "local steps" in each[0])
    return int(name.split()[1]), *row, output


@pytest.mark.parametrize(("mbit", "count"), [(3000, 8), (1000, 16), (600, 32), (1, 512)])
def test_a_slow_link_calls_for_the_fewest_local_steps_that_hide_it(mbit, count, capsys):
    found, *_, output = local_row(capsys, f"--link-mbit={mbit}")
    assert found == count
    assert f"calls for local steps: Config(local_steps={count}, acc" in output
    assert "change the algorithm, and cost some loss" in output


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ("--link-mbit=1000 --local-steps=32", 1),
        ("--link-mbit=100 --local-steps=32", 8 * 2.145 / 32 / 0.1),  # the link's time
        ("--link-mbit=1000 --local-steps=2", 1 + 8 * 2.145 / 2),  # too few to overlap
        ("--link-mbit=1e6 --local-steps=4 --delay-ms=900", 1),  # A leg has one step.
        ("--link-mbit=1e6 --local-steps=4 --delay-ms=3000", 3),
    ],
)
def test_a_local_step_takes_the_longest_of_compute_bytes_and_delay(options, seconds, capsys):
    count, _, bits, found, _ = local_row(capsys, options)
    assert bits == pytest.approx(2.145 / count, rel=0.01)
    assert found == pytest.approx(seconds, rel=0.02)


@pytest.mark.parametrize(
    ("gigabytes", "advice"), [(25, "=16, offload_optimizer=True"), (1, "Nothing fits")]
)
def test_local_steps_are_recommended_only_as_they_fit(gigabytes, advice, capsys):
    _, fits, *_, output = local_row(capsys, f"--link-mbit=1000 --memory-gb={gigabytes}")
    assert (fits, advice in output) == (False, True)


@pytest.mark.parametrize(
    ("gigabytes", "advice"),
    [(35, "Config(layout='world', acc"), (10, "offload_optimizer=True"), (1, "Nothing fits")],
)
def test_less_memory_changes_the_advice(gigabytes, advice, capsys):
    run("plan", "--parameters", "30B", "--nodes", 4, "--memory-gb", gigabytes)
    assert advice in capsys.readouterr().out


def test_a_config_is_explained_key_by_key_and_gets_a_row(tmp_path, capsys):
    zero = {"stage": 3, "zero_quantized_weights": True, "overlap_com": True, "cpu_offload": False}
    config = {"zero_optimization": zero, "bf16": {"enabled": "auto"}}
    (tmp_path / "a.json").write_text(json.dumps(config | {"gradient_accumulation_steps": 2}))
    run("plan", "--config", tmp_path / "a.json", "--parameters", "7B", "--precision", "bf16")
    output = capsys.readouterr().out
    assert re.search(r"overlap_com +no effect: tuning, if it means overlap_comm", output)
    assert re.search(r"cpu_offload +zero_optimization.offload_optimizer.device = none", output)
    assert rows(output)["this config"][1] == pytest.approx(2 * (8.125 + 8.125 + 16) / 2, abs=0.05)
    with pytest.raises(UsageError, match="= 2, but --micro-batches is 3"):
        run("plan", "--config", tmp_path / "a.json", "--micro-batches", 3)
    (tmp_path / "a.json").write_text(json.dumps(config | {"zpp": {"weights": "rot2"}}))
    with pytest.raises(UsageError, match="only layout='node' supports"):
        run("plan", "--config", tmp_path / "a.json", "--parameters", "7B")


@pytest.mark.parametrize("count", [1000, 7_200_001, 405 * 10**9, 10**15])
def test_a_count_is_met_exactly(count):
    assert of_count(count).parameters == count


SMALL = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 2000}


@pytest.fixture
def transformers():
    pytest.importorskip("peft")
    return pytest.importorskip("transformers")


def counts(output):
    """Of all parameters, and of the trained ones."""
    found = re.findall(r"^([\d,]+) (?:parameters|are trained)", output, re.M)
    return [int(each.replace(",", "")) for each in found]


def test_the_peak_of_a_fine_tune_is_predicted(transformers, tmp_path):
    model = save_random_model(tmp_path / "model", "llama", **SMALL)
    for case in (
        Case(model, "--lora --frozen int8", sizes=(2,), context=64),
        Case(model, "--lora --frozen nf4 --lora-rank 4", "world", sizes=(1, 1), context=16),
    ):
        assert case.planned_bytes() == pytest.approx(case.measured_bytes(tmp_path), rel=0.05)


def test_a_large_fine_tune_fits_only_with_checkpointing(transformers, tmp_path, capsys):
    config = llama_of(70 * 10**9) | {"num_hidden_layers": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run("plan", "--model", tmp_path, "--lora", "--frozen=int8", "--memory-gb=16")
    without, with_checkpoints = capsys.readouterr().out.split("With --activation-checkpointing")
    table, (everything, trained) = rows(without), counts(without)
    assert not any(fits for fits, *_ in table.values())
    assert rows(with_checkpoints)["zpp, node"][0]
    assert "with activation checkpointing: Config(frozen='int8', acc" in with_checkpoints
    # Only adapters cross the link, and only they get gradients.
    assert (table["HSDP"][1], table["zpp, node"][1] < 8) == (16, True)
    assert table["zpp, node"][2] == pytest.approx(4 * everything * 4096 / 300e12, rel=0.01)
    # Without hpZ, a node sends its half of the codes twice.
    bits = table["zpp, world without hpZ"][1] * trained / everything
    assert bits == pytest.approx(8.25, rel=0.02)


def test_the_second_table_and_its_advice_are_those_of_the_flag(transformers, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"model_type": "llama"}))
    job = "plan", "--model", tmp_path, "--tokens=2048", "--memory-gb=0.14", "--link-mbit=1"
    run(*job)
    _, second = capsys.readouterr().out.split("With --activation-checkpointing")
    run(*job, "--activation-checkpointing")
    flagged = capsys.readouterr().out
    assert rows(second) == rows(flagged)
    assert second.split("Recommended")[1] == flagged.split("Recommended")[1]
    assert "calls for local steps" in second


@pytest.mark.parametrize("count", [10**6, 8 * 10**9, 70 * 10**9, 405 * 10**9])
def test_a_count_becomes_a_llama_of_that_size(count, tmp_path):
    config = llama_of(count) | {"tie_word_embeddings": False}
    assert of_sizes(config, tmp_path).parameters == pytest.approx(count, rel=0.005)


def test_any_causal_architecture_is_planned_and_idle_experts_cost_no_time(
    transformers, tmp_path, capsys
):
    config = transformers.AutoConfig.for_model("olmoe", **SMALL, num_experts=16)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    run("plan", "--model", tmp_path, "--tokens=100", "--tflops=1e-3", "--precision=fp32")
    output = capsys.readouterr().out
    assert counts(output) == [real]
    assert "Memory is the peak for 1 window(s) of 100 tokens" in output
    idle = 3 * (16 - config.num_experts_per_tok) * 3 * 256 * 896
    assert f"{6 * (real - idle) * 100 / 1e9:.3g} s of compute" in output


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gemma2", "gpt2", "gpt_neox", "opt", "phi"])
def test_without_transformers_a_config_gives_about_the_same_count(
    kind, transformers, tmp_path, capsys, monkeypatch
):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    monkeypatch.setitem(sys.modules, "transformers", None)
    run("plan", "--model", tmp_path)
    output = capsys.readouterr().out
    assert counts(output) == [pytest.approx(real, rel=0.03)]
    assert "an ordinary transformer's, since this needs transformers" in output
    with pytest.raises(UsageError, match="needs transformers"):
        run("plan", "--model", tmp_path, "--lora")


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "t5"}, "", "no usable causal language model"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "", "the limit is 10000"),
        ({"model_type": "gpt2", "n_layer": 1}, "--context=2048", "at most 1024 tokens"),
        ({"model_type": "gpt2", "n_layer": 1}, "--context=3 --tokens=8", "multiple of --context"),
        ({}, "--frozen=int8", "--frozen needs --lora"),
        ({}, "--lora --frozen-embeddings=int8", "--frozen-embeddings needs --frozen"),
    ],
)
def test_bad_input_is_named(config, options, message, transformers, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=message):
        run("plan", "--model", tmp_path, *options.split())
