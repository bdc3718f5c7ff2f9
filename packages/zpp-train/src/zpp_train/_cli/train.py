"""`zpp train`."""

import argparse
import hashlib
import math
import os
import sys
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from zpp_core import Topology, Traffic, predict_zero3_traffic
from zpp_train import Config, _job, prepare
from zpp_train._agreement import agreement
from zpp_train._cli.gpt import CONTEXT, GPT
from zpp_train._cli.launch import LOOPBACK, UsageError, launch, under_torchrun
from zpp_train._cli.text import Corpus, read_text
from zpp_train._config import DTYPES
from zpp_train._prepare import PreparedOptimizer

_WIDTH = 128
_LAYERS = 2
_WINDOWS_PER_RANK = 8
_HELD_OUT_WINDOWS = 512
_LEARNING_RATE = 2e-3


def start(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    try:
        if under_torchrun():
            _job.join()
        else:
            read_text(arguments.text)
    except ValueError as error:
        raise UsageError(error) from None
    if under_torchrun():
        return run_rank(arguments)
    topology = Topology(arguments.nodes or 2, arguments.ranks_per_node or 2)
    environ = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    if 0 < (gpus := torch.cuda.device_count()) < topology.world_size:
        print(f"This host has {gpus} GPU(s) for {topology.world_size} ranks, so they run on CPUs.")
        environ["CUDA_VISIBLE_DEVICES"] = ""
    return launch(argv, topology, environ)


def run_rank(arguments: argparse.Namespace) -> int:
    device = _job.join()
    try:
        topology, text = _agree_on_inputs(arguments)
    except ValueError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"zpp train: error: {error}", file=sys.stderr, flush=True)
        dist.barrier()  # or the launcher might end that rank before it has spoken
        return 2

    torch.manual_seed(arguments.seed)
    model = GPT(_WIDTH, _LAYERS)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    config = Config(
        precision=arguments.precision,
        weights=arguments.weights,
        gradients=arguments.gradients,
        accumulation_steps=arguments.micro_batches,
        max_grad_norm=1.0,
        ranks_per_node=topology.ranks_per_node,
    )
    adamw = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, betas=(0.9, 0.95))
    model, optimizer = prepare(model, adamw, config)
    if topology.rank == 0:
        print(
            f"Training a GPT of {parameters:,} parameters on {len(text):,} bytes of text: "
            f"{topology.nodes} node(s) of {topology.ranks_per_node} rank(s), {device.type}, "
            f"{arguments.precision}",
            flush=True,
        )
    corpus = Corpus(text, arguments.seed)
    _train(model, optimizer, corpus, arguments, topology, device)
    loss = _evaluate(model, corpus.held_out(_HELD_OUT_WINDOWS).to(device), topology)
    if topology.rank == 0:
        zero3 = predict_zero3_traffic(
            parameters,
            topology,
            bits=8 * DTYPES[arguments.precision].itemsize,
            micro_batches=arguments.micro_batches,
        )
        print(f"Held-out loss: {loss:.4f} nats per byte")
        print("Cross-node bytes a step, leaving each node:")
        print(_traffic_line("zpp (counted)", optimizer.traffic, parameters))
        print(_traffic_line("plain ZeRO-3 (predicted)", zero3, parameters))
    return 0


def _agree_on_inputs(arguments: argparse.Namespace) -> tuple[Topology, bytes]:
    hosts = _job.host_names()
    with agreement() as facts:
        topology = _job.find_topology(arguments.ranks_per_node, hosts)
        if arguments.nodes not in (None, topology.nodes):
            raise ValueError(
                f"--nodes is {arguments.nodes}, but this job's {len(hosts)} rank(s) form "
                f"{topology.nodes} node(s) of {topology.ranks_per_node}; set --ranks-per-node"
            )
        text = read_text(arguments.text)
        facts["the text's checksum"] = hashlib.sha256(text).hexdigest()[:12]
        facts["the number of ranks in a node"] = topology.ranks_per_node
        for name in ("steps", "micro_batches", "precision", "weights", "gradients", "seed"):
            facts[f"--{name.replace('_', '-')}"] = getattr(arguments, name)
    return topology, text


def _train(
    model: GPT,
    optimizer: PreparedOptimizer,
    corpus: Corpus,
    arguments: argparse.Namespace,
    topology: Topology,
    device: torch.device,
) -> None:
    steps, micro_batches = arguments.steps, arguments.micro_batches
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step, steps))
    windows = _WINDOWS_PER_RANK * topology.world_size
    progress = tqdm(
        range(steps),
        unit="step",
        disable=topology.rank != 0,
        mininterval=0.2 if sys.stderr.isatty() else 5,
    )
    started = time.perf_counter()
    for step in progress:
        total = torch.zeros((), device=device)
        for _ in range(micro_batches):
            batch = corpus.sample(windows)[topology.rank :: topology.world_size]
            loss = model(batch.to(device)) / micro_batches
            optimizer.backward(loss)
            total += loss.detach()
        optimizer.step()
        scheduler.step()
        speed = (step + 1) * micro_batches * windows * CONTEXT / (time.perf_counter() - started)
        progress.set_postfix_str(f"loss {total.item():.3f}, {speed:,.0f} tokens/s", refresh=False)


def _rate(step: int, steps: int) -> float:
    """A warm-up over the first tenth, under a cosine that falls to a tenth."""
    return min(1, (step + 1) / (0.1 * steps)) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


@torch.no_grad()
def _evaluate(model: GPT, windows: Tensor, topology: Topology) -> float:
    mine = windows[topology.rank :: topology.world_size]
    # A rank with no window of its own still has shards that the others need.
    total = model(mine if len(mine) else windows[:1]) * len(mine)
    dist.all_reduce(total)
    return float(total) / len(windows)


def _traffic_line(name: str, traffic: Traffic, parameters: int) -> str:
    bits = 8 * traffic.total_bytes / parameters
    return f"  {name:<25}{traffic.total_bytes:>12,} bytes {bits:6.2f} bits per parameter"
