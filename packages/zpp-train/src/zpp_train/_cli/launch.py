"""Starting the ranks of a job on this host, and making sure that none outlives the command."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from zpp_core import Topology
from zpp_train._cli.options import Default
from zpp_train._job.cores import usable_cores

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class UsageError(Exception):
    """A problem that the user can fix, shown as one line."""


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first_of_launcher() -> bool:
    """Whether this rank speaks for those that share its terminal."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def given_topology(arguments: argparse.Namespace) -> Topology:
    """The topology that --nodes and --ranks-per-node describe."""
    nodes, sizes = arguments.nodes, arguments.ranks_per_node or 2
    if isinstance(sizes, int):
        return Topology(int(nodes or 2), sizes)
    if nodes not in (None, len(sizes)) and not isinstance(nodes, Default):
        raise UsageError(f"--nodes is {nodes}, but --ranks-per-node has {len(sizes)} numbers")
    return Topology.of(sizes)


def launch(
    argv: Sequence[str],
    topology: Topology,
    environ: Mapping[str, str],
    prefix: Callable[[int], Sequence[str]] = lambda node: (),
    *,
    passes_on_sigterm: bool = False,
) -> int:
    """Run `zpp *argv` as every rank, each behind its node's `prefix`, and return an exit code.

    With `passes_on_sigterm`, the ranks get the first SIGTERM, and may end in their own time.
    """
    ranks: list[subprocess.Popen[bytes]] = []
    threads = max(1, usable_cores() // topology.world_size)
    with tempfile.TemporaryDirectory(prefix="zpp-") as folder:
        command = [sys.executable, "-P", "-m", "zpp_train._cli.rank", str(Path(folder, "store"))]
        try:
            for rank in range(topology.world_size):
                variables = {
                    "OMP_NUM_THREADS": str(threads),
                    **os.environ,
                    **environ,
                    "RANK": str(rank),
                    "LOCAL_RANK": str(rank),  # the index on this host, which picks the GPU
                    "WORLD_SIZE": str(topology.world_size),
                    "LOCAL_WORLD_SIZE": str(topology.sizes[topology.node_of(rank)]),
                }
                # An interrupt here could leave a rank running but not in `ranks`.
                with _signals_held():
                    process = subprocess.Popen(
                        [*prefix(topology.node_of(rank)), *command, *argv],
                        env=variables,
                        stdin=subprocess.PIPE,  # closes when this process dies, however it does
                        preexec_fn=lambda: _settle_in(topology.world_size > usable_cores()),
                    )
                    ranks.append(process)
            if passes_on_sigterm:
                _pass_on_once(signal.SIGTERM, ranks)
            return _wait(ranks)
        finally:
            with uninterrupted():
                for process in ranks:
                    process.kill()
                for process in ranks:
                    process.communicate()


def uninterrupted() -> AbstractContextManager[None]:
    """Ignore a second Ctrl-C while cleaning up after the first."""
    return _handled(_ENDING, signal.SIG_IGN)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Delay the ending signals until after the block.

    A mask would only move them to another thread.
    """
    held: list[int] = []
    numbers = [number for number in _ENDING if callable(signal.getsignal(number))]
    try:
        with _handled(numbers, lambda number, _: held.append(number)):
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


@contextmanager
def _handled(
    numbers: Sequence[int], handler: signal.Handlers | Callable[[int, object], None]
) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _pass_on_once(number: int, ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    def handler(*_: object) -> None:
        signal.signal(number, before)
        for process in ranks:
            process.send_signal(number)

    before = signal.signal(number, handler)


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    while True:
        codes = [process.poll() for process in ranks]
        for rank, code in enumerate(codes):
            if code == -signal.SIGTERM:
                return 128 + signal.SIGTERM
            if code is not None and code < 0:
                print(f"\nzpp: rank {rank} died: {signal.strsignal(-code)}", file=sys.stderr)
                return 1
        if any(code not in (None, 0, 128 + signal.SIGTERM) for code in codes) or None not in codes:
            return max(code or 0 for code in codes)
        time.sleep(0.1)


def _settle_in(shares_cores: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Under SCHED_BATCH a waking thread does not preempt. Otherwise gloo's socket thread can take
    # the core from the thread that holds its lock, and then spin on that lock.
    if shares_cores and hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
