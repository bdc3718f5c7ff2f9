"""`zpp doctor`."""

import argparse
import dataclasses
import functools
import importlib.metadata
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from zpp_comm import Groups
from zpp_core import Topology
from zpp_quant import _backends
from zpp_train._base.choices import LAYOUTS
from zpp_train._base.config import Config
from zpp_train._cli.doctor.back_ends import NoConnectionError, join_and_try
from zpp_train._cli.doctor.training import Outcome, after_resuming, against_one_process
from zpp_train._cli.figures import nodes_text
from zpp_train._cli.launch import UsageError, under_torchrun
from zpp_train._job import joining, leaving
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.failures import LostRankError, waiting_for

_OURS = ("zpp-core", "zpp-quant", "zpp-comm", "zpp-optim", "zpp-train")
_OPTIONAL = ("transformers", "peft", "accelerate")
_DEFAULT_FORMATS = ("int4", "int8")
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_SMALL_ROUNDS = 20
_FIRST_BYTES, _MOST_BYTES, _ENOUGH_SECONDS = 1 << 16, 1 << 26, 0.5


def start(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    try:
        device, back_ends = join_and_try(arguments.timeout)
        with waiting_for("the other ranks of zpp doctor"):
            problems = _examine(arguments, device, back_ends)
            _show("result", f"FAILED: {'; '.join(problems)}" if problems else "all is well")
            from_all_ranks(None)  # A barrier, or torchrun might end rank 0 before it has printed.
    except ValueError as error:
        raise UsageError(error) from None
    except (LostRankError, NoConnectionError) as error:
        leaving.abandon(error, f"zpp doctor: error: {error}")
    return int(bool(problems))


def _show(label: str, text: str) -> None:
    if dist.get_rank() == 0:
        print(f"{label:<16}{text}", flush=True)


def _examine(
    arguments: argparse.Namespace, device: torch.device, back_ends: list[str]
) -> list[str]:
    """Returns the labels of the lines that show a problem."""
    problems = _examine_hosts(device)
    seats = joining.seats()
    with agreement() as facts:
        topology = joining.find_topology(arguments.ranks_per_node, seats)
        facts["the number of ranks in each node"] = topology.sizes
        facts["whether --train is given"] = arguments.train is not None
        if arguments.train and not arguments.train.is_dir():
            raise ValueError(f"--train is {arguments.train}, which is no folder on this node")
    if under_torchrun():
        hosts = [seats[topology.ranks_of(node).start].host for node in range(topology.nodes)]
        names = ", ".join(hosts[:8]) + (", ..." if topology.nodes > 8 else "")
        _show("topology", f"{nodes_text(topology)} rank(s) on {names}")
        _show("back ends", f"all ranks reach each other through {' and '.join(back_ends)}")
        _examine_links(topology, device)
    else:
        _show("network", "run `torchrun ... --no-python zpp doctor` on every node to measure it")
    for label, check in _training_checks(arguments.train, topology) if arguments.train else ():
        try:
            is_well, text = check()
        except (ValueError, OSError) as error:  # These are raised on all ranks.
            is_well, text = False, str(error)
        _show(label, text if is_well else f"FAILED: {text}")
        problems += [] if is_well else [label]
    return problems


def _examine_hosts(device: torch.device) -> list[str]:
    lines = {label: Outcome(True, text) for label, text in _installed()}
    lines["device"] = _device(device)
    lines["kernels"] = Outcome(*_backends.describe(device, _DEFAULT_FORMATS))
    reports = from_all_ranks(lines)
    for label in lines:
        seen = set()
        for rank, outcome in enumerate(report[label] for report in reports):
            if outcome not in seen:
                text = outcome.text if outcome.is_well else f"FAILED: {outcome.text}"
                _show("" if rank else label, f"but on rank {rank}: {text}" if rank else text)
                seen.add(outcome)
    return [label for label in lines if not all(report[label].is_well for report in reports)]


def _examine_links(topology: Topology, device: torch.device) -> None:
    groups = Groups(topology, device)
    if topology.world_size > topology.nodes:
        rates, delay = _measure(groups.node, device)
        rate = min(filter(None, rates))
        _show("inside a node", f"{rate:,.0f} Mbit/s from each rank; {delay:.2f} ms a small message")
    if topology.nodes > 1:
        rates, delay = _measure(groups.cross, device)
        # With unequal nodes, the node that sent the most was the bottleneck, so its rate is the
        # link's.
        rate = max(sum(rates[r] for r in topology.ranks_of(n)) for n in range(topology.nodes))
        size = ",".join(map(str, topology.unequal)) or topology.ranks_per_node
        _show("between nodes", f"{rate:,.0f} Mbit/s from each node; {delay:.2f} ms a small message")
        shape = f"--nodes {topology.nodes} --ranks-per-node {size} --backend {dist.get_backend()}"
        _show("next", f"zpp plan {shape} --link-mbit {max(1, round(rate))} --parameters ...")
    groups.close()


def _training_checks(
    folder: Path, topology: Topology
) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    for layout in LAYOUTS:
        usual = Config(layout=layout, ranks_per_node=topology.sizes)
        exact = dataclasses.replace(usual, precision="fp32", weights="exact", gradients="exact")
        yield f"{layout}, exact", functools.partial(against_one_process, exact)
        yield f"{layout}, default", functools.partial(against_one_process, usual)
        yield f"{layout}, resumed", functools.partial(after_resuming, usual, folder)


def _installed() -> Iterator[tuple[str, str]]:
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'not built in'}"
    for name in (*_OURS, *_OPTIONAL):
        try:
            yield name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield name, "not installed"


def _device(device: torch.device) -> Outcome:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return Outcome(True, f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB")
    text = f"CPU, {torch.get_num_threads()} thread(s)"
    if _NVIDIA_DRIVER.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        return Outcome(
            False,
            f"{text}, though this host has NVIDIA's driver. Install torch for a CUDA that the "
            f"driver supports, or set CUDA_VISIBLE_DEVICES= to train on CPUs",
        )
    return Outcome(True, text)


def _measure(group: dist.ProcessGroup, device: torch.device) -> tuple[list[float], float]:
    """Mbit/s that leave each rank while all groups send, and a small exchange's milliseconds."""

    def seconds(each_bytes: int, rounds: int = 1) -> float:
        sent = torch.zeros(group.size() * each_bytes, dtype=torch.uint8, device=device)
        received = torch.zeros_like(sent)
        from_all_ranks(None)  # All start together.
        started = time.perf_counter()
        for _ in range(rounds):
            dist.all_to_all_single(received, sent, group=group)
            received[0].item()  # On a GPU, this waits for the collective.
        return max(from_all_ranks(time.perf_counter() - started)) / rounds

    seconds(1)  # NCCL connects on first use.
    delay, total = seconds(1, _SMALL_ROUNDS), _FIRST_BYTES
    while (taken := seconds(each := -(-total // group.size()))) < _ENOUGH_SECONDS:
        if total >= _MOST_BYTES:
            break
        total *= 4
    return from_all_ranks(8e-6 * each * (group.size() - 1) / taken), 1000 * delay
