import copy
import json
import math
import os
import shutil
import threading
import zlib
from pathlib import Path
from unittest import TestCase

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import models
import ranks
import resumable
import zpp_train
from loops import (
    EXACT,
    Recipe,
    adamw,
    both_layouts,
    full_disk_on_the_last_rank,
    loss_at,
    prepared,
    sgd,
    take_step,
    weights,
)
from models import Place
from zpp_optim import DynamicLossScaler
from zpp_train import Config, full_state_dict, load, prepare, resume, save
from zpp_train._checkpoint import writing
from zpp_train._checkpoint.format import Checkpoint, DamagedError, newest_in

EXACTLY = {"rtol": 0, "atol": 0}


@both_layouts
def test_a_resumed_or_killed_run_is_bit_identical_with_quantization_and_fp16(layout, tmp_path):
    expected = resumable.unbroken(tmp_path / "unbroken", layout)
    ranks.run(2, 2, resumable.train, tmp_path / "stopped", layout, 3)
    resumed = ranks.run(2, 2, resumable.train, tmp_path / "stopped", layout)
    assert_close(resumed, [(3, state) for state in expected], **EXACTLY)
    names = sorted(path.name for path in (tmp_path / "stopped").iterdir())
    assert names == ["zpp-000005", "zpp-000006"]
    for in_save in (True, False):
        resumable.kill_and_restart(tmp_path / str(in_save), layout, 1, in_save, expected)


def two_more_steps(folder, layout, stage, optimizer):
    """Twelve batches a step, however many ranks share them."""
    config = EXACT | {"stage": stage}
    recipe = Recipe(models.Tied, optimizer, overlap=False, layout=layout, config=config)
    model, optimizer = prepared(recipe)
    first, size = (resume(folder, model, optimizer) or {"step": 0})["step"], dist.get_world_size()
    for step in range(first, first + 2):
        for index in range(dist.get_rank(), 12, size):
            optimizer.backward(loss_at(model, Place(step, 0, index)) * size / 12)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
    save(folder, model, optimizer, extra={"step": first + 2})
    return full_state_dict(model)


def nadam(model):
    return torch.optim.NAdam(model.parameters(), lr=0.01, eps=1e-4)


@pytest.mark.parametrize("build", [adamw, nadam])
def test_a_run_moves_between_topologies_layouts_and_stages(build, tmp_path):
    for nodes, size, *rest in [
        (2, 2, "node", 3),
        (3, 1, "world", 2),
        (1, 1, "node", 3),
        (2, 2, "world", 3),
    ]:
        actual = ranks.run(nodes, size, two_more_steps, tmp_path, *rest, build)[0]
    torch.manual_seed(0)
    optimizer = build(model := models.Tied())
    for step in range(8):
        (sum(loss_at(model, Place(step, 0, index)) for index in range(12)) / 12).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.9
    assert_close(actual, model.state_dict(), rtol=1e-5, atol=1e-5)


def stored_state(folder):
    saved = Checkpoint(newest_in(folder))
    tensors = {
        key: saved.read_into(torch.empty(size), key, [(0, size)])
        for key, facts in saved.tensors.items()
        if not key.startswith("weights/")
        for size in [max((stop for _, stop, *_ in facts["pieces"]), default=0)]
    }
    return tensors, json.dumps(
        [saved.body["optimizer"], saved.body["applied_steps"]], sort_keys=True
    )


def train_or_pass_on(source, target, layout, precision):
    scaler = DynamicLossScaler(64, window=1) if precision == "fp16" else None
    config = {"precision": precision, "loss_scaler": scaler}
    model, optimizer = prepared(Recipe(models.Tied, layout=layout, config=config))
    if source is None:
        for step in range(3):
            take_step(model, optimizer, step)
    else:
        load(source, model, optimizer)
    save(target, model, optimizer)
    return optimizer.loss_scale, weights(model), full_state_dict(model, optimizer)


def test_masters_moments_steps_and_scale_come_back_on_other_jobs(tmp_path):
    first = tmp_path / "first"
    scale, copy_, masters = ranks.run(2, 2, train_or_pass_on, None, first, "node", "fp16")[0]
    tensors, scalars = stored_state(first)
    assert (scale, '"tensor": 3.0' in scalars) == (256, True)
    assert not torch.equal(copy_["stem.weight"], masters["stem.weight"].half())
    for job, layout, precision in [
        ((3, 1), "node", "fp16"),
        ((1, 1), "node", "fp16"),
        ((2, 1), "world", "bf16"),
    ]:
        target = tmp_path / str(job)
        found = ranks.run(*job, train_or_pass_on, first, target, layout, precision)[0]
        assert_close(stored_state(target)[0], tensors, **EXACTLY)
        if precision == "fp16":
            assert (found[0], stored_state(target)[1]) == (scale, scalars)
        cast = {name: each.to(found[1][name].dtype) for name, each in masters.items()}
        assert_close(found[1], copy_ if job == (3, 1) else cast, **EXACTLY)


def load_weights_alone(folder, layout):
    source, trained = prepared(Recipe(models.PartlyFrozen, layout=layout, config={}))
    take_step(source, trained, 0)
    save(folder, source, trained, weights_only=True)
    model, optimizer = prepared(Recipe(with_counts, sgd, layout=layout, config={}))
    with torch.no_grad():
        loss_at(model, Place(0, 0, 0))  # This leaves hpZ copies of the old weights.
    with pytest.raises(ValueError, match=r"without the optimizer's state; .*weights_only=True"):
        load(folder, model, optimizer)
    load(folder, model, optimizer, weights_only=True)
    pair = full_state_dict(model, optimizer), full_state_dict(source, trained)
    assert_close(*pair, check_dtype=False, **EXACTLY)
    if layout == "world":
        assert loss_at(model, Place(1, 0, 0)) == loss_at(source, Place(1, 0, 0))
    take_step(model, optimizer, 1)
    assert optimizer.step_applied


def with_counts():
    model = models.PartlyFrozen()
    model.blocks[0].requires_grad_(True)
    return model


@both_layouts
def test_weights_alone_rebuild_the_masters_for_another_optimizer(layout, tmp_path):
    ranks.run(2, 2, load_weights_alone, tmp_path, layout)


def freeze_later(folder):
    recipe = Recipe(models.Plain, config={"frozen": "int8"})
    model, optimizer = prepared(recipe)
    take_step(model, optimizer, 0)
    model.blocks[0].requires_grad_(False)
    zpp_train.quantize_frozen(model, optimizer)
    expected = full_state_dict(model)
    for _ in range(2):
        save(folder, model, optimizer, include_frozen=False)
        model, optimizer = prepared(recipe)
        model.blocks[0].requires_grad_(False)
        zpp_train.quantize_frozen(model, optimizer)
        optimizer._prepared.changed_frozen.clear()  # as if it had been frozen from the start
        load(folder, model, optimizer)
        assert_close(full_state_dict(model), expected, **EXACTLY)


def test_weights_that_were_trained_before_freezing_are_never_left_out(tmp_path):
    ranks.run(2, 2, freeze_later, tmp_path)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_format_4(folder):
    """With the checksum that docs/formats.md prescribes for it."""
    body = json.dumps(Checkpoint(folder).body, separators=(",", ":"))
    edit_manifest(folder, zpp_checkpoint=4, crc32=zlib.crc32(body.encode(), 3))


FILE = "rank-00002.safetensors"
DAMAGE = [
    (lambda f: (f / FILE).write_bytes((f / FILE).read_bytes()[:-9]), f"{FILE} has .* instead of"),
    (lambda f: flip(f / FILE, 20), f"{FILE} does not match its checksum"),
    (lambda f: flip(f / FILE, -7000), f"{FILE} does not match its checksum"),
    (lambda f: (f / FILE).unlink(), f"{FILE} is missing"),
    (lambda f: (f / "manifest.json").unlink(), "manifest.json is missing"),
    (lambda f: (f / "manifest.json").write_text('{"zpp_check'), "manifest.json is cut"),
    (lambda f: flip(f / "manifest.json", -5), "manifest.json does not match"),
    (lambda f: edit_manifest(f, zpp_checkpoint=5), "manifest.json does not match"),
]


def on_rank_zero(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def everything(model, optimizer):
    state = [optimizer.state.get(m, {}) for g in optimizer.param_groups for m in g["params"]]
    return copy.deepcopy((weights(model), full_state_dict(model, optimizer), state))


def bad_loads(folder):
    model, optimizer = prepared(Recipe(models.Plain, config={}))
    with pytest.raises(ValueError, match="there is no checkpoint in"):
        load(folder, model, optimizer)
    take_step(model, optimizer, 0)
    good, then = save(folder, model, optimizer).result(), everything(model, optimizer)
    take_step(model, optimizer, 1)
    before, bad = everything(model, optimizer), folder / "zpp-000002"

    def spoil(damage):
        shutil.rmtree(bad, ignore_errors=True)
        damage(shutil.copytree(good, bad))

    newer = make_format_4, "has format 4, .* upgrade zpp"
    for damage, message in (newer, *DAMAGE):
        on_rank_zero(lambda: spoil(damage))  # noqa: B023
        with pytest.raises(ValueError, match=message):
            load(folder, model, optimizer)
    for recipe, message in [
        (Recipe(models.Tied), "another model: parameter .* is"),
        (Recipe(models.Plain, sgd), "the optimizer is AdamW in .*, but SGD here"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(good, *prepared(recipe))
    with pytest.raises(ValueError, match="as a checkpoint for all nodes, or as their folder"):
        load(folder if dist.get_rank() == 3 else good, model, optimizer)
    assert_close(everything(model, optimizer), before, **EXACTLY)

    assert resume(folder, model, optimizer) == {}
    assert_close(everything(model, optimizer), then, **EXACTLY)
    on_rank_zero(lambda: flip(good / FILE, -1))
    with pytest.raises(ValueError, match="has no whole checkpoint"):
        resume(folder, model, optimizer)


def test_a_bad_checkpoint_raises_on_all_ranks_and_changes_nothing(tmp_path):
    ranks.run(2, 2, bad_loads, tmp_path)


def damage_every_byte(folder):
    model = nn.Linear(2, 2)
    pair = zpp_train.prepare(model, torch.optim.AdamW(model.parameters()))
    pair[1].backward(model(torch.ones(2)).sum())
    pair[1].step()
    save(folder, *pair, extra={"number": 1})
    newest = save(folder, *pair, extra={"number": 2}).result()
    manifest, tensors, body = *sorted(newest.iterdir()), Checkpoint(newest).body

    def assert_falls_back():
        with TestCase().assertLogs("zpp") as logged:
            assert resume(folder, *pair) == {"number": 1}
        assert "zpp-000002 is damaged" in logged.output[0]

    for path in (manifest, tensors):
        data = path.read_bytes()
        head = len(data) if path == manifest else 8 + int.from_bytes(data[:8], "little")
        changes = [(at, data[at] ^ 1 << bit) for at in range(head) for bit in range(8)]
        changes += [(at, data[at] ^ 1) for at in range(head, len(data), 7)]
        version = len('{"zpp_checkpoint":')
        changes += [(version, byte) for byte in range(256) if byte != data[version]]
        with path.open("r+b", buffering=0) as file:
            for number, (at, byte) in enumerate(changes):
                os.pwrite(file.fileno(), bytes([byte]), at)
                try:
                    (saved := Checkpoint(newest)).verify([0])
                except DamagedError:
                    if number % 499 == 0 or (at == version and chr(byte).isdigit()):
                        assert_falls_back()
                else:  # Such as 1E-08 for 1e-08.
                    assert (path, saved.format, saved.body) == (manifest, 1, body)
                os.pwrite(file.fileno(), data[at : at + 1], at)
        for size in (0, head // 2, len(data) - 1):
            path.write_bytes(data[:size])
            assert_falls_back()
        path.unlink()
        assert_falls_back()
        path.write_bytes(data)
    assert resume(folder, *pair) == {"number": 2}


def test_damage_to_any_byte_makes_resume_take_the_checkpoint_before(tmp_path):
    ranks.run(1, 1, damage_every_byte, tmp_path)


def meet_a_newer_format(folder):
    model, optimizer = prepared(Recipe(models.Plain))
    save(folder, model, optimizer)
    make_format_4(newer := save(folder, model, optimizer).result())
    for _ in range(2):
        with pytest.raises(ValueError, match=r"has format 4, .* upgrade zpp"):
            resume(folder, model, optimizer)
        (newer / "manifest.json").write_text('{"zpp_checkpoint": 4, "sha256": "", "parts": []}')
    save(folder, model, optimizer, keep=1)
    assert sorted(path.name for path in folder.glob("zpp-*")) == ["zpp-000002", "zpp-000003"]


def test_a_newer_format_is_neither_passed_over_nor_deleted(tmp_path):
    ranks.run(1, 1, meet_a_newer_format, tmp_path)


def bad_saves(folder):
    model, optimizer = prepared(Recipe(models.Plain, config={}))
    take_step(model, optimizer, 0)
    save(folder, model, optimizer)
    before, files, is_last = everything(model, optimizer), files_in(folder), dist.get_rank() == 3
    dist.barrier()
    with pytest.raises(ValueError, match=r"rank 3: .* ranks of one node the same folder"):
        save(folder / "elsewhere" if is_last else folder, model, optimizer)
    with pytest.raises(TypeError, match=r"rank 3: extra\['x'\] could not be loaded without"):
        save(folder, model, optimizer, extra={"x": Path() if is_last else 0})
    with pytest.raises(ValueError, match="keep is 0"):
        save(folder, model, optimizer, keep=0)

    with full_disk_on_the_last_rank():
        with pytest.raises(OSError, match="rank 3: cannot write"):
            save(folder, model, optimizer, keep=1)
        save(folder, model, optimizer, keep=1, background=True)
        with pytest.raises(OSError, match="rank 3: cannot write"):
            save(folder, model, optimizer)

    loss = loss_at(model, Place(0, 0, 0))
    loss.backward() if is_last else None
    with pytest.raises(ValueError, match="this step has gradients"):
        save(folder, model, optimizer)
    optimizer.zero_grad()
    assert_close(everything(model, optimizer), before, **EXACTLY)
    assert files_in(folder) == files


def test_a_failed_save_raises_on_all_ranks_and_leaves_the_earlier_checkpoints(tmp_path):
    ranks.run(2, 2, bad_saves, tmp_path)


def keep_only_the_like(folder):
    (folder / "checkpoint-500").mkdir()
    (model, optimizer), other = prepared(Recipe(models.Plain)), prepared(Recipe(models.Tied))
    assert resume(folder, model, optimizer) is None
    with pytest.raises(ValueError, match="there is no checkpoint"):
        resume(folder / "zpp-000007", model, optimizer)
    with pytest.raises(ValueError, match="fsspec cannot open nowhere://run"):
        save("nowhere://run", model, optimizer)
    save(folder, *other)
    for number in (2, 3):
        newest = save(folder, model, optimizer, extra={"number": number}).result()
    flip(newest / "rank-00000.safetensors", -1)
    save(folder, model, optimizer, weights_only=True, keep=1)
    assert resume(folder, model, optimizer) == {"number": 2}
    for kept in ("12345", "13456"):
        save(folder, model, optimizer, keep=2)
        names = sorted(path.name for path in folder.iterdir())
        assert names == ["checkpoint-500", *(f"zpp-00000{number}" for number in kept)]


def test_keep_deletes_only_what_the_newest_checkpoint_replaces(tmp_path):
    ranks.run(1, 1, keep_only_the_like, tmp_path)


def save_while_training(folder):
    write, go_on = writing.write_rank_file, threading.Event()
    ranks.patch(writing, "write_rank_file", lambda *args: go_on.wait(30) and write(*args))
    model, optimizer = prepared(Recipe(models.Plain, config={}))
    take_step(model, optimizer, 0)
    then, future = everything(model, optimizer), save(folder, model, optimizer, background=True)
    take_step(model, optimizer, 1)
    assert not future.done()
    go_on.set()
    load(future.result(), model, optimizer)
    assert_close(everything(model, optimizer), then, **EXACTLY)


def test_a_background_save_holds_the_state_of_its_own_moment(tmp_path):
    ranks.run(2, 1, save_while_training, tmp_path)


class Tiny(nn.Module):
    """The model of the stored fixture, which must never change."""

    def __init__(self):
        super().__init__()
        self.trained, self.frozen, self.tied = (
            nn.Linear(32, 32, bias) for bias in (True, False, False)
        )
        self.tied.weight = self.trained.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        return self.tied(self.frozen(self.trained(x))).float().square().mean()


def tiny_job(layout="node"):
    model, config = Tiny(), resumable.LOSSY | {"frozen": "int8", "layout": layout}
    adam = torch.optim.AdamW(model.parameters(), lr=0.01)
    return zpp_train.prepare(model, adam, zpp_train.Config(**config))


def open_the_fixture(layout):
    model, optimizer = tiny_job(layout)
    extra = load(Path(__file__).with_name("checkpoint-format-1"), model, optimizer)
    assert (extra["note"], int(model.calls), optimizer.loss_scale) == ("format 1", 3, 1024)
    assert optimizer.weight_norm() == pytest.approx(extra["weight_norm"], rel=1e-12)
    optimizer.backward(loss := model(torch.ones(2, 32)))
    optimizer.step()
    assert loss.item() == pytest.approx(extra["next_loss"], rel=0.03)
    # Other rotations move it by 2e-4, and lost moments by over 2e-3.
    assert optimizer.weight_norm() == pytest.approx(extra["next_weight_norm"], rel=5e-4)


@pytest.mark.parametrize(("nodes", "layout"), [(1, "node"), (2, "node"), (3, "world")])
def test_the_format_1_fixture_opens(nodes, layout):
    ranks.run(nodes, 1, open_the_fixture, layout)


def save_around_a_bad_step(folder, in_weights):
    model = torch.nn.Linear(64, 64)
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters()), Config(**EXACT))
    counts = []
    for is_bad in (False, False, True, False):
        optimizer.param_groups[0]["lr"] = math.inf if is_bad and in_weights else 0.1
        factor = math.nan if is_bad and not in_weights else 0
        optimizer.backward(model(torch.ones(64)).sum() * factor)
        optimizer.step()
        save(folder, model, optimizer, keep=1, extra={"is_late": len(counts) > 1})
        counts.append(len(list(folder.glob("zpp-*"))))
    assert resume(folder, model, optimizer) == {"is_late": not in_weights}
    assert math.isfinite(optimizer.weight_norm())
    return counts


@pytest.mark.parametrize(("in_weights", "counts"), [(False, [1, 1, 2, 1]), (True, [1, 1, 2, 3])])
def test_a_run_that_may_have_diverged_deletes_no_checkpoint(in_weights, counts, tmp_path):
    assert ranks.run(2, 1, save_around_a_bad_step, tmp_path, in_weights)[0] == counts


def save_ruined_statistics(folder):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters()), Config(**EXACT))
    for value in (1, math.inf, 1):
        optimizer.backward(model(torch.randn(4, 8) * value).square().mean())
        optimizer.step()
        save(folder, model, optimizer, keep=1)
    resume(folder, model, optimizer)
    assert model[1].running_var.isfinite().all()


def test_resume_passes_over_the_batch_norm_that_a_bad_batch_has_ruined(tmp_path):
    ranks.run(1, 1, save_ruined_statistics, tmp_path)
