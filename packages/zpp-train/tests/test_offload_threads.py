"""The threads of an optimizer that runs on the host."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import ranks
from zpp_train import Config, prepare

TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "OMP_NUM_THREADS": "1"}


def threads_of_the_update(environ, own_cores, offload):
    """On a host whose launcher has six cores, and no container's quota."""
    read = Path.read_text
    ranks.patch(Path, "read_text", lambda p, **how: "" if "cgroup" in p.parts else read(p, **how))
    os.environ.update(environ)
    ranks.patch(os, "sched_getaffinity", lambda pid: set(range(6 if pid else own_cores)))
    model, seen = nn.Linear(8, 8), []
    adamw = torch.optim.AdamW(model.parameters())
    adamw.register_step_pre_hook(lambda *_: seen.append(torch.get_num_threads()))
    model, optimizer = prepare(model, adamw, Config(precision="fp32", offload_optimizer=offload))
    optimizer.backward(model(torch.ones(1, 8)).sum())
    optimizer.step()
    torch.set_num_threads(1)
    return seen


@pytest.mark.parametrize(
    ("environ", "own_cores", "offload", "threads"),
    [
        (TORCHRUN, 6, True, 3),
        (TORCHRUN, 2, True, 2),
        (TORCHRUN, 6, False, 1),
        ({"OMP_NUM_THREADS": "1"}, 6, True, 1),
    ],
    ids=["shared cores", "bound to two", "no offload", "no torchrun"],
)
def test_offload_takes_the_ranks_share_of_the_cores(environ, own_cores, offload, threads):
    assert ranks.run(1, 2, threads_of_the_update, environ, own_cores, offload) == [[threads]] * 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(files, expected, tmp_path, monkeypatch):
    from zpp_train._job import cores

    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert cores.usable_cores() == expected
