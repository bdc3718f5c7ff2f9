"""The processes of one job of gpu_check.py, seen from outside."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from zpp_core import Topology

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
from ports import reserved_port

_RANKS = Path(__file__).with_name("gpu_check_ranks.py")
_POLL_SECONDS, _SECONDS_FOR_STACKS = 0.05, 1.0
_LOG_LINES, _LINE_LENGTH = 40, 500


class JobError(Exception):
    """Its first line says what happened, and the rest is from the ranks' logs."""


class Job:
    """The ranks run the checks of these `names` in turn. None outlives the `with` block."""

    def __init__(self, names: Sequence[str], topology: Topology, gpus: int, is_small: bool) -> None:
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._outcomes = 0
        port = reserved_port()
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="zpp-")))
            command = [sys.executable, _RANKS, self._folder, json.dumps(is_small), *names]
            for rank in range(topology.world_size):
                process = subprocess.Popen(
                    command,
                    env=os.environ | _variables(rank, topology, gpus, port),
                    stdin=subprocess.PIPE,  # It closes when this process dies, however it does.
                    stdout=stack.enter_context((self._folder / f"log-{rank}").open("wb")),
                    stderr=subprocess.STDOUT,
                )
                self._ranks.append(stack.enter_context(process))
                stack.callback(process.kill)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def next_outcome(self, seconds: float) -> tuple[bool, str]:
        path = self._folder / f"outcome-{self._outcomes}"
        self._wait(lambda: path.exists() or self._failed() != [], seconds)
        if not path.exists():
            raise self._error(self._failed()[0])
        self._outcomes += 1
        is_well, text = json.loads(path.read_text())
        return is_well, text

    def wait_for_success(self, seconds: float) -> None:
        self._wait(self._is_over, seconds)
        if failed := self._failed():
            raise self._error(failed[0])

    def wait_for_failure(self, message: str, seconds: float) -> str:
        """All ranks must end by themselves, and `message` must be the first error in each log."""
        self._wait(lambda: self._ended() != [], seconds)
        first = time.monotonic()
        self._wait(self._is_over, seconds)
        for rank, process in enumerate(self._ranks):
            errors = [line for line in self._log(rank) if "Error: " in line]
            if process.returncode != 1 or not errors or message not in errors[0]:
                raise self._error(rank)
        return f"all ranks named the error, and ended within {time.monotonic() - first:.1f} s"

    def _ended(self) -> list[int]:
        return [rank for rank, process in enumerate(self._ranks) if process.poll() is not None]

    def _failed(self) -> list[int]:
        return [rank for rank, process in enumerate(self._ranks) if process.poll()]

    def _is_over(self) -> bool:
        return len(self._ended()) == len(self._ranks)

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done():
            if time.monotonic() > deadline:
                running = [rank for rank in range(len(self._ranks)) if rank not in self._ended()]
                for rank in running:
                    self._ranks[rank].send_signal(signal.SIGUSR1)  # It then writes its stack.
                time.sleep(_SECONDS_FOR_STACKS)
                logs = "".join(map(self._tail, running))
                raise JobError(f"ranks {running} were still running after {seconds:.0f} s{logs}")
            time.sleep(_POLL_SECONDS)

    def _error(self, rank: int) -> JobError:
        status = self._ranks[rank].returncode
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        return JobError(f"rank {rank} {how}{self._tail(rank)}")

    def _log(self, rank: int) -> list[str]:
        return (self._folder / f"log-{rank}").read_text(errors="replace").splitlines()

    def _tail(self, rank: int) -> str:
        return "".join(
            f"\n[{rank}] {line[:_LINE_LENGTH]}" for line in self._log(rank)[-_LOG_LINES:]
        )


def _variables(rank: int, topology: Topology, gpus: int, port: int) -> dict[str, str]:
    """NCCL lets ranks share a GPU if it takes them for different hosts."""
    size = topology.ranks_per_node
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(topology.world_size),
        "LOCAL_RANK": str(rank % gpus),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "NCCL_HOSTID": f"node{rank // size}" if gpus >= size else f"rank{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        "OMP_NUM_THREADS": "1",
    }
