"""tools/gpu_check.sh: a short rehearsal, and what it does after a failure."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from strict.processes import with_gpus

TOOLS = Path(__file__).parent.parent / "tools"
# Stands in for the ranks, and does what each check's name says.
STAND_IN = """
import json, os, pathlib, signal, sys, time

signal.signal(signal.SIGUSR1, lambda *_: print("my stack", flush=True))
for number, name in enumerate(sys.argv[3:]):
    if name == "back ends":
        sys.exit("NCCL refuses") if os.environ["RANK"] == "3" else time.sleep(999)
    if name == "hangs":
        time.sleep(999)
    partial = pathlib.Path(sys.argv[1], "partial")
    partial.write_text(json.dumps([name != "differs", f"on {os.environ['WORLD_SIZE']} rank"]))
    partial.rename(partial.with_name(f"outcome-{number}"))
os.kill(os.getpid(), signal.SIGKILL)
"""


def verdicts(report):
    return re.findall(r"^(ok|FAILED|skipped|NOT RUN) +(.+?) +\d+ s  (.*)", report, re.MULTILINE)


def test_it_runs_four_ranks_on_one_gpu_with_torch_alone(tmp_path):
    for name in ("numpy", "safetensors", "tqdm", "hjson", "pytest"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    words = "kernel", "back ends", "frozen LoRA, node", "resume, node"
    with with_gpus() as environ:
        environ["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
        environ |= {"PYTHON": sys.executable, "ZPP_STRICT_GPUS": "1"}
        command = TOOLS / "gpu_check.sh", "--small", *words
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | environ)
    report = (tmp_path / "gpu-check.txt").read_text()
    assert {name: verdict for verdict, name, _ in verdicts(report)} == {
        "kernel bytes": "ok",
        "kernel speed": "ok",
        "back ends": "ok",
        "frozen LoRA, node": "ok",
        "resume, node": "skipped",
    }, report
    assert re.search(r"\| int4 \| \S+× ", report)
    assert "4 ranks on" in report
    assert result.returncode == 0


@pytest.fixture
def gpu_check(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    (tmp_path / "ranks.py").write_text(STAND_IN)
    monkeypatch.setattr("gpu_check_job._RANKS", tmp_path / "ranks.py")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return importlib.import_module("gpu_check")


def test_it_goes_on_after_a_crash_a_wrong_result_and_a_hang(gpu_check, tmp_path):
    limits = {"back ends": 60, "differs": 60, "hangs": 0.1, "passes": 60}
    checks = [gpu_check.Check(name, None, seconds) for name, seconds in limits.items()]
    gpu_check.Runner(gpu_check.Report(tmp_path / "report"), 200, is_small=True).run(checks)
    report = (tmp_path / "report").read_text()
    assert verdicts(report) == [
        ("FAILED", "back ends", "rank 3 exited with 1"),
        ("FAILED", "differs", "on 1 rank"),
        ("FAILED", "hangs", "ranks [0] were still running after 0 s"),
        ("ok", "passes", "on 1 rank"),
        ("FAILED", "the ranks' exit", "rank 0 died of SIGKILL"),
    ]
    assert "[3] NCCL refuses" in report
    assert "[0] my stack" in report


def test_checks_for_which_no_time_is_left_are_listed(gpu_check, tmp_path):
    report = gpu_check.Report(tmp_path / "report")
    gpu_check.Runner(report, 0, is_small=True).run(list(gpu_check.CHECKS.values()))
    listed = [name for _, name, _ in verdicts(report.path.read_text())]
    assert (sorted(listed), report.counts["ok"]) == (sorted(gpu_check.CHECKS), 0)


def test_without_a_gpu_it_fails_and_says_why(gpu_check, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check.sh", f"--report={tmp_path}/report"])
    assert gpu_check.main() == 1
    assert re.search("FAILED +a GPU .* torch finds none", (tmp_path / "report").read_text())
