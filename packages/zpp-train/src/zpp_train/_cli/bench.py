"""`zpp bench`."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_core import Topology
from zpp_train._agreement import from_all_ranks
from zpp_train._cli import network
from zpp_train._cli.contenders import DEEPSPEED, HSDP, Contender, contenders
from zpp_train._cli.gpt import CONTEXT, GPT
from zpp_train._cli.launch import UsageError, launch, under_torchrun
from zpp_train._cli.text import Corpus, read_text

_WIDTH = 384
_WINDOWS_PER_RANK = 2
_WARM_UP_STEPS = 2
_SLOWDOWN = 4
_CALIBRATION_ROUNDS = 2


@dataclass
class Samples:
    """For each step: the slowest rank's time, and the bytes that left the busiest node."""

    seconds: list[float] = field(default_factory=list)
    sent_bytes: list[int] = field(default_factory=list)

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)

    @property
    def mean_bits(self) -> float:
        return 8 * statistics.mean(self.sent_bytes)


def start(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    if under_torchrun():
        raise UsageError("this command starts its own ranks; run it without torchrun")
    if not 2 <= arguments.nodes <= network.MAX_NODES:
        raise UsageError(f"--nodes is {arguments.nodes}; it must be from 2 to {network.MAX_NODES}")
    topology = Topology(arguments.nodes, arguments.ranks_per_node)
    environ = {
        "GLOO_SOCKET_IFNAME": network.INTERFACE,
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
    }
    with network.emulated_nodes(topology.nodes) as names:
        return launch(argv, topology, environ, lambda node: ("ip", "netns", "exec", names[node]))


def run_rank(arguments: argparse.Namespace) -> int:
    topology = Topology.from_env()
    corpus = Corpus.of_bytes(read_text(None), CONTEXT, seed=topology.rank)

    def build() -> GPT:
        torch.manual_seed(0)
        return GPT(_WIDTH, arguments.layers)

    def batches() -> list[Tensor]:
        return [corpus.sample(_WINDOWS_PER_RANK) for _ in range(arguments.micro_batches)]

    def show(text: str) -> None:
        if topology.rank == 0:
            print(text, flush=True)

    parameters = sum(parameter.numel() for parameter in build().parameters())
    show(
        f"{topology.nodes} emulated nodes of {topology.ranks_per_node} CPU rank(s), "
        f"{parameters:,} parameters in bf16, {arguments.micro_batches} micro-batch(es) of "
        f"{_WINDOWS_PER_RANK * CONTEXT} tokens a rank, {arguments.steps} steps a figure"
    )
    entrants = contenders(build, topology, arguments.micro_batches)
    if DEEPSPEED not in entrants:
        show("DeepSpeed is not installed, so it is left out.")
    _measure(entrants, batches, _WARM_UP_STEPS)
    free = _measure(entrants, batches, arguments.steps)
    show(_table("Unthrottled", free, parameters))

    mbit = arguments.link_mbit or _calibrate(entrants[HSDP], free[HSDP], batches, topology)
    _throttle(mbit, topology)
    slow = _measure(entrants, batches, arguments.steps)
    slowdown = slow[HSDP].median_seconds / free[HSDP].median_seconds
    title = f"Throttled to {mbit:.0f} Mbit/s, where HSDP's step is {slowdown:.1f} times as long"
    show(_table(title, slow, parameters))

    show("")
    for name, contender in entrants.items():
        if contender.traffic is not None:
            counted = 8 * contender.traffic().total_bytes
            gap = max(abs(run[name].mean_bits / counted - 1) for run in (free, slow))
            show(
                f"Own counter of {name}: {counted / parameters:.2f} bits per parameter, "
                f"within {gap:.1%} of the kernel's"
            )
    return 0


def _measure(
    entrants: dict[str, Contender], batches: Callable[[], list[Tensor]], steps: int
) -> dict[str, Samples]:
    """The contenders take turns, so that a busy moment on the host falls on all of them."""
    results = {name: Samples() for name in entrants}
    for _ in range(steps):
        step_batches = batches()
        for name, contender in entrants.items():
            sent = network.sent_bytes()
            dist.barrier()
            started = time.perf_counter()
            loss = contender.step(step_batches)
            seconds = time.perf_counter() - started
            dist.barrier()
            reports = from_all_ranks((seconds, network.sent_bytes() - sent))
            if not loss.isfinite():
                raise RuntimeError(f"the loss under {name} is {loss.item()}")
            results[name].seconds.append(max(seconds for seconds, _ in reports))
            results[name].sent_bytes.append(max(sent for _, sent in reports))
    return results


def _calibrate(
    hsdp: Contender, free: Samples, batches: Callable[[], list[Tensor]], topology: Topology
) -> float:
    """The link speed at which HSDP's step is `_SLOWDOWN` times as long as its `free` one."""
    target = _SLOWDOWN * free.median_seconds
    wire_seconds = target - free.median_seconds
    for _ in range(_CALIBRATION_ROUNDS):
        _throttle(free.mean_bits / wire_seconds / 1e6, topology)
        measured = _measure({HSDP: hsdp}, batches, len(free.seconds) // 4 + 1)[HSDP]
        wire_seconds = max(wire_seconds + target - measured.median_seconds, wire_seconds / 2)
    return free.mean_bits / wire_seconds / 1e6


def _throttle(mbit: float, topology: Topology) -> None:
    if topology.local_rank == 0:
        network.throttle(mbit)


def _table(title: str, results: dict[str, Samples], parameters: int) -> str:
    lines = [f"\n{title}", f"{'':<30}{'bits/parameter':>16}{'step (ms)':>12}{'against HSDP':>15}"]
    for name, samples in results.items():
        speed = results[HSDP].median_seconds / samples.median_seconds
        lines.append(
            f"{name:<30}{samples.mean_bits / parameters:>16.2f}"
            f"{1000 * samples.median_seconds:>12.0f}{speed:>14.2f}x"
        )
    return "\n".join(lines)
