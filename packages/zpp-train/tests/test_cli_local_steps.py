"""`zpp train` with Muon and local steps, and `zpp inspect` and `zpp export` on what it saves."""

import contextlib
import dataclasses
import io
import math
import re
import shutil
import signal

import pytest
import torch
import torch.distributed as dist

import ranks
from zpp_core import Topology, predict_traffic
from zpp_core._fragments import Fragments
from zpp_train._checkpoint.folder import published
from zpp_train._checkpoint.format import Checkpoint, newest_in
from zpp_train._cli import main
from zpp_train._cli.train import command, held_out, progress, task
from zpp_train._runtime.optimizer import PreparedOptimizer

load_file = pytest.importorskip("safetensors.torch").load_file
OPTIONS = "train --batch-size=1 --precision=fp32"
MUON = "--optimizer=muon --local-steps=8 --steps=12"
WINDOWS = 4


def train(folder, options, bad_batches=(), ruinous_step=None, signalled_step=None):
    """The faults are the last rank's alone. Returns the code, the output and the steps that met."""
    steps, meetings, real_step = [], set(), PreparedOptimizer.step
    is_last = dist.get_rank() == dist.get_world_size() - 1

    def step(optimizer):
        steps.append(None)
        if is_last and len(steps) == ruinous_step:
            optimizer.param_groups[0]["lr"] = 1e30
        if is_last and len(steps) == signalled_step:
            signal.raise_signal(signal.SIGTERM)
        real_step(optimizer)

    def demo(arguments):
        real = task.demo(arguments)

        def loss(batch):
            is_bad = is_last and real.model.training and len(steps) + 1 in bad_batches
            return real.loss(batch) + (math.inf if is_bad else 0)

        return dataclasses.replace(real, loss=loss, held_out_windows=WINDOWS)

    def noted(collective, steps_to_come):
        def call(*args, **kwargs):
            meetings.add(len(steps) + steps_to_come)
            return collective(*args, **kwargs)

        return call

    arguments = main.parse([*f"{OPTIONS} {options}".split(), f"--output={folder}"])
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(output := io.StringIO()),
        contextlib.redirect_stderr(output),
    ):
        patch.setattr(task, "_WIDTH", 32)
        patch.setattr(command, "demo", demo)
        patch.setattr(PreparedOptimizer, "step", step)
        patch.setattr(held_out, "from_all_ranks", noted(held_out.from_all_ranks, 0))
        patch.setattr(progress.Progress, "begin_step", noted(progress.Progress.begin_step, 1))
        code = arguments.run_rank(arguments)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return code, output.getvalue(), sorted(meetings)


def run_all(root):
    runs = {"unbroken": train(root / "unbroken", MUON)}
    runs["stopped"] = train(root / "resumed", f"{MUON} --save-every=5", signalled_step=3)
    if dist.get_rank() == 0:
        shutil.copytree(root / "resumed", root / "cut short")
        shutil.copytree(root / "resumed", root / "mid-round")
    dist.barrier()
    runs["refused"] = train(root / "resumed", "--local-steps=8 --steps=12")
    runs["resumed"] = train(root / "resumed", f"{MUON} --save-every=5")
    runs["cut short"] = train(root / "cut short", f"{MUON} --steps=5")
    # The gradient of one window can overflow by itself, with some Pythons' text.
    options = "--local-steps=4 --precision=fp16 --steps=6 --save-every=2 --batch-size=8"
    runs["skipping"] = train(root / "skipping", options, bad_batches=(2, 3))
    runs["ruined"] = train(root / "ruined", "--local-steps=4 --save-every=2", ruinous_step=3)
    runs["stuck"] = train(root / "stuck", "--local-steps=4", bad_batches=range(99))
    options = "--local-steps=4 --precision=fp16"
    runs["overflowing"] = train(root / "overflowing", options, bad_batches=range(99))

    with pytest.MonkeyPatch.context() as patch:  # Release 8f0e0be saved no --optimizer.
        patch.setattr(progress, "_SETTINGS", ("lr", "seed", "context", "lora", "lora_rank"))
        train(root / "old", "--steps=1")
    runs["old"] = train(root / "old", "--steps=2")
    return runs


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def runs(root):
    """Rank 0's results, by name."""
    first, second = ranks.run(2, 1, run_all, root)
    assert [run[0] for run in first.values()] == [run[0] for run in second.values()]
    return first


def saved_steps(folder):
    paths = published(folder / "checkpoints")
    return [Checkpoint(path).rank_state(0)["extra"]["steps"] for path in paths]


def small_demo(monkeypatch):
    monkeypatch.setattr(task, "_WIDTH", 32)
    return task.demo(main.parse(["train"]))


def test_a_run_stopped_in_mid_round_resumes_to_the_bits_of_an_unbroken_one(runs, root):
    assert [runs[name][0] for name in ("unbroken", "stopped", "resumed")] == [0, 143, 0]
    assert "Resumed at step 5" in runs["resumed"][1]
    unbroken, resumed = (load_file(root / n / "model.safetensors") for n in ("unbroken", "resumed"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["unbroken", "cut short"])
def test_the_held_out_loss_is_that_of_the_exported_model(name, runs, root, monkeypatch):
    assert Checkpoint(newest_in(root / name / "checkpoints")).local_steps["is_agreed"]
    demo = small_demo(monkeypatch)
    untrained = demo.loss(windows := demo.corpus.batch(demo.corpus.held_out(WINDOWS))).item()
    demo.model.load_state_dict(load_file(root / name / "model.safetensors"))
    shown = float(re.search(r"Held-out loss: (\S+)", runs[name][1])[1])
    assert shown == pytest.approx(demo.loss(windows).item(), abs=2e-4)
    assert shown < 0.95 * untrained


def test_nodes_meet_only_after_a_round_a_save_and_the_last_step(runs):
    assert runs["unbroken"][2] == [8, 12]
    assert [5 + step for step in runs["resumed"][2]] == [8, 10, 12]


def test_the_report_has_the_mean_bytes_of_a_step(runs, monkeypatch):
    shapes = [parameter.shape for parameter in small_demo(monkeypatch).model.parameters()]
    fragments = Fragments(shapes, Topology(2, 1), 8)
    traffic = predict_traffic(fragments, gradient_bits=2, weight_bits=2)
    a_round, output = traffic.gradient_bytes + traffic.weight_bytes, runs["unbroken"][1]
    mean, bits = re.search(r"counted\) +([\d,]+) bytes +(\S+)", output).groups()
    at_the_end = re.search(r"mean of 12 step.* sent ([\d,]+) bytes", output)[1]
    mean, at_the_end = (int(text.replace(",", "")) for text in (mean, at_the_end))
    assert 12 * mean + at_the_end == pytest.approx((12 / 8 + 1) * a_round, rel=0.1)
    assert a_round <= at_the_end < 1.5 * a_round
    assert float(bits) == pytest.approx(8 * mean / sum(map(math.prod, shapes)), abs=6e-4)


def test_another_optimizer_is_refused_by_name_and_a_run_that_saved_none_goes_on(runs):
    assert runs["refused"][0] == 2
    assert "--optimizer is adamw, but was muon" in runs["refused"][1]
    assert (runs["old"][0], "Resumed at step 1" in runs["old"][1]) == (0, True)


def test_a_save_waits_for_a_step_that_every_node_has_applied(runs, root):
    assert runs["skipping"][0] == 0
    assert saved_steps(root / "skipping") == [6, 4]


@pytest.mark.parametrize(
    ("name", "message", "kept"),
    [
        ("ruined", "step 4, the held-out loss is nan", [2]),
        ("stuck", "step 10, the loss or a gradient", []),
        ("overflowing", "at any loss scale", []),
    ],
)
def test_one_node_that_diverges_stops_all(name, message, kept, runs, root):
    assert runs[name][0] == 1
    assert message in runs[name][1]
    assert saved_steps(root / name) == kept


def zpp(*argv):
    arguments = main.parse(list(map(str, argv)))
    return arguments.start(arguments, argv)


def test_inspect_and_export_tell_of_each_node(runs, root, capsys):
    folder = root / "mid-round" / "checkpoints"
    assert zpp("inspect", folder) == 0
    size = sum(path.stat().st_size for path in folder.glob("*/*.safetensors"))
    output = capsys.readouterr().out
    for text in (f"2, {size:,} bytes", "5 taken, 5 applied", "2 nodes has its own", "Muon + AdamW"):
        assert text in output
    assert zpp("inspect", newest_in(root / "skipping" / "checkpoints")) == 0
    output = capsys.readouterr().out
    assert "6 taken, 6 (node 0), 4 (node 1) applied" in output
    assert "loss scale 65536 (node 0), 32768 (node 1)" in output
    assert "the same on all nodes" in output

    assert zpp("export", folder, root / "exported") == 0
    assert "the mean of the weights of its 2 nodes" in capsys.readouterr().out
    name, path = "blocks.0.up.weight", newest_in(folder)
    own = [load_file(file)[f"masters/{name}"] for file in path.glob("*.safetensors")]
    assert not torch.equal(*own)
    exported = load_file(root / "exported" / "model.safetensors")[name]
    arrived = [load_file(file).get(f"arrived/{name}", 0) for file in path.glob("*.safetensors")]
    torch.testing.assert_close(exported.flatten(), sum(own + arrived) / 2)
