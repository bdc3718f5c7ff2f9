"""Running a test's function on real processes joined by gloo on loopback."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=60)
_PATIENCE = 3 * TIMEOUT.total_seconds()

_context = multiprocessing.get_context("forkserver")
# Importing these takes each rank longer than most tests do. Missing ones are passed over.
_PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "pytest", "peft", "bitsandbytes"]
_PRELOADED += [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "t5")]
_PRELOADED += [
    "zpp_quant",
    "zpp_optim",
    "zpp_train._frontends.deepspeed.initialize",
    "transformers.trainer",
]
_context.set_forkserver_preload([*_PRELOADED, "hypothesis", "frozen_heap"])
# The fork server does not get this process's sys.path.
_PATHS = os.environ.get("PYTHONPATH"), str(Path(__file__).parent)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))


def run(nodes, ranks_per_node, function, *args, backend="gloo", patience=_PATIENCE, **kwargs):
    """Call `function` on every rank, with torchrun's variables set. Return each rank's result.

    With `backend=None`, starting the process group is left to `function`. `patience` is the
    seconds to wait for a rank, or None for no limit.
    """
    world_size = nodes * ranks_per_node
    processes, pending, results = [], {}, [None] * world_size
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world_size):
                ours, theirs = _context.Pipe(duplex=False)
                place = (rank, world_size, ranks_per_node, backend, folder)
                process = _context.Process(
                    target=_main, args=(theirs, place, function, args, kwargs), daemon=True
                )
                process.start()
                theirs.close()
                processes.append(process)
                pending[ours] = rank
            while pending:
                ready = wait(list(pending), patience)
                assert ready, f"ranks {sorted(pending.values())} hang"
                for connection in ready:
                    rank = pending.pop(connection)
                    try:
                        failure = connection.recv()
                    except EOFError:
                        failure = "the process died"
                    assert failure is None, f"rank {rank} failed:\n{failure}"
                    results[rank] = torch.load(f"{folder}/{rank}", weights_only=False)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results


def patch(owner, name, value):
    """Replace a function on this rank. Unlike an assignment, it fails if there is no such name."""
    getattr(owner, name)
    setattr(owner, name, value)


def take_turns():
    """gloo's socket thread spins if it wakes and takes the core from the thread with its lock."""
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _main(connection, place, function, args, kwargs):
    rank, world_size, ranks_per_node, backend, folder = place
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_RANK=str(rank % ranks_per_node),
        LOCAL_WORLD_SIZE=str(ranks_per_node),
        MASTER_ADDR="127.0.0.1",  # Accelerate wants one, even with the group started.
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    torch.set_num_threads(1)
    take_turns()
    try:
        if backend:
            store = dist.FileStore(f"{folder}/store", world_size)
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=world_size, timeout=TIMEOUT
            )
        torch.save(function(*args, **kwargs), f"{folder}/{rank}")
        connection.send(None)
    except BaseException:
        connection.send(traceback.format_exc())
    # Stay until killed: leaving would fail slower ranks, and bury the first error under theirs.
    multiprocessing.parent_process().join()
