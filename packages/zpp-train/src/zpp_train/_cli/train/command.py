"""`zpp train`."""

import argparse
import logging
import math
import os
import secrets
import signal
import sys
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from zpp_core import Topology
from zpp_train import Config
from zpp_train._base.config import DTYPES
from zpp_train._base.sizes import Sizes
from zpp_train._base.torch_internals import local
from zpp_train._cli.checkpoints import check_output
from zpp_train._cli.figures import nodes_text
from zpp_train._cli.launch import LOOPBACK, UsageError, given_topology, launch, under_torchrun
from zpp_train._cli.train.batches import Batches
from zpp_train._cli.train.data import byte_corpus, find_source, patiently
from zpp_train._cli.train.gpt import CONTEXT
from zpp_train._cli.train.held_out import DivergedError, Watch, evaluate
from zpp_train._cli.train.hugging_face import download, fine_tuning
from zpp_train._cli.train.muon import muon_and_adamw
from zpp_train._cli.train.progress import CHECKPOINTS, Progress
from zpp_train._cli.train.task import Task, demo
from zpp_train._cli.train.traffic import traffic_report
from zpp_train._job import joining, leaving
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.failures import LostRankError
from zpp_train._job.launchers import check_launcher
from zpp_train._runtime.optimizer import PreparedOptimizer
from zpp_train._runtime.prepare import prepare_with

# These may differ between nodes, or are compared by what they lead to.
_LOCAL_ARGUMENTS = {"start", "run_rank", "text", "model", "output", "nodes", "ranks_per_node"}
_LOCAL_ARGUMENTS |= {"batch_size", "settings"}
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
            download(arguments.model)  # once, and not by each rank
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
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"zpp train: error: {error}", file=sys.stderr, flush=True)
        from_all_ranks(None)  # or the launcher might end that rank before it has spoken
        return 2 if isinstance(error, UsageError) else 1
    except LostRankError as error:
        leaving.abandon(error, f"\nzpp train: error: {error}")


def _run(arguments: argparse.Namespace, device: torch.device) -> int:
    try:
        topology, task = _agree_on_inputs(arguments)
        config, batches = _config(arguments, topology, device), Batches(arguments, topology)
        everything = list(task.model.parameters())
        trainable = [parameter for parameter in everything if parameter.requires_grad]
        parameters, trained = (sum(p.numel() for p in some) for some in (everything, trainable))
        optimizers = _optimizers(task.model, arguments)
        torch.manual_seed(arguments.seed)
        # Nodes that have only a coordinator in common compare these too.
        facts = {"--steps": arguments.steps, "--context": task.corpus.context}
        _, optimizer = prepare_with(
            task.model, optimizers, config, Sizes(), pretrained=task.pretrained, own_facts=facts
        )
        seed = arguments.seed
        if config.coordinator:  # No node knows its place among the others, so each draws its own.
            task.corpus.reorder(seed := from_all_ranks(secrets.randbits(32))[0])
            logging.basicConfig(format="%(message)s")
            logging.getLogger("zpp.nodes").setLevel(logging.INFO)
        torch.manual_seed(seed + topology.rank)  # for dropout
        scheduler = LambdaLR(optimizer, lambda step: _rate(step, arguments.steps))
        optimizer.tie_scheduler(scheduler)
        progress = arguments.output and Progress(task, optimizer, scheduler, arguments, device)
        first = progress.resume() if progress else 0
        if len(set(batches.sizes)) > 1 or config.coordinator:
            batches.weigh(optimizer)
    except (ValueError, OSError) as error:
        raise UsageError(error) from None

    def show(text: str) -> None:
        if topology.rank == 0:
            print(text, flush=True)

    def show_loss(label: str, loss: float) -> None:
        show(f"{label}: {loss:.4f} nats per {task.token_name}")

    share = "" if trained == parameters else f" ({trained:,} trained)"
    local_steps = f", {config.local_steps} local steps" if config.local_steps else ""
    local_steps += f", with the nodes at {config.coordinator}" if config.coordinator else ""
    show(
        f"Training {task.name} of {parameters:,} parameters{share} on {len(task.corpus):,} "
        f"{task.token_name}s of text: {nodes_text(topology)} rank(s), "
        f"{device.type}, {config.precision}, {config.layout} layout, "
        f"{arguments.optimizer}{local_steps}"
    )
    for note in task.corpus.notes:
        show(note)
    if len(set(batches.sizes)) > 1:
        show(f"The nodes have {batches.option}")
    if first:
        show(f"Resumed at step {first} from {progress.folder}")
    elif task.pretrained is not None:
        frozen = [p for p in task.model.parameters() if not p.requires_grad]
        if held := sum(local(p).nbytes for p in frozen):
            show(f"Frozen weights on rank 0: {held:,} bytes")
        before = evaluate(task, optimizer, batches.own_size, topology, device)
        show_loss("Held-out loss before training", before)
    watch = Watch(task, optimizer, arguments, topology, device, batches)
    try:
        with logging_redirect_tqdm():
            done, sent = _train(task, optimizer, arguments, batches, device, first, progress, watch)
        if done >= arguments.steps:
            last_bytes = optimizer.traffic.total_bytes
            optimizer.synchronize()
            agreeing_bytes = optimizer.traffic.total_bytes - last_bytes
            show_loss("Held-out loss", watch.check(done, whole=True))
            if progress:
                progress.finish()
    except DivergedError as error:
        kept = progress.what_is_kept() if progress else ""
        raise DivergedError(f"{error}. {kept}Try a lower --lr") from None
    except (ValueError, OSError) as error:  # A save has failed, on all ranks.
        raise UsageError(error) from None
    if done < arguments.steps:
        show(f"Stopped at step {done}, which is saved; the same command goes on from there")
        return 128 + signal.SIGTERM
    if first < done:
        show(traffic_report(sent, agreeing_bytes, config, topology, parameters, trained))
    if progress and topology.rank == 0:
        if copying := progress.what_is_sent():
            show(copying)
        try:
            kind = progress.export(torch.float32 if arguments.lora else DTYPES[config.precision])
        except (ValueError, OSError) as error:
            print(f"zpp train: error: {error}", file=sys.stderr, flush=True)
            return 2
        show(f"Saved the {kind} in {arguments.output}")
    return 0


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
            check_output(arguments.output, own=CHECKPOINTS)
        for name, value in vars(arguments).items():
            if name not in _LOCAL_ARGUMENTS:
                facts[f"--{name.replace('_', '-')}"] = value
        facts["whether --output is given"] = arguments.output is not None
        facts["the number of ranks in each node"] = topology.sizes
    task = patiently(lambda: demo(arguments) if arguments.model is None else fine_tuning(arguments))
    with agreement() as facts:
        facts["the text's checksum"] = task.corpus.checksum()
    return topology, task


def _train(
    task: Task,
    optimizer: PreparedOptimizer,
    arguments: argparse.Namespace,
    batches: Batches,
    device: torch.device,
    first: int,
    progress: Progress | None,
    watch: Watch,
) -> tuple[int, list[int]]:
    """Returns the job's steps, which SIGTERM leaves short, and the bytes of each that it took.

    The ranks *meet* to decide whether to save or stop: after every step, or with local steps only
    after a round, the last step and one that is to be saved.
    """
    steps = arguments.steps
    is_first = dist.get_rank() == 0
    bar = tqdm(
        initial=first,
        total=steps,
        unit="step",
        disable=not is_first,
        mininterval=0.2 if sys.stderr.isatty() else 5,
    )
    task.model.train()
    started, done, tokens, sent, stops = time.perf_counter(), first, 0, [], False
    with bar:
        while done < steps and not stops:
            done += 1
            meets = done % (arguments.local_steps or 1) == 0 or done == steps
            meets |= bool(progress and progress.may_save(done))
            if progress and meets:
                progress.begin_step()
            batches.begin_step()
            total = torch.zeros((), device=device)
            drawn = batches.draw(task.corpus)
            for batch, factor in drawn.micro_batches:
                loss = task.loss(batch.to(device)) * factor
                # The factor is 1, or NaN for an infinite loss, whose gradients may be finite.
                optimizer.backward(loss * (1 + 0 * loss.detach()))
                total += loss.detach()
            watch.step(done)
            done = max(done, optimizer.steps)  # A node that joins a job skips to its step.
            tokens += drawn.tokens
            speed = tokens / (time.perf_counter() - started)
            bar.set_postfix_str(f"loss {total.item():.3f}, {speed:,.0f} tokens/s", refresh=False)
            if arguments.balance:
                batches.end_step(optimizer)  # The bar's loss has waited for the device.
                if done % arguments.local_steps == 0 and done < steps and batches.balance():
                    batches.weigh(optimizer)
                    if is_first:
                        bar.write(f"After step {done}, the nodes have {batches.option}")
            if meets:
                is_applied = watch.review(done)
                if progress:
                    stops = progress.end_step(done, watch.check, is_applied=is_applied)
            sent.append(optimizer.traffic.total_bytes)  # A save sends the next steps' bytes early.
            bar.update(done - bar.n)
    return done, sent


def _rate(step: int, steps: int) -> float:
    """A warm-up over the first tenth, under a cosine that falls to a tenth."""
    return min(1, (step + 1) / (0.1 * steps)) * (0.55 + 0.45 * math.cos(math.pi * step / steps))
