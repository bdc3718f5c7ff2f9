"""`zpp plan`."""

import json
import re
import sys

import pytest
import torch

from commands import output_of
from zpp_train._cli.launch import UsageError
from zpp_train._cli.main import parse
from zpp_train._cli.plan.shapes import _MLP_MATRICES, of_count, of_hugging_face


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
        "zpp, node": (True, 4.19, pytest.approx(4.1875, abs=0.01)),
        "zpp, world": (True, 6.13, pytest.approx(alone + 6.13, abs=0.01)),
        "zpp, world without hpZ": (True, 10.2, pytest.approx(alone + 10.2, abs=0.01)),
        "zpp, 8 local steps": (True, pytest.approx(2.14 / 8, abs=0.002), 3),
        "HSDP": (True, 16, 19),
        "ZeRO-3": (True, 48, 51),
    }
    assert "Recommended: Config(accumulation_steps=1)" in output
    assert "calls for local steps" not in output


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


@pytest.mark.parametrize("kind", _MLP_MATRICES)
def test_a_known_architecture_has_the_parameters_of_the_real_model(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert of_hugging_face(str(tmp_path)).parameters == pytest.approx(real, rel=0.002)


def test_an_unknown_architecture_asks_for_a_count(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(UsageError, match="'t5'; give --parameters"):
        run("plan", "--model", tmp_path)
