"""Tasks of srun and mpirun. The tests set the variables that those would."""

import os
import shlex
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.run import get_args_parser

import ranks
import zpp_train
from zpp_train._cli import main
from zpp_train._job.launchers import check_launcher

SBATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_NNODES": "2"}
SRUN = SBATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}
PMI = {"PMI_SIZE": "16", "MPI_LOCALNRANKS": "8"}
PROGRAM = ["python", "my script.py", "--steps=3"]


@pytest.fixture
def environ(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "isatty", lambda _: False)
    monkeypatch.setattr(sys, "orig_argv", PROGRAM)
    return os.environ


@pytest.mark.parametrize(
    ("variables", "starter", "nodes"),
    [
        (SRUN, "srun --nodes 2 --ntasks 2 --ntasks-per-node 1", 2),
        (SRUN | {"WORLD_SIZE": "16", "SLURM_PTY_PORT": "1", "PMI_SIZE": "16"}, "srun --nodes 2", 2),
        (OPEN_MPI, "mpirun -n 2 --map-by ppr:1:node", 2),
        (PMI, "mpirun -n 2 -ppn 1", 2),
        (PMI | {"PMI_SIZE": "8"}, "", 1),
    ],
)
def test_the_refusal_has_a_command_for_the_same_ranks(variables, starter, nodes, environ):
    environ.update(variables)
    with pytest.raises(ValueError, match="each would train alone") as refusal:
        check_launcher()
    before, _, after = str(refusal.value).partition("start it with: ")[2].partition("torchrun ")
    assert before.startswith(starter)
    given = get_args_parser().parse_args(shlex.split(after.replace('"$SLURM_JOB_NODELIST"', "")))
    assert (int(given.nnodes[0]), int(given.nproc_per_node)) == (nodes, 8)
    assert [given.training_script, *given.training_script_args] == PROGRAM


@pytest.mark.parametrize(
    "variables",
    [
        SBATCH,
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"RANK": "3", "WORLD_SIZE": "16"},
        SRUN | {"WORLD_SIZE": "1"},
        SRUN | {"PMI_SIZE": "1"},
        OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "1"},
    ],
)
def test_a_single_task_and_ranks_that_know_their_job_pass(variables, environ):
    environ.update(variables)
    check_launcher()


def test_an_interactive_shell_passes(environ, monkeypatch):
    environ.update(SRUN, SLURM_PTY_PORT="1")
    monkeypatch.setattr(os, "isatty", lambda _: True)
    check_launcher()


@pytest.mark.parametrize("command", ["train", "doctor", "bench"])
def test_commands_refuse_before_they_start_ranks(command, environ, monkeypatch, capsys):
    environ.update(SRUN)
    monkeypatch.setattr(sys, "argv", ["zpp", command])
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)
    assert main.main() == 2
    assert "has started 16 tasks" in capsys.readouterr().err


def start_the_library(folder):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    os.environ.update(SRUN)
    model = nn.Linear(2, 2)
    calls = [
        lambda: zpp_train.prepare(model, torch.optim.SGD(model.parameters())),
        lambda: zpp_train.initialize(model=model, config={"train_batch_size": 1}),
        lambda: zpp_train.Trainer(model, zpp_train.TrainingArguments(folder, use_cpu=True)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="each would train alone"):
            call()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    calls[0]()


def test_the_library_refuses_unless_the_script_has_started_a_process_group(tmp_path):
    pytest.importorskip("transformers")
    ranks.run(1, 1, start_the_library, str(tmp_path), backend=None)
