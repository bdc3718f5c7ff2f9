"""`zpp doctor`."""

import argparse
import importlib.metadata
import os
import platform
import sys
import time
import warnings
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from zpp_comm import Groups
from zpp_quant import _backends, _core, quantize
from zpp_train._cli.launch import UsageError, under_torchrun
from zpp_train._job import joining
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.failures import LostRankError, waiting_for

_OURS = ("zpp-core", "zpp-quant", "zpp-comm", "zpp-optim", "zpp-train")
_OPTIONAL = ("transformers", "peft", "accelerate")
_SMALL_ROUNDS = 20
_FIRST_BYTES, _MOST_BYTES, _ENOUGH_SECONDS = 1 << 16, 1 << 26, 0.5


def start(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    try:
        device = joining.join(arguments.timeout)
        with waiting_for("the other ranks of zpp doctor"):
            return _examine(arguments, device)
    except ValueError as error:
        raise UsageError(error) from None
    except LostRankError as error:
        print(f"zpp doctor: error: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def _examine(arguments: argparse.Namespace, device: torch.device) -> int:
    def show(label: str, text: str) -> None:
        if dist.get_rank() == 0:
            print(f"{label:<16}{text}", flush=True)

    is_well, kernels = _kernels(device)
    reports = from_all_ranks(dict(_installed(device)) | {"kernels": kernels})
    for label, text in reports[0].items():
        show(label, text)
        seen = {text}
        for rank, report in enumerate(reports):
            if report[label] not in seen:
                show("", f"but on rank {rank}: {report[label]}")
                seen.add(report[label])
    status = int(not all(from_all_ranks(is_well)))
    if not under_torchrun():
        show("network", "run `torchrun ... --no-python zpp doctor` on every node to measure it")
        return status
    hosts = joining.host_names()
    with agreement() as facts:
        topology = joining.find_topology(arguments.ranks_per_node, hosts)
        facts["the number of ranks in a node"] = size = topology.ranks_per_node
    names = ", ".join(hosts[::size][:8]) + (", ..." if topology.nodes > 8 else "")
    show("topology", f"{topology.nodes} node(s) of {size} rank(s) on {names}; {dist.get_backend()}")
    groups = Groups(topology, device)
    if size > 1:
        rate, delay = _measure(groups.node, device)
        show("inside a node", f"{rate:,.0f} Mbit/s from each rank; {delay:.2f} ms a small message")
    if topology.nodes > 1:
        rate, delay = _measure(groups.cross, device)
        rate *= size
        show("between nodes", f"{rate:,.0f} Mbit/s from each node; {delay:.2f} ms a small message")
        shape = f"--nodes {topology.nodes} --ranks-per-node {size} --backend {dist.get_backend()}"
        show("next", f"zpp plan {shape} --link-mbit {max(1, round(rate))} --parameters ...")
    return status


def _installed(device: torch.device) -> Iterator[tuple[str, str]]:
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'not built in'}"
    for name in (*_OURS, *_OPTIONAL):
        try:
            yield name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield name, "not installed"
    if device.type == "cpu":
        yield "device", f"CPU, {torch.get_num_threads()} thread(s)"
    else:
        gpu = torch.cuda.get_device_properties(device)
        yield "device", f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB"


def _kernels(device: torch.device) -> tuple[bool, str]:
    """A first use checks them against the reference, and warns of a slow fallback."""
    text = (
        f"CPU: {_backends.CPU_BACKEND}; CUDA: {'' if hasattr(_core, 'run_cuda') else 'not '}built"
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            for format in ("int4", "int8"):
                quantize(torch.ones(256, device=device), format)
        except RuntimeError as error:
            return False, f"{text}; ERROR: {error}"
    notes = dict.fromkeys(str(each.message) for each in caught)
    return True, "; ".join((text, *(notes or [f"they match the reference on the {device.type}"])))


def _measure(group: dist.ProcessGroup, device: torch.device) -> tuple[float, float]:
    """Mbit/s that leave a rank while all groups send, and a small exchange's milliseconds."""

    def seconds(each_bytes: int, rounds: int = 1) -> float:
        sent = torch.zeros(group.size() * each_bytes, dtype=torch.uint8, device=device)
        received = torch.zeros_like(sent)
        dist.barrier()
        started = time.perf_counter()
        for _ in range(rounds):
            dist.all_to_all_single(received, sent, group=group)
            received[0].item()  # A GPU's collective has only been queued until then.
        return max(from_all_ranks(time.perf_counter() - started)) / rounds

    seconds(1)  # NCCL connects on first use.
    delay, total = seconds(1, _SMALL_ROUNDS), _FIRST_BYTES
    while (taken := seconds(each := -(-total // group.size()))) < _ENOUGH_SECONDS:
        if total >= _MOST_BYTES:
            break
        total *= 4
    return 8e-6 * each * (group.size() - 1) / taken, 1000 * delay
