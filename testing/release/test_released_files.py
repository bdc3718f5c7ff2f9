"""What a release stored opens whole. `tools/pin_release.py` wrote the files; never change them."""

import contextlib
import io
import json
import sys

import pytest
import release_jobs as jobs
import torch
from release_surface import zpp_command
from safetensors.torch import load_file

import ranks
import zpp_train
from zpp_quant import QuantizedTensor

pytestmark = pytest.mark.parametrize("release", jobs.RELEASES, ids=lambda path: path.name)


def expected(release, name):
    return json.loads((release / "expected.json").read_text("utf-8"))[name]


def assert_same_step(release, name, state):
    """Lost moments or step counts would move some weights by over 1e-3."""
    stepped = torch.load(release / "stepped.pt")[name]
    torch.testing.assert_close(state, stepped, rtol=0, atol=1e-5)


def resume(folder, settings):
    model, optimizer = jobs.prepared(settings)
    assert zpp_train.resume(folder, model, optimizer) == jobs.own_extra()
    return jobs.job_state(model, optimizer)


@pytest.mark.parametrize("name", jobs.CHECKPOINTS)
def test_a_checkpoint_gives_every_rank_of_the_same_job_its_state_back(release, name):
    nodes, ranks_per_node, settings = jobs.CHECKPOINTS[name]
    found = ranks.run(nodes, ranks_per_node, resume, release / name, settings)
    assert found == expected(release, name)


def step_in_both_stages(folder, layout):
    return [jobs.step_from_checkpoint(folder, {"layout": layout, "stage": n}) for n in (2, 3)]


@pytest.mark.parametrize(
    ("name", "nodes", "ranks_per_node", "layout"),
    [
        ("node", 1, 1, "node"),
        ("node", 3, 1, "world"),
        ("stage-2", 2, 1, "node"),
        ("world", 1, 3, "node"),
    ],
)
def test_another_job_takes_the_step_that_the_release_took(
    release, name, nodes, ranks_per_node, layout
):
    results = ranks.run(nodes, ranks_per_node, step_in_both_stages, release / name, layout)
    for loaded, stepped in results[0]:
        assert loaded == expected(release, f"{name} in fp32")
        assert_same_step(release, name, stepped)


def resume_engine(folder):
    engine = jobs.new_engine(2, jobs.FP16)
    assert engine.load_checkpoint(folder)[1] == jobs.own_extra()
    return jobs.job_state(engine.module, engine.optimizer) | jobs.engine_progress(engine)


def test_an_engine_gets_its_counters_loss_scale_and_client_state_back(release):
    assert ranks.run(1, 1, resume_engine, release / "engine") == expected(release, "engine")


def step_engines(folder):
    return [jobs.step_from_engine(folder, stage) for stage in range(4)]


def test_an_engine_of_any_stage_goes_on_with_the_schedule(release):
    for progress, stepped in ranks.run(2, 1, step_engines, release / "engine")[0]:
        assert progress == expected(release, "engine, stepped")
        assert_same_step(release, "engine", stepped)


def load_optimizer(release, stage):
    weights, optimizer = jobs.wrapped(stage)
    path = release / f"optimizer-{stage}-{torch.distributed.get_rank()}.pt"
    optimizer.load_state_dict(torch.load(path))
    return jobs.wrapped_states(weights, optimizer)


@pytest.mark.parametrize(("stage", "size"), [(0, 1), (2, 2)])
def test_an_optimizers_state_goes_on_as_the_unbroken_run_did(release, stage, size):
    for found in ranks.run(1, size, load_optimizer, release, stage, backend="gloo"):
        assert found == pytest.approx(expected(release, f"optimizer-{stage}"), rel=0, abs=1e-6)


def test_a_packed_tensor_keeps_its_settings_and_values(release):
    packed = torch.tensor(list((release / "quantized.bin").read_bytes()), dtype=torch.uint8)
    assert jobs.quantized_state(QuantizedTensor.unpack(packed)) == expected(release, "quantized")


def test_a_pickled_tensor_keeps_its_settings_and_values(release):
    with torch.serialization.safe_globals([QuantizedTensor]):
        tensor = torch.load(release / "quantized.pt")
    assert jobs.quantized_state(tensor) == expected(release, "quantized")


@pytest.mark.parametrize("format", jobs.FROZEN_FORMATS)
def test_frozen_layers_decode_to_the_same_weights(release, format):
    layers = jobs.frozen_layers(format)
    layers.load_state_dict(torch.load(release / f"frozen-{format}.pt"))
    assert jobs.dense_state(layers) == expected(release, f"frozen-{format}")


def zpp(*arguments):
    sys.argv = ["zpp", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert not zpp_command()()
    return output.getvalue()


def test_zpp_inspect_describes_and_verifies_a_checkpoint(release):
    (output,) = ranks.run(1, 1, zpp, "inspect", release / "node", backend=None)
    for fact in ("3 applied", "1,218 trained", "2,112 frozen", "AdamW", "matches its checksum"):
        assert fact in output


def test_zpp_export_writes_the_whole_model(release, tmp_path):
    ranks.run(1, 1, zpp, "export", release / "node", tmp_path, backend=None)
    exported = load_file(tmp_path / "model.safetensors")
    assert jobs.digests(exported) == expected(release, "node in fp32")
    jobs.Model().load_state_dict(exported)
