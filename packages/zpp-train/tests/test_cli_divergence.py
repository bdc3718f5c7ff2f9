"""`zpp train`, when its loss stops being finite."""

import contextlib
import dataclasses
import io
import json
import math

import pytest
import torch
import torch.distributed as dist

import ranks
from zpp_train._checkpoint.folder import published
from zpp_train._checkpoint.format import Checkpoint
from zpp_train._cli import main
from zpp_train._cli.train import command, task
from zpp_train._runtime.optimizer import PreparedOptimizer


def train(folder, options, bad_batches=(), ruinous_step=None):
    """The last rank's loss is infinite in `bad_batches`. `ruinous_step` has an enormous rate."""
    steps, real_step = [], PreparedOptimizer.step

    def step(optimizer):
        steps.append(None)
        if len(steps) == ruinous_step:
            optimizer.param_groups[0]["lr"] = 1e30
        real_step(optimizer)

    def demo(arguments):
        real = task.demo(arguments)

        def loss(batch):
            is_bad = real.model.training and dist.get_rank() and len(steps) + 1 in bad_batches
            return real.loss(batch) + (math.inf if is_bad else 0)

        return dataclasses.replace(real, loss=loss, held_out_windows=4)

    ranks.patch(task, "_WIDTH", 32)
    ranks.patch(command, "demo", demo)
    ranks.patch(PreparedOptimizer, "step", step)
    options = f"train --batch-size=1 --precision=fp32 --save-every=1 {options}".split()
    arguments, output = main.parse([*options, f"--output={folder}"]), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        return arguments.run_rank(arguments), output.getvalue()


def saved_steps(folder):
    paths = published(folder / "checkpoints")
    return [Checkpoint(path).rank_state(0)["extra"]["steps"] for path in paths]


@pytest.mark.parametrize(
    ("options", "faults", "message", "kept"),
    [
        ("--steps=99", {"ruinous_step": 3}, "step 3, the held-out loss is nan", [2, 1]),
        ("--steps=3 --layout=world", {"ruinous_step": 3}, "step 3, the held-out loss", [2, 1]),
        ("--steps=99 --save-every=50", {"ruinous_step": 3}, "step 4, the held-out loss", []),
        ("--steps=99", {"bad_batches": range(3, 99)}, "step 12, the loss or a gradient", [2, 1]),
        ("--steps=2", {"bad_batches": (1, 2)}, "step 2, the loss or a gradient", []),
        ("--steps=99 --precision=fp16", {"bad_batches": range(99)}, "at any loss scale", []),
    ],
)
def test_a_diverged_run_stops_and_keeps_only_good_weights(options, faults, message, kept, tmp_path):
    for code, output in ranks.run(2, 1, train, tmp_path, options, **faults):
        assert code == 1
        assert "training has diverged" in output
        assert message in output
    assert saved_steps(tmp_path) == kept
    assert not (tmp_path / "model.safetensors").exists()
    rows = (tmp_path / "logs" / "metrics.jsonl").read_text().splitlines()
    assert f"after step {json.loads(rows[-1], parse_constant=pytest.fail)['step']}," in output


@pytest.mark.parametrize(
    ("options", "bad_batches"), [("--steps=4", (2, 3)), ("--steps=14 --precision=fp16", range(13))]
)
def test_bad_batches_and_overflows_are_only_skipped(options, bad_batches, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    results = ranks.run(2, 1, train, tmp_path, options, bad_batches)
    assert [code for code, _ in results] == [0, 0]
    exported = safetensors.load_file(tmp_path / "model.safetensors")
    assert all(torch.isfinite(tensor).all() for tensor in exported.values())
