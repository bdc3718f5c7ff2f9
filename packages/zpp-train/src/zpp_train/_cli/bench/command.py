"""`zpp bench`."""

import argparse
import importlib.util
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_core import Topology
from zpp_train._cli.bench import network, race, relay, report
from zpp_train._cli.bench.contenders import HSDP, Contender, contenders
from zpp_train._cli.bench.report import Link, Results, Samples
from zpp_train._cli.launch import UsageError, launch, under_torchrun
from zpp_train._cli.options import CONTENDERS
from zpp_train._cli.train.data import byte_corpus
from zpp_train._cli.train.gpt import CONTEXT, GPT
from zpp_train._job.agreement import from_all_ranks

_WIDTH = 384
_WINDOWS_PER_RANK = 2
_HELD_OUT_WINDOWS = 64
_WARM_UP_STEPS = 1  # besides the untimed step that begins every burst
_BURST_ROUNDS = 3
_SLOWDOWN = 4
_CALIBRATION_ROUNDS = 2
# `--sweep` also measures these multiples of the slow link's speed.
_SWEEP = (2, 4, 16)
_DIAL = "ZPP_DELAY_FILE"

Batches = Callable[[], list[Tensor]]


def start(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    _check(arguments)
    topology = Topology(arguments.nodes, arguments.ranks_per_node)
    environ = {
        "GLOO_SOCKET_IFNAME": network.INTERFACE,
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
    }
    with ExitStack() as stack:
        if arguments.delay_ms:
            names, environ[_DIAL] = stack.enter_context(network.delayed_nodes(topology.nodes))
        else:
            names = stack.enter_context(network.emulated_nodes(topology.nodes))
        return launch(argv, topology, environ, lambda node: ("ip", "netns", "exec", names[node]))


def _check(arguments: argparse.Namespace) -> None:
    if under_torchrun():
        raise UsageError("this command starts its own ranks; run it without torchrun")
    if arguments.nodes > network.MAX_NODES:
        raise UsageError(f"--nodes is {arguments.nodes}; it must be at most {network.MAX_NODES}")
    if arguments.nodes == 1 and (arguments.link_mbit or arguments.delay_ms or arguments.sweep):
        raise UsageError("one node has no link, so takes no --link-mbit, --sweep or --delay-ms")
    if arguments.link_mbit and arguments.sweep:
        raise UsageError("--sweep chooses the speeds; give it or --link-mbit")
    if arguments.no_hsdp and "hsdp" in (arguments.only or ()):
        raise UsageError("--only names hsdp, which --no-hsdp leaves out")
    if arguments.no_hsdp and arguments.nodes > 1 and not arguments.link_mbit:
        raise UsageError("--no-hsdp needs --link-mbit, since the default speed is found with HSDP")
    if arguments.plot and not (arguments.nodes > 1 and importlib.util.find_spec("matplotlib")):
        raise UsageError("--plot needs several nodes, and `pip install matplotlib`")
    if arguments.plot and arguments.plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise UsageError(f"--plot is {arguments.plot}; it must end in .svg, .png or .pdf")
    if "deepspeed" in (arguments.only or ()) and not importlib.util.find_spec("deepspeed"):
        raise UsageError("--only names deepspeed, which is not installed")
    for path in filter(None, (arguments.json, arguments.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"cannot write {path}; give a file in a folder that exists")


def run_rank(arguments: argparse.Namespace) -> int:
    topology = Topology.from_env()

    def build() -> GPT:
        torch.manual_seed(0)
        return GPT(_WIDTH, arguments.layers)

    def data() -> Iterator[list[Tensor]]:
        corpus = byte_corpus(None, CONTEXT, seed=topology.rank)
        while True:
            drawn = (corpus.take(_WINDOWS_PER_RANK) for _ in range(arguments.micro_batches))
            yield [corpus.batch(windows).joined() for windows in drawn]

    def show(text: str) -> None:
        if topology.rank == 0:
            print(text, flush=True)

    parameters = sum(parameter.numel() for parameter in build().parameters())
    show(
        f"{topology.nodes} emulated node(s) of {topology.ranks_per_node} CPU rank(s), "
        f"{parameters:,} parameters in bf16, {arguments.micro_batches} micro-batch(es) of "
        f"{_WINDOWS_PER_RANK * CONTEXT} tokens a rank, at least {arguments.steps} steps a figure"
    )
    wanted = {"hsdp", *(arguments.only or CONTENDERS)} - ({"hsdp"} if arguments.no_hsdp else set())
    if "deepspeed" in wanted and not importlib.util.find_spec("deepspeed"):
        wanted.remove("deepspeed")
        show("DeepSpeed is not installed, so it is left out.")
    entrants = contenders(build, topology, arguments.micro_batches, wanted)
    batches, to_loss = data().__next__, None
    if arguments.loss_steps:
        to_loss = race.run(entrants, data, _held_out(topology), arguments.loss_steps)
    # Contenders with local steps need no warm-up, since their burst begins with a long untimed
    # round.
    cold = {name: each for name, each in entrants.items() if each.round_steps == 1}
    _measure(cold, batches, [Link()], _WARM_UP_STEPS, topology)
    speeds = sorted(set(arguments.link_mbit or ()))
    if not speeds and topology.nodes > 1:
        slow = _calibrate(entrants[HSDP], batches, min(arguments.steps, _BURST_ROUNDS), topology)
        speeds = [slow * factor for factor in (1, *(_SWEEP if arguments.sweep else ()))]
    delays = (0, arguments.delay_ms) if arguments.delay_ms else (0,)
    links = [Link(mbit, delay) for mbit in (None, *speeds) for delay in delays]
    results = _measure(entrants, batches, links, arguments.steps, topology)
    if topology.rank == 0:
        show(report.text(results, parameters, to_loss))
        if arguments.json:
            report.write_json(arguments.json, results, parameters, arguments, to_loss)
        if arguments.plot:
            report.plot(arguments.plot, results, parameters, topology)
    return 0


def _held_out(topology: Topology) -> Tensor:
    """This rank's equal share of the held-out windows."""
    corpus, each = byte_corpus(None, CONTEXT, seed=0), -(-_HELD_OUT_WINDOWS // topology.world_size)
    windows = corpus.held_out(each * topology.world_size)
    return corpus.batch(windows[topology.rank :: topology.world_size]).joined()


def _measure(
    entrants: dict[str, Contender],
    batches: Batches,
    links: Sequence[Link],
    steps: int,
    topology: Topology,
) -> Results:
    """Links and contenders take turns, so that a busy moment on the host falls on all of them."""
    results = {link: {name: Samples() for name in entrants} for link in links}
    for done in range(0, steps, _BURST_ROUNDS):
        lengths = {}
        for name, contender in entrants.items():
            if (left := math.ceil(steps / contender.round_steps) - done) > 0:
                lengths[name] = (1 + min(_BURST_ROUNDS, left)) * contender.round_steps
        for link in links if lengths else ():
            _connect(link, topology)
            burst = [batches() for _ in range(max(lengths.values()))]
            for name, length in lengths.items():
                _time(name, entrants[name], burst[:length], results[link][name])
    return results


def _time(name: str, contender: Contender, burst: list[list[Tensor]], samples: Samples) -> None:
    """Time a `burst` of whole rounds. The link is idle before and after, so all its bytes count.

    The first round is not timed. A round may leave work to the next, so every timed round must
    follow another to be typical.
    """
    sent, ends, counted = network.sent_bytes(), [], 0
    dist.barrier()
    for number, batches in enumerate(burst, start=1):
        loss = contender.step(batches)
        ends.append(time.monotonic())  # One host, so one clock.
        if number == len(burst):
            contender.finish()
        counted += 0 if contender.traffic is None else contender.traffic().total_bytes
    dist.barrier()
    lead = contender.round_steps
    reports = from_all_ranks((ends[lead - 1], ends[-1], network.sent_bytes() - sent))
    if not loss.isfinite():
        raise RuntimeError(f"the loss under {name} is {loss.item()}")
    first, last, sent = map(max, zip(*reports, strict=True))
    samples.seconds.append((last - first) / (len(burst) - lead))
    samples.sent_bytes.append(sent // len(burst))
    if contender.traffic is not None:
        samples.counted_bytes.append(counted // len(burst))


def _calibrate(hsdp: Contender, batches: Batches, steps: int, topology: Topology) -> float:
    """The link speed at which HSDP's step is `_SLOWDOWN` times as long as with no throttle."""
    free = _measure({HSDP: hsdp}, batches, [Link()], steps, topology)[Link()][HSDP]
    megabits = 8e-6 * statistics.mean(free.sent_bytes)
    wire_seconds = (_SLOWDOWN - 1) * free.median_seconds
    for _ in range(_CALIBRATION_ROUNDS):
        links = Link(), Link(megabits / wire_seconds)
        results = _measure({HSDP: hsdp}, batches, links, steps, topology)
        free.seconds += results[links[0]][HSDP].seconds
        short = _SLOWDOWN * free.median_seconds - results[links[1]][HSDP].median_seconds
        wire_seconds = max(wire_seconds + short, wire_seconds / 2)
    return round(megabits / wire_seconds, 1)


def _connect(link: Link, topology: Topology) -> None:
    if topology.local_rank == 0:
        network.throttle(link.mbit)
    if topology.rank == 0 and _DIAL in os.environ:
        relay.set_delay(os.environ[_DIAL], link.delay_ms / 1000)
    dist.barrier()
