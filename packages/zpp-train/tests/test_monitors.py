"""The engine's monitors. tools/monitors_against_deepspeed.py has W&B, and the real DeepSpeed."""

import csv
import math
import sys

import pytest
import torch.distributed as dist

import ranks
from loops import loss_at
from models import Place, Plain
from test_engine import CONFIG, RATES, warnings
from zpp_train import initialize
from zpp_train._frontends.ds_config.building import report
from zpp_train._frontends.ds_config.reader import read

FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}


def train(monitor, folder):
    settings = {"enabled": True, "output_path": folder, "job_name": f"job{dist.get_rank()}"}
    engine, losses = initialize(model=Plain(), config=CONFIG | FP16 | {monitor: settings})[0], []
    engine.backward(loss_at(engine, Place(9, 0, 0)))
    engine.zero_grad()  # That loss is of no step.
    for step in range(3):
        losses.append(0)
        for micro_batch in range(4):
            loss = loss_at(engine, Place(step, micro_batch, dist.get_rank()))
            engine.backward(loss * (math.inf if (step, dist.get_rank()) == (1, 1) else 1))
            engine.step()
            losses[-1] += loss.item() / 4
    engine.monitor.write_events([("My own/value", 7, 1)])
    return losses


def from_csv(folder, tag):
    with (folder / f"{tag.replace('/', '_').replace(' ', '_')}.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["step", tag.split("/")[-1]]
    return {int(step): float(value) for step, value in rows}


def from_tensorboard(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return {each.step: each.value for each in EventAccumulator(str(folder)).Reload().Scalars(tag)}


@pytest.mark.parametrize(
    ("monitor", "logged"), [("csv_monitor", from_csv), ("tensorboard", from_tensorboard)]
)
def test_rank_0_logs_deepspeeds_tags_at_deepspeeds_steps(monitor, logged, tmp_path):
    if monitor == "tensorboard":
        pytest.importorskip("tensorboard")
    losses = ranks.run(2, 1, train, monitor, tmp_path)[0]
    assert [path.name for path in tmp_path.iterdir()] == ["job0"]
    for tag, expected in {
        "Train/Samples/train_loss": dict(zip((0, 24, 48), losses, strict=True)),
        "Train/Samples/lr": {24: RATES[1], 48: RATES[1], 72: RATES[2]},
        "Train/Samples/loss_scale": {24: 256, 48: 128, 72: 128},
        "My own/value": {1: 7},
    }.items():
        assert logged(tmp_path / "job0", tag) == pytest.approx(expected)


def without_a_place(file):
    said, blocked = warnings(), {"csv_monitor": {"enabled": True, "output_path": file}}
    with pytest.raises(ValueError, match=f"csv_monitor cannot write.*{file.name}"):
        initialize(model=Plain(), config=CONFIG | blocked)
    ranks.patch(sys, "path", [])
    initialize(model=Plain(), config=CONFIG | {"wandb": {"enabled": True}})
    report(read(blocked), 2)  # as the Trainer does
    return said()


def test_a_monitor_that_cannot_log_says_why(tmp_path):
    (tmp_path / "file").touch()
    first, second = ranks.run(2, 1, without_a_place, tmp_path / "file")[0]
    assert "wandb has no effect (No module named 'wandb'); run `pip install wandb`" in first
    assert "csv_monitor has no effect, because only the engine" in second


def test_a_scripts_own_keys_still_pass_beside_the_monitors():
    own = {"project": 1, "output_path": 2, "use_wandb": 3, "tensorboard": {"enabled": False}}
    found = read(own | {"wandb": {"enabled": "true", "team": "a", "group": None, "name": "b"}})
    assert found.monitors == {"wandb": {"team": "a"}}
    assert (found.values, found.idle) == ({}, ["project", "output_path", "use_wandb", "wandb.name"])
