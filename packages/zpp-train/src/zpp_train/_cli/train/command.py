"""`zpp train`."""

import argparse
import logging
import math
import secrets
import sys
from collections.abc import Sequence
from contextlib import closing

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from zpp_core import Topology
from zpp_train import Config
from zpp_train._base.sizes import Sizes
from zpp_train._checkpoint.folder import write_file
from zpp_train._cli.figures import nodes_text
from zpp_train._cli.launch import (
    LOOPBACK,
    UsageError,
    given_topology,
    is_first_of_launcher,
    launch,
    under_torchrun,
)
from zpp_train._cli.train import settings
from zpp_train._cli.train.batches import Batches
from zpp_train._cli.train.data import byte_corpus, find_source, patiently
from zpp_train._cli.train.gpt import CONTEXT
from zpp_train._cli.train.held_out import DivergedError
from zpp_train._cli.train.hugging_face import find_files, fine_tuning, pre_training
from zpp_train._cli.train.job import Job
from zpp_train._cli.train.log import Log
from zpp_train._cli.train.muon import muon_and_adamw
from zpp_train._cli.train.progress import LOGS, SETTINGS, Progress, check_folder
from zpp_train._cli.train.run import run
from zpp_train._cli.train.task import Task, demo
from zpp_train._job import joining, leaving
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.failures import LostRankError
from zpp_train._job.launchers import check_launcher
from zpp_train._runtime.prepare import prepare_with

# Arguments that the ranks do not compare: they may differ between nodes, or their effects are
# compared instead.
_LOCAL_ARGUMENTS = {"start", "run_rank", "text", "model", "output", "nodes", "ranks_per_node"}
_LOCAL_ARGUMENTS |= {"batch_size", "settings", "tokenizer"}
_DRIFT_CHECK_STEPS = 100


def start(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    try:
        check_launcher()
        if under_torchrun():
            joining.join(arguments.timeout)
        elif arguments.model is None:
            byte_corpus(arguments.text, CONTEXT, arguments.seed)
        else:
            find_source(arguments.text)
            find_files(arguments)  # Download the files once, and not on each rank.
    except ValueError as error:
        raise UsageError(error) from None
    if under_torchrun():
        return run_rank(arguments)
    if arguments.coordinator:  # This host is one node.
        arguments.nodes = 1
        arguments.ranks_per_node = arguments.ranks_per_node or max(1, torch.cuda.device_count())
    topology = given_topology(arguments)
    environ = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # The download is done.
    if 0 < (gpus := torch.cuda.device_count()) < topology.world_size:
        print(f"This host has {gpus} GPU(s) for {topology.world_size} ranks, so they run on CPUs.")
        environ["CUDA_VISIBLE_DEVICES"] = ""
    return launch(argv, topology, environ, passes_on_sigterm=arguments.output is not None)


def run_rank(arguments: argparse.Namespace) -> int:
    try:
        return _run(arguments, joining.join(arguments.timeout))
    except (UsageError, DivergedError) as error:
        if is_first_of_launcher():
            print(f"zpp train: error: {error}", file=sys.stderr, flush=True)
        # A barrier, or the launcher might end that rank before it has printed.
        from_all_ranks(None)
        return 2 if isinstance(error, UsageError) else 1
    except LostRankError as error:
        leaving.abandon(error, f"\nzpp train: error: {error}")


def _run(arguments: argparse.Namespace, device: torch.device) -> int:
    output = arguments.output
    log = Log(output / LOGS if output and dist.get_rank() == 0 else None)
    with closing(log):
        try:
            job = prepared(arguments, device)
            progress = Progress(job) if output else None
            first = progress.resume() if progress else 0
            if len(set(job.batches.sizes)) > 1 or arguments.coordinator:
                job.batches.weigh(job.optimizer)
            with agreement():  # Write only now that `resume` has claimed the folder.
                if progress and job.topology.rank == 0:
                    found = {"precision": job.config.precision, "context": job.task.corpus.context}
                    write_file(output / SETTINGS, settings.as_text(arguments, **found).encode())
                    log.open(progress.earlier_log)
        except (ValueError, OSError) as error:
            raise UsageError(error) from None
        return run(job, log, progress, first)


def prepared(arguments: argparse.Namespace, device: torch.device) -> Job:
    topology, task = _agree_on_inputs(arguments)
    config, batches = _config(arguments, topology, device), Batches(arguments, topology)
    everything = list(task.model.parameters())
    trainable = [parameter for parameter in everything if parameter.requires_grad]
    counts = [sum(p.numel() for p in some) for some in (everything, trainable)]
    optimizers = _optimizers(task.model, arguments)
    torch.manual_seed(seed := arguments.seed)
    # With a coordinator, each node is launched separately, so the nodes compare these options too.
    facts = {f"--{name}": getattr(arguments, name) for name in ("steps", "warmup", "decay")}
    facts["--context"] = task.corpus.context
    if arguments.from_scratch:
        facts["the checksum of the model's config"] = task.base_checksum
    _, optimizer = prepare_with(
        task.model, optimizers, config, Sizes(), None, task.pretrained, task.init, own_facts=facts
    )
    # No node knows its place among the others, so each draws a random order of the data.
    if config.coordinator:
        task.corpus.reorder(seed := from_all_ranks(secrets.randbits(32))[0])
        logging.basicConfig(format="%(message)s")
        logging.getLogger("zpp.nodes").setLevel(logging.INFO)
    torch.manual_seed(seed + topology.rank)  # for dropout
    scheduler = LambdaLR(optimizer, lambda step: _rate(step, arguments))
    optimizer.tie_scheduler(scheduler)
    return Job(arguments, config, topology, device, task, batches, optimizer, scheduler, *counts)


def _optimizers(model: nn.Module, arguments: argparse.Namespace) -> list[Optimizer]:
    if arguments.optimizer == "muon":
        return muon_and_adamw(model, arguments.lr)
    return [AdamW(model.parameters(), arguments.lr, betas=(0.9, 0.95))]


def _config(arguments: argparse.Namespace, topology: Topology, device: torch.device) -> Config:
    # Many CPUs multiply bf16 matrices 5 to 50 times slower than fp32 ones. The demo avoids that.
    default = "fp32" if arguments.model is not None and device.type == "cpu" else "bf16"
    round_steps = arguments.local_steps or 1
    return Config(
        layout=arguments.layout,
        precision=arguments.precision or default,
        weights=arguments.weights,
        gradients=arguments.gradients,
        local_steps=arguments.local_steps,
        coordinator=arguments.coordinator and str(arguments.coordinator),
        frozen=arguments.frozen,
        frozen_embeddings=arguments.frozen_embeddings,
        accumulation_steps=arguments.micro_batches,
        max_grad_norm=1.0,
        timeout=arguments.timeout,
        # At the end of a round, where the nodes wait for each other anyway.
        drift_check_steps=math.ceil(_DRIFT_CHECK_STEPS / round_steps) * round_steps,
        ranks_per_node=topology.sizes,
    )


def _agree_on_inputs(arguments: argparse.Namespace) -> tuple[Topology, Task]:
    seats = joining.seats()
    with agreement() as facts:
        topology = joining.find_topology(arguments.ranks_per_node, seats)
        if arguments.nodes not in (None, topology.nodes):
            raise ValueError(
                f"--nodes is {arguments.nodes}, but this job's {len(seats)} rank(s) form "
                f"{nodes_text(topology)}; set --ranks-per-node"
            )
        if arguments.output is not None and topology.rank == 0:
            check_folder(arguments.output)
        for name, value in vars(arguments).items():
            if name not in _LOCAL_ARGUMENTS:
                facts[f"--{name.replace('_', '-')}"] = value
        facts["whether --output is given"] = arguments.output is not None
        facts["the number of ranks in each node"] = topology.sizes
    build = pre_training if arguments.from_scratch else fine_tuning
    task = patiently(lambda: demo(arguments) if arguments.model is None else build(arguments))
    with agreement() as facts:
        facts["the text's checksum"] = task.corpus.checksum()
    return topology, task


def _rate(step: int, arguments: argparse.Namespace) -> float:
    """A linear warm-up, under a cosine that falls to a tenth."""
    steps = arguments.steps
    warmup, decay = arguments.warmup or 0.1 * steps, arguments.decay or steps
    cosine = math.cos(math.pi * max(0, step - (steps - decay)) / decay)
    return float(min(1, (step + 1) / warmup) * (0.55 + 0.45 * cosine))
