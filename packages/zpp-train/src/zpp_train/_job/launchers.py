"""Noticing tasks of srun or mpirun that nothing has told how to find each other."""

import os
import shlex
import socket
import sys

# For Open MPI, for MPICH and Intel MPI, and for MVAPICH: the variables with the number of tasks in
# all and on this host, and the mpirun flags that start one task on each host.
_MPI = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "--map-by ppr:1:node --bind-to none"),
    ("PMI_SIZE", "MPI_LOCALNRANKS", "-ppn 1"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "-ppn 1"),
)
# Only srun sets it. SLURM_NTASKS is also set in the one process of sbatch or salloc.
_SLURM = "SLURM_STEP_NUM_TASKS"
_FIRST_SLURM_HOST = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'


def check_launcher() -> None:
    """Raise if this process is one of several tasks that would each train alone."""
    if tasks := unjoined_tasks():
        raise ValueError(
            f"{tasks} without torchrun, so each would train alone. If that is intended, set "
            f"WORLD_SIZE=1. For one job, start it with: {_command()}"
        )


def unjoined_tasks() -> str | None:
    """A phrase that counts the tasks which srun or mpirun started without torchrun, or None."""
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys() or os.environ.get("WORLD_SIZE") == "1":
        return None
    name = _task_variable()
    # `srun --pty bash` gives one task a terminal. An srun from that shell passes on the variable.
    is_shell = name == _SLURM and "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))
    if is_shell or _count(name) == 1:
        return None
    return f"srun or mpirun has started {_count(name)} tasks ({name})"


def _task_variable() -> str:
    """The variable that counts tasks. MPI's go first: under Slurm, mpirun itself uses srun."""
    return next((name for name, _, _ in _MPI if name in os.environ), _SLURM)


def _count(name: str, default: int = 1) -> int:
    text = os.environ.get(name, "")
    return max(1, int(text)) if text.isdecimal() else default


def _command() -> str:
    """A torchrun command line that runs this program on the same number of ranks and hosts."""
    name = _task_variable()
    tasks = _count(name)
    on_host, one_each = next((mpi[1:] for mpi in _MPI if mpi[0] == name), ("", ""))
    by_slurm = tasks // _count("SLURM_STEP_NUM_NODES") or 1
    each = _count(on_host, default=by_slurm)
    nodes = -(-tasks // each)
    if "SLURM_JOB_ID" in os.environ or name == _SLURM:
        starter = f"srun --nodes {nodes} --ntasks {nodes} --ntasks-per-node 1 "
        host = _FIRST_SLURM_HOST
    else:
        starter = f"mpirun -n {nodes} {one_each} " if nodes > 1 else ""
        host = socket.gethostname()  # Any host of the job can be the one where they meet.
    meeting = f'--nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint "{host}:29500"'
    return (
        f"{starter}torchrun {meeting if nodes > 1 else '--standalone'} --nproc-per-node {each} "
        f"--no-python {shlex.join(sys.orig_argv)}"
    )
