"""Running a test's function on real processes, joined on loopback.

Inside `reused()`, which conftest.py enters, the processes serve one call after another. Each call
still gets new process groups, and `rank_state.py` undoes what it changed. Ranks that ask for NCCL
run on the machine's GPUs, and in strict mode if it has none.
"""

import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import os
import pickle
import platform
import struct
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import rank_state
import strict

TIMEOUT = timedelta(seconds=60)
_PATIENCE = 3 * TIMEOUT.total_seconds()
_SECONDS_TO_RESET = 10
_SLICE_NANOSECONDS = 20_000_000
# The system call's numbers, since neither Python nor an older libc has a function for it.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}

_context = multiprocessing.get_context("forkserver")
# Importing these takes each rank longer than most tests do. Missing ones are passed over.
_PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "pytest", "zpp_quant", "zpp_optim"]
_PRELOADED += ["zpp_train._frontends.deepspeed.initialize"]
if torch.cuda.is_available():  # A fork cannot use CUDA if an import has started it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
else:
    _PRELOADED += ["peft", "bitsandbytes", "transformers.trainer"]
    _PRELOADED += [f"transformers.models.{m}.modeling_{m}" for m in ("gpt2", "llama", "t5")]
_context.set_forkserver_preload([*_PRELOADED, "hypothesis", "rank_state", "strict", "frozen_heap"])
# The fork server does not get this process's sys.path.
_PATHS = os.environ.get("PYTHONPATH"), str(Path(__file__).parent)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))


@dataclass(frozen=True)
class _Place:
    rank: int
    world_size: int
    local_rank: int
    ranks_per_node: int
    backend: str | None
    folder: str


class _Worker:
    """A process that can be any rank of any job."""

    def __init__(self, backend: str | None) -> None:
        self.connection, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, backend), daemon=True)
        self._process.start()
        theirs.close()

    def is_clean(self) -> bool:
        """Its answer to the request to reset."""
        try:
            return self.connection.poll(_SECONDS_TO_RESET) and self.connection.recv()
        except (EOFError, OSError):
            return False

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


# What `run` uses unless it is told otherwise. conftest.py sets it.
default_backend = "gloo"
# By back end, the workers that wait for a call, or None outside `reused()`.
_idle: defaultdict[str, list[_Worker]] | None = None
# In a worker, what undoes the running call's changes.
_undo: contextlib.ExitStack | None = None


@contextlib.contextmanager
def reused() -> Iterator[None]:
    """Keep the processes of `run` for later calls, until the block ends."""
    global _idle
    outer, _idle = _idle, defaultdict(list)
    try:
        yield
    finally:
        for worker in itertools.chain(*_idle.values()):
            worker.end()
        _idle = outer


def run(
    nodes: int,
    ranks_per_node: int | tuple[int, ...],
    function: Callable[..., Any],
    *args: Any,
    backend: str | None = "default",
    patience: float | None = _PATIENCE,
    fresh: bool = False,
    **kwargs: Any,
) -> list[Any]:
    """Call `function` on every rank, with torchrun's variables set. Return each rank's result.

    A tuple as `ranks_per_node` has the size of each node.

    Tensors in the results arrive on the CPU. With `backend="strict"` the GPU is the simulated one
    on any machine. With "gloo" the ranks see no GPU, and with None starting the process group is
    also left to `function`. `patience` is the seconds to wait for a rank, or None for no limit.
    With `fresh`, or with no back end, the processes serve this call alone. Ask for that to measure
    memory, to kill a rank, or to change a module or class other than through `patch`.
    """
    sizes = ranks_per_node if isinstance(ranks_per_node, tuple) else (ranks_per_node,) * nodes
    assert len(sizes) == nodes
    seats = [(local_rank, size) for size in sizes for local_rank in range(size)]
    backend = default_backend if backend == "default" else backend
    if backend == "strict" or (backend == "nccl" and not torch.cuda.is_available()):
        backend, _ = "strict", strict.native.built()
    idle = None if fresh or backend is None or _idle is None else _idle[backend]
    call = pickle.dumps((function, args, kwargs))
    workers: list[_Worker] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank, seat in enumerate(seats):
                workers.append(idle.pop() if idle else _Worker(backend))
                place = _Place(rank, len(seats), *seat, backend, folder)
                workers[rank].connection.send((place, sys.path, call))
            results = _results(workers, folder, patience)
            if idle is not None:
                for worker in workers:
                    with contextlib.suppress(OSError):
                        worker.connection.send("reset")
                for worker in [worker for worker in workers if worker.is_clean()]:
                    workers.remove(worker)
                    idle.append(worker)
        finally:
            for worker in workers:
                worker.end()
    return results


def device() -> torch.device:
    """The device of this rank's tensors. Outside a rank, it is the CPU."""
    if dist.is_initialized() and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def patch(owner: object, name: str, value: object) -> None:
    """Replace a function on this rank, until the call ends. It fails if there is no such name."""
    assert _undo is not None, "ranks.patch is for ranks; elsewhere, use pytest's monkeypatch"
    _undo.enter_context(mock.patch.object(owner, name, value))


def take_turns() -> None:
    """Let the threads and processes that this one starts run until they wait.

    gloo's socket thread spins if it takes the core from the thread that has its lock. So no thread
    preempts another as it wakes, and time slices are long, which Linux allows since 6.12.
    """
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if number := _SCHED_SETATTR.get(platform.machine()):
        # These are the size, policy, flags, niceness, priority, slice, deadline and period.
        fields = 48, os.SCHED_BATCH, 0, os.nice(0), 0, _SLICE_NANOSECONDS, 0, 0
        ctypes.CDLL(None).syscall(number, 0, struct.pack("IIQiIQQQ", *fields), 0)


def _results(workers: list[_Worker], folder: str, patience: float | None) -> list[Any]:
    pending = {worker.connection: rank for rank, worker in enumerate(workers)}
    while pending:
        ready = wait(list(pending), patience)
        assert ready, f"ranks {sorted(pending.values())} hang"
        for connection in ready:
            rank = pending.pop(connection)
            try:
                failure = connection.recv()
            except (EOFError, OSError):
                failure = "the process died"
            assert failure is None, f"rank {rank} failed:\n{failure}"
    paths = [f"{folder}/{rank}" for rank in range(len(workers))]
    results, records = zip(*(torch.load(p, "cpu", weights_only=False) for p in paths), strict=True)
    strict.check(list(filter(None, records)))
    return list(results)


def _serve(connection: Connection, backend: str | None) -> None:
    global _undo
    if backend != "nccl":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if backend == "strict":
        strict.install()
    gc.set_threshold(50_000)  # Collections took a tenth of a short call.
    torch.backends.cudnn.enabled = False  # It rounds to TF32, and not the same way each time.
    torch.set_num_threads(1)
    take_turns()
    traces = rank_state.traces()
    with contextlib.suppress(EOFError):
        while True:
            place, sys.path[:], call = connection.recv()
            with rank_state.restored() as _undo:
                connection.send(_failure_of(call, place))
                # Wait for all ranks: leaving would fail slower ones, and bury the first error.
                connection.recv()
            connection.send(rank_state.traces() == traces)


def _failure_of(call: bytes, place: _Place) -> str | None:
    os.environ.update(
        RANK=str(place.rank),
        WORLD_SIZE=str(place.world_size),
        LOCAL_RANK=str(place.local_rank),
        LOCAL_WORLD_SIZE=str(place.ranks_per_node),
        MASTER_ADDR="127.0.0.1",  # Accelerate wants one, even with the group started.
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    try:
        function, args, kwargs = pickle.loads(call)
        if is_on_gpu := place.backend in ("nccl", "strict"):
            _take_gpu(place)
        if place.backend:
            dist.init_process_group(
                "nccl" if is_on_gpu else place.backend,
                store=dist.FileStore(f"{place.folder}/store", place.world_size),
                rank=place.rank,
                world_size=place.world_size,
                timeout=TIMEOUT,
            )
        result = function(*args, **kwargs)
        record = strict.take_record() if strict.is_installed() else None
        torch.save((result, record), f"{place.folder}/{place.rank}")
    except BaseException:
        return traceback.format_exc()
    return None


def _take_gpu(place: _Place) -> None:
    """NCCL lets ranks share a GPU if it takes them for different hosts. It reads that only once."""
    os.environ.update(NCCL_HOSTID=f"zpp{os.getpid()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(place.local_rank % torch.cuda.device_count())
