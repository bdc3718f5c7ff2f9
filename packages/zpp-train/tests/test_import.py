"""`zpp import`, on checkpoints that the real DeepSpeed wrote."""

import io
import logging
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
import zpp_train
from test_export import zpp
from zero_runs import FOLDER, RUNS, STEPS_AFTER, STEPS_BEFORE, Net, train
from zpp_train._checkpoint.format import Checkpoint, newest_in
from zpp_train._checkpoint.pickles import read_pickle
from zpp_train._cli.launch import UsageError

LATER_STEPS = range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER)
TAG = f"global_step{STEPS_BEFORE}"
MODEL, OPTIMIZER = "mp_rank_00_model_states.pt", "zero_pp_rank_1_mp_rank_00_optim_states.pt"


def expected(name):
    return torch.load(FOLDER / name / "expected.pt")


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "deepspeed", None)  # Importing it would raise.
        for name in RUNS:
            assert zpp("import", FOLDER / name, folder / name) == 0
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_masters_and_moments_are_deepspeeds_bit_for_bit(imported, name):
    saved = Checkpoint(newest_in(imported / name))
    for kind, tensors in expected(name)["saved"].items():
        for parameter, theirs in tensors.items():
            key = f"masters/{parameter}" if kind == "masters" else f"state/{kind}/{parameter}"
            ours = torch.full((theirs.numel(),), torch.nan)
            assert torch.equal(saved.read_into(ours, key, [(0, len(ours))]), theirs.flatten())


def test_the_loss_scaler_keeps_its_counts(imported):
    scaler = Checkpoint(newest_in(imported / "stage-2-fp16")).body["optimizer"]["loss_scaler"]
    assert scaler == {"scale": 128, "clean_steps": 2, "hysteresis_left": 1}


def started(name, seed=1, **changes):
    torch.manual_seed(0 if RUNS[name].excludes_frozen else seed)
    arguments = RUNS[name].arguments(Net())
    return zpp_train.initialize(**arguments | {"config": arguments["config"] | changes})[0]


def go_on(folder, names, changes):
    results = {}
    for name in names:
        engine = started(name, **changes)
        before = torch.get_rng_state()
        assert engine.load_checkpoint(folder / name)[1] == {"epoch": 3, "seen": {"a": 1}}
        assert torch.equal(torch.get_rng_state(), before)
        assert (engine.global_steps, engine.global_samples, engine.calls.item()) == (5, 60, 5)
        assert engine.skipped_steps == (2 if engine.fp16_enabled() else 0)
        history = train(engine, LATER_STEPS)
        results[name] = history, zpp_train.full_state_dict(engine.module, engine.optimizer)
    return results


@pytest.mark.parametrize(
    ("nodes", "ranks_per_node", "names", "changes"),
    [
        (2, 1, list(RUNS), {}),
        (2, 2, ["stage-2"], {"zero_optimization": {"stage": 3}}),
        (1, 1, ["stage-3"], {"zero_optimization": {"stage": 1}}),
    ],
    ids=["2 ranks", "4 ranks", "1 rank"],
)
def test_training_goes_on_as_deepspeeds_did(imported, nodes, ranks_per_node, names, changes):
    results = ranks.run(nodes, ranks_per_node, go_on, imported, names, changes)[0]
    for name in names:
        (history, weights), theirs = results[name], expected(name)
        error = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 5e-3}[RUNS[name].precision]
        ours, wanted = torch.tensor(history), torch.tensor(theirs["history"])
        assert_close(ours[:, 0], wanted[:, 0], rtol=error, atol=0)
        assert_close(ours[:, 1:], wanted[:, 1:])
        weights = {key: weights[key] for key in theirs["masters"]}
        assert_close(weights, theirs["masters"], rtol=0, atol=error)


def load_without_an_engine(folder, weights):
    def prepared(kind=torch.optim.AdamW):
        model, config = Net(), zpp_train.Config(precision="fp32", max_grad_norm=1)
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [{"params": [p for p in trained if p.dim() == n]} for n in (2, 1)]
        return zpp_train.prepare(model, kind(groups), config)

    model, optimizer = prepared(torch.optim.RAdam)
    with pytest.raises(ValueError, match=r"the optimizer is AdamW or Adam in .* but RAdam here"):
        zpp_train.load(folder / "stage-2", model, optimizer)
    zpp_train.load(weights, model, optimizer, weights_only=True)
    alone = zpp_train.full_state_dict(model, optimizer)

    model, optimizer = prepared()
    extra = zpp_train.load(folder / "stage-3", model, optimizer)
    optimizer.tie_scheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
    for step in LATER_STEPS:
        tokens = torch.randint(11, (12,), generator=torch.Generator().manual_seed(step))
        optimizer.backward(model(tokens.to(ranks.device())))
        optimizer.step()

    engine = started("stage-2")
    with pytest.raises(ValueError, match="run `zpp import"):
        engine.load_checkpoint(FOLDER / "stage-2")
    with pytest.raises(ValueError, match="no last_batch_iteration that fits this WarmupDecayLR"):
        engine.load_checkpoint(folder / "stage-3")
    with pytest.raises(ValueError, match="leave out the tag to load zpp-000001"):
        engine.load_checkpoint(folder / "stage-2", TAG)
    with pytest.raises(ValueError, match="no optimizer state; set load_module_only=True"):
        engine.load_checkpoint(weights)
    for given, advice in [
        (weights / "zpp-000001", f"load_checkpoint('{weights}', tag='zpp-000001')"),
        (FOLDER / "stage-2" / TAG, "run `zpp import"),
        (folder, "give tag= to load one of stage-1, stage-1-bf16"),
    ]:
        with mock.patch.object(logging.getLogger("zpp"), "warning") as warning:
            assert engine.load_checkpoint(given) == (None, None)
        assert dist.get_rank() or advice in warning.call_args.args[-1]
    engine.load_checkpoint(weights, tag="zpp-000001", load_module_only=True)
    return extra["client_state"], alone, zpp_train.full_state_dict(model, optimizer)


def test_load_resumes_it_and_refuses_another_optimizer_or_scheduler(imported, tmp_path):
    zpp("import", FOLDER / "stage-3" / TAG, tmp_path, "--weights-only", "--exclude-frozen")
    assert "frozen.weight" not in Checkpoint(newest_in(tmp_path)).parameters
    state, alone, later = ranks.run(1, 2, load_without_an_engine, imported, tmp_path)[0]
    assert state["epoch"] == 3
    theirs = expected("stage-3")
    for ours, wanted, error in (
        (alone, theirs["saved"]["masters"], 0),
        (later, theirs["masters"], 1e-5),
    ):
        assert_close({key: ours[key] for key in wanted}, wanted, rtol=0, atol=error)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_from_a_file_runs_and_what_needs_it_is_named(tmp_path, capsys):
    shutil.copytree(FOLDER / "stage-2" / TAG, source := tmp_path / "source")
    state = read_pickle(FOLDER / "stage-2" / TAG / MODEL)
    torch.save(state | {"hook": Touches(tmp_path / "touched")}, source / MODEL)
    assert zpp("import", source, tmp_path / "output") == 0
    assert not (tmp_path / "touched").exists()
    said = capsys.readouterr().out
    assert "client_state['hook'], which only its own code" in said
    assert "client_state['args'], which only its own code" in said


def flip_a_weight(path):
    masters = expected("stage-2")["saved"]["masters"].values()
    data = bytearray(path.read_bytes())
    at = max(data.find(master.flatten()[-1:].numpy().tobytes()) for master in masters)
    assert at > 0
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (OPTIMIZER, Path.unlink, "is missing"),
        (MODEL, Path.unlink, "is missing"),
        (OPTIMIZER, lambda path: path.write_bytes(path.read_bytes()[:-200]), "is cut short"),
        (MODEL, lambda path: path.write_bytes(b""), "is cut short"),
        (OPTIMIZER, flip_a_weight, "damaged.*CRC"),
        (MODEL, lambda path: torch.save(Net().state_dict(), path), "not a file of DeepSpeed's"),
        (OPTIMIZER, lambda path: torch.save([1], path), "not a file of DeepSpeed's"),
        (
            OPTIMIZER,
            lambda path: shutil.copy(FOLDER / "stage-2-fp16" / TAG / path.name, path),
            "different checkpoints",
        ),
        ("mp_rank_01_model_states.pt", Path.touch, "tensor, pipeline or expert parallelism"),
        ("offloaded_tensors", Path.mkdir, "NVMe"),
        ("../latest", lambda path: path.write_text("gone"), "names .*gone"),
        ("../latest", Path.unlink, f"; try .*{TAG}"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(file, damage, message, tmp_path):
    shutil.copytree(FOLDER / "stage-2", source := tmp_path / "source")
    damage(source / TAG / file)
    with pytest.raises(UsageError, match=f"{Path(file).name}.*{message}"):
        zpp("import", source, tmp_path / "output")
    assert not (tmp_path / "output").exists()


def of_rank(rank, kind="optim"):
    return f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"


def rewrite(path, change=lambda state: None, source=None):
    """Through a stream, so that torch records no name."""
    state = read_pickle(source or path)
    for key in ("loss_scaler", "zero_stage", "param_slice_mappings"):  # DeepSpeed's own objects
        state.get("optimizer_state_dict", {}).pop(key, None)
    change(state)
    torch.save(state, stream := io.BytesIO())
    path.unlink()
    path.write_bytes(stream.getvalue())


def swap_ranks(tag):
    (tag / of_rank(0)).rename(tag / "aside")
    (tag / of_rank(1)).rename(tag / of_rank(0))
    (tag / "aside").rename(tag / of_rank(1))


def move_weights(state):
    for name in ("embedding.weight", "twice.0.weight", "up.weight"):
        state["module"][name] = state["module"][name] * 1.001


def count_steps(tag, steps):
    for rank in range(3):
        rewrite(tag / of_rank(rank, "model"), lambda state: state.update(global_steps=steps))


@pytest.mark.parametrize(
    ("name", "mix", "message"),
    [
        (
            "stage-2",
            lambda tag: shutil.copy(FOLDER / "stage-2-fp16" / TAG / MODEL, tag),
            f"{MODEL} and .* different checkpoints",
        ),
        ("stage-2", lambda tag: rewrite(tag / MODEL, move_weights), f"{MODEL} are not the masters"),
        (
            "stage-2",
            lambda tag: shutil.copy(tag / of_rank(0), tag / of_rank(1)),
            f"{of_rank(1)} was saved by rank 0",
        ),
        (
            "stage-2",
            lambda tag: rewrite(tag / of_rank(1), source=tag / of_rank(0)),
            f"not the masters in {of_rank(1)}",
        ),
        ("stage-3", swap_ranks, f"{of_rank(0)} was saved by rank 1"),
        (
            "stage-3",
            lambda tag: rewrite(tag / of_rank(1), source=tag / of_rank(0)),
            f"{of_rank(1)} has the same weights as {of_rank(0)}",
        ),
        (
            "stage-3",
            lambda tag: rewrite(tag / of_rank(2, "model"), source=tag / of_rank(1, "model")),
            f"{of_rank(2, 'model')} has the same weights",
        ),
        ("stage-3", lambda tag: count_steps(tag, 2), "counts 2 steps and .* counts 5"),
    ],
)
def test_files_of_another_checkpoint_or_rank_are_named(name, mix, message, tmp_path):
    mix(shutil.copytree(FOLDER / name / TAG, tmp_path / "source"))
    with pytest.raises(UsageError, match=message):
        zpp("import", tmp_path / "source", tmp_path / "output")
    assert not (tmp_path / "output").exists()


def test_a_clamped_weight_passes_and_a_younger_optimizer_is_warned_of(tmp_path, capsys):
    clamped, reset = (
        shutil.copytree(FOLDER / name / TAG, tmp_path / name) for name in ("stage-2", "stage-3")
    )
    rewrite(clamped / MODEL, lambda state: state["module"].update({"up.bias": torch.zeros(6)}))
    assert zpp("import", clamped, tmp_path / "first") == 0
    assert "WARNING" not in capsys.readouterr().out
    count_steps(reset, 9)
    assert zpp("import", reset, tmp_path / "second") == 0
    assert "unless the optimizer was reset" in capsys.readouterr().out
