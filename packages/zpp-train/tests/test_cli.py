import contextlib
import io
import json
import math
import os
import re
import signal
import sys
import time

import pytest
import torch

import ranks
from commands import ZPP, members, needs_namespaces, output_of, started, two_torchruns
from zpp_comm import _transfer
from zpp_core import Topology
from zpp_core._rounds import predict_round
from zpp_train._cli import main
from zpp_train._cli.bench import command as bench
from zpp_train._cli.bench import network, report
from zpp_train._cli.bench.race import Race
from zpp_train._cli.train.gpt import GPT

TEXT = "Größe zählt — 大小 is a line of text.\n" * 40


def namespaces(process):
    return re.findall(rf"zpp-{process.pid}-\w+", output_of("ip", "netns", "list"))


def figure(label, output):
    return float(re.search(rf"{label}\s+([\d.]+)", output)[1])


def test_without_a_gpu_the_demo_learns_and_reports_its_bytes():
    output = output_of(ZPP, "train", "--steps", "30", backend="gloo")
    assert "2 node(s) of 2 rank(s)" in output
    assert "Joined the job" not in output
    assert re.search(r"30/30 .*loss \d.*tokens/s", output)
    assert figure("Held-out loss:", output) < 3.2  # guessing gives 5.5
    assert 4.25 < figure(r"zpp \(counted\).* bytes", output) < 4.6
    assert figure(r"ZeRO-3.* bytes", output) == 36


def train_on_two_nodes(*texts):
    return two_torchruns(*((ZPP, "train", str(text), "--steps=3") for text in texts))


def test_under_torchrun_it_joins_the_job(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    (first, first_code), (second, second_code) = train_on_two_nodes(*[tmp_path / "text"] * 2)
    assert (first_code, second_code) == (0, 0), first + second
    assert "2 node(s) of 1 rank(s)" in first
    assert ("Held-out loss" in first, "Held-out loss" in second) == (True, False)
    for line in ("Joined the job as node 1", "Finished step 3"):
        assert (first.count(line), second.count(line)) == (0, 1)


def test_a_file_that_one_node_lacks_stops_both_with_one_error_each(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    for output, code in train_on_two_nodes(tmp_path / "text", tmp_path / "absent"):
        assert code != 0
        assert output.count("error: rank 1: cannot read") == 1
        assert "Training" not in output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"too short", "has 9 bytes"),
        (b"line\nGr\xf6\xdfe", "byte 0xf6 on line 2"),
        (b"ab\0" * 999, "NUL bytes"),
    ],
    ids=["missing", "empty", "blank", "short", "latin-1", "binary"],
)
def test_a_bad_text_file_gives_one_line(content, message, tmp_path, monkeypatch, capsys):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert run_here(monkeypatch, "train", str(tmp_path / "text")) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert str(tmp_path / "text") in line


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "is not valid JSON"),
        ("[" * 100_000, "more than 32 levels"),
        ('{"text": "a", "text": "b"}', 'repeats the key "text"'),
        ('{"text": "a", "Text": "b"}', "repeats a key"),
        ("null", "must be an object"),
        ('{"text": "\\ud800"}', "is not valid JSON"),
        ('["text"]', "must be an object"),
        ('{"content": "a"}', 'either "text" or "messages", or "prompt" and "completion", but has'),
        ('{"text": 5, "messages": null}', "must be a string"),
        ('{"messages": [{"role": "user"}]}', '"role" and "content"'),
        ('{"messages": [{"role": "user", "content": "a"}]}', "need --model"),
    ],
    ids=[
        "cut",
        "deep",
        "twice",
        "case",
        "null",
        "surrogate",
        "list",
        "key",
        "number",
        "message",
        "chat",
    ],
)
def test_a_bad_json_line_is_named(line, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a\u2028b"}}\n\n{line}\n', "utf-8")
    assert run_here(monkeypatch, "train", str(tmp_path / "a.jsonl")) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert f"line 3 of {tmp_path / 'a.jsonl'}" in error


def run_here(monkeypatch, *argv):
    monkeypatch.setattr(sys, "argv", ["zpp", *argv])
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)
    return main.main()


@pytest.mark.parametrize(
    "argv",
    [
        "train --steps 0",
        "train --seed x",
        "train --lr inf",
        "train --lora",
        "train --local-steps 8 --layout world",
        "train --optimizer lion",
        "train --frozen int8 --model m",
        "train --frozen int3 --model m --lora",
        "bench --link-mbit nan",
    ],
)
def test_a_bad_option_is_named(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main.parse(argv.split())
    assert f"argument {argv.split()[1]}:" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("how", ["ctrl-c", "launcher killed", "rank killed"])
def test_no_process_is_left_behind(how):
    with started(ZPP, "train", "--steps=100000", "--ranks-per-node=1", backend="gloo") as process:
        assert any("Training" in line for line in process.stdout)
        workers = set(members(process)) - {process.pid}
        assert len(workers) == 2
        if how == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait() == 130
            assert members(process) == []
            assert "Traceback" not in process.stdout.read()
        else:
            os.kill(process.pid if how == "launcher killed" else max(workers), signal.SIGKILL)
            assert process.wait() != 0
            while members(process):  # the test's own timeout ends a wait in vain
                time.sleep(0.1)


@pytest.mark.parametrize(("uid", "tool", "message"), [(1000, "ip", "root"), (0, None, "iproute2")])
def test_bench_says_what_it_lacks(uid, tool, message, monkeypatch, capsys):
    monkeypatch.setattr(network.os, "geteuid", lambda: uid)
    monkeypatch.setattr(network.shutil, "which", lambda _: tool)
    assert run_here(monkeypatch, "bench") == 2
    assert message in capsys.readouterr().err


@needs_namespaces
def test_the_kernel_counts_about_four_bits_a_parameter(tmp_path):
    micro_batches = 2
    options = f"--steps=1 --link-mbit=2000 --micro-batches={micro_batches} --layers=1"
    options += f" --only node rot1 world fsdp2 --json={tmp_path}/bench.json"
    with started(ZPP, "bench", *options.split(), backend="gloo") as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    assert namespaces(process) == []
    assert 4.25 < figure("\nzpp, node", output) <= 4.6
    assert 1.25 < figure("node, rot1", output) <= 1.5
    # With hpZ, only the first micro-batch gathers weights across nodes.
    assert 1 < figure("\nzpp, world", output) / (4.125 + 2.125 * micro_batches) <= 6.7 / 6.25
    assert [float(gap) <= 5 for gap in re.findall(r"within ([\d.]+)%", output)] == [True] * 3
    assert figure("\nHSDP", output) == pytest.approx(16, rel=0.05)
    assert figure("fully sharded", output) == pytest.approx(48 * micro_batches, rel=0.05)
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [result["mbit"] for result in results] == [None] * 5 + [2000] * 5


@pytest.mark.parametrize("options", ["--no-hsdp", "--no-hsdp --only hsdp --link-mbit 5"])
def test_bench_says_when_it_needs_hsdp(options, monkeypatch, capsys):
    assert run_here(monkeypatch, "bench", *options.split()) == 2
    assert "--no-hsdp" in capsys.readouterr().err


def bench_of_a_narrow_model(options):
    """On loopback. In the place of the kernel's counter, it counts all that is handed to gloo."""
    sent, start = [0], _transfer._start

    def counted(group, outgoing, incoming, in_node):
        sent[0] += sum(message.nbytes for message in outgoing)
        return start(group, outgoing, incoming, in_node)

    ranks.patch(_transfer, "_start", counted)
    ranks.patch(network, "sent_bytes", lambda: sent[0])
    ranks.patch(network, "throttle", lambda _: None)
    ranks.patch(bench, "_WIDTH", 32)
    with contextlib.redirect_stdout(output := io.StringIO()):
        assert bench.run_rank(main.parse(["bench", *options.split()])) == 0
    return output.getvalue()


def test_bench_counts_whole_rounds_of_local_steps_alone(tmp_path):
    options = f"--only local --no-hsdp --link-mbit 2 --layers 1 --json {tmp_path}/bench.json"
    output = ranks.run(2, 1, bench_of_a_narrow_model, options, backend="gloo")[0]
    assert "HSDP" not in output
    assert re.search(r"of its full speed\nzpp, 32 local steps +0\.\d{3,} +\d+ +\d+%", output)
    shapes = [parameter.shape for parameter in GPT(32, 1).parameters()]
    a_round = predict_round(shapes, Topology(2, 1), 32, unsplit=range(2, len(shapes))).total_bytes
    free, slow = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert free["sent_bytes"] == free["counted_bytes"] == slow["sent_bytes"]
    assert free["sent_bytes"] == [pytest.approx(a_round / 32, rel=0.02)]


def test_bench_finds_each_contenders_time_to_the_loss_of_the_first(tmp_path):
    options = "--only ddp powersgd stage0 --no-hsdp --link-mbit 2 --layers 1 --steps 1"
    options += f" --loss-steps 12 --json {tmp_path}/bench.json"
    output = ranks.run(2, 1, bench_of_a_narrow_model, options, backend="gloo")[0]
    goal, curves = json.loads((tmp_path / "bench.json").read_text())["held_out"].values()
    assert goal == curves["DDP"]["12"] < curves["DDP"]["0"]
    steps = dict(re.findall(r"^(\S.*?)  +(\d+)$", output.partition("Steps to")[2], re.M))
    assert int(steps["DDP"]) == int(steps["zpp, stage 0"]) == 12
    *_, at_12, last = curves["DDP, PowerSGD of rank 4"].items()
    assert (at_12[0], last[0]) == ("12", "13")
    assert at_12[1] > goal > last[1]
    assert re.search(r"Against DDP, zpp, stage 0 is [\d.]+x \(one burst\)", output)


def test_a_speed_is_the_median_and_the_range_of_its_bursts_ratios():
    bursts = {"DDP": [2.0, 9.0, 4.0], "zpp, stage 0": [1.0, 3.0, 4.0]}
    samples = {name: report.Samples(seconds, [1] * 3) for name, seconds in bursts.items()}
    assert "stage 0 is 2.00x (1.00 to 3.00)" in report.text({report.Link(): samples}, 1, None)


def test_a_loss_is_reached_between_two_evaluations_or_not_at_all():
    race = Race(2.0, {"early": {0: 5.0, 10: 2.5, 20: 1.5}, "never": {0: 5.0, 10: math.nan}})
    assert (race.steps("early"), race.steps("never")) == (15, None)


def losses_under(*keys):
    def build():
        torch.manual_seed(0)
        return GPT(32, 1)

    topology = Topology.from_env()
    windows = torch.randint(256, (2, 2, 65), generator=torch.manual_seed(topology.rank))
    entrants = bench.contenders(build, topology, len(windows), keys)
    return [[each.step(windows).item() for _ in range(6)] for each in entrants.values()]


def test_the_contenders_take_the_same_steps():
    keys = "hsdp", "ddp", "powersgd", "stage0"
    for hsdp, ddp, power_sgd, stage_0 in ranks.run(2, 1, losses_under, *keys, backend="gloo"):
        gain = hsdp[0] - hsdp[-1]
        assert ddp == pytest.approx(hsdp, abs=0.05 * gain)
        assert stage_0 == pytest.approx(hsdp, abs=0.05 * gain)
        assert power_sgd[:3] == pytest.approx(ddp[:3], abs=0.01 * gain)
        assert ddp[-1] + 0.01 * gain < power_sgd[-1] < power_sgd[2]


@needs_namespaces
def test_ctrl_c_removes_the_emulated_nodes():
    with started(ZPP, "bench", backend="gloo") as process:
        while len(members(process)) < 5:
            assert process.poll() is None
            time.sleep(0.1)
        assert len(namespaces(process)) == 3
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130
        assert (members(process), namespaces(process)) == ([], [])
