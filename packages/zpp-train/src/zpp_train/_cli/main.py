"""Arguments, signals and exit codes."""

import argparse
import gc
import importlib
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from zpp_train._base.choices import LAYOUTS, PRECISIONS, WIRE_FORMATS
from zpp_train._cli import options
from zpp_train._cli.launch import UsageError
from zpp_train._job.launchers import unjoined_tasks

_NEEDS = {
    "balance": "local_steps",
    "context": "model",
    "save_every": "output",
    "coordinator": "local_steps",
    "copies": "output",
    "lora": "model",
    "lora_rank": "lora",
    "frozen": "lora",
    "frozen_embeddings": "frozen",
}
_CHECKPOINT = "a checkpoint or a folder of them, as a path or a URL; or that of each node's disk"
_DEMO_RATES = {"adamw": 2e-3, "muon": 1e-2}


def main() -> int:
    arguments = parse(sys.argv[1:])
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _exit)
    try:
        if arguments.command == "bench" and (tasks := unjoined_tasks()):
            raise UsageError(f"{tasks}, but this command starts its own ranks; run it just once")
        status: int = arguments.start(arguments, sys.argv[1:])
    except UsageError as error:
        print(f"zpp {arguments.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return status


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="zpp", description="Training over slow networks.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)

    training = _add_train(commands)
    _add_coordinate(commands)
    _add_export(commands)
    _add_import(commands)
    _add_inspect(commands)
    _add_plan(commands)
    _add_doctor(commands)
    _add_bench(commands)
    arguments = parser.parse_args(argv)
    if arguments.command == "train":
        _complete_train(arguments, training)
    return arguments


def _add_train(commands: Any) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        "train",
        help="fine-tune a language model, or train a small GPT",
        description="Fine-tune a causal language model, or without --model train a small GPT. "
        "Alone, this starts two logical nodes of two ranks on this host. Under torchrun, it joins "
        "that job.",
    )
    command.set_defaults(
        start=_lazy("train.command.start"), run_rank=_lazy("train.command.run_rank")
    )
    add = command.add_argument
    add(
        "text",
        nargs="?",
        type=Path,
        help="a UTF-8 text or JSON Lines file (default: Python's language reference)",
    )
    add("--steps", type=options.count, default=200, help="optimizer steps (default: 200)")
    add("--micro-batches", type=options.count, default=1, help="micro-batches a step (default: 1)")
    add(
        "--batch-size",
        type=options.count_or_counts,
        help="windows in a rank's micro-batch, or by node, as in 8,4 (default: 8; --model: 2)",
    )
    add(
        "--balance",
        action="store_true",
        help="with --local-steps, move windows from slower nodes to faster ones, by timing them",
    )
    add(
        "--optimizer",
        choices=tuple(_DEMO_RATES),
        default="adamw",
        help="muon leaves embeddings and vectors to AdamW (default: adamw)",
    )
    add(
        "--lr",
        type=options.positive,
        help="the peak rate (default: 2e-3, or 1e-2 for muon; --model: 5e-5; --lora: 5e-4)",
    )
    add(
        "--local-steps",
        type=options.count,
        metavar="STEPS",
        help="each node trains alone, and the model crosses the link once in so many steps",
    )
    add(
        "--coordinator",
        type=options.address,
        metavar="HOST:PORT",
        help="with --local-steps, be one node of the job that `zpp coordinate` has there",
    )
    add("--layout", choices=LAYOUTS, default="node", help="(default: node)")
    add("--precision", choices=PRECISIONS, help="(default: bf16, but fp32 for --model on CPUs)")
    add("--weights", choices=WIRE_FORMATS, default="auto", help="wire format (default: auto)")
    add("--gradients", choices=WIRE_FORMATS, default="auto", help="wire format (default: auto)")
    add("--nodes", type=options.count, help="(default: 2, or as torchrun says)")
    _add_sizes(add, "2, or as torchrun says")
    add("--seed", type=options.seed, default=0, help="of new weights and the batches (default: 0)")
    add(
        "--output",
        type=options.place,
        metavar="FOLDER",
        help="for checkpoints to resume, and the result: shared, on each node's disk, or a URL",
    )
    add("--copies", type=options.count, help="disks that get each saved file (default: up to 2)")
    add("--save-every", type=options.count, metavar="STEPS", help="(default: 100)")
    add(
        "--timeout",
        type=options.seconds,
        metavar="SECONDS",
        help="to wait for a rank (default: torch's)",
    )
    add = command.add_argument_group("fine-tuning").add_argument
    add("--model", metavar="NAME_OR_FOLDER", help="a Hugging Face model with safetensors weights")
    add("--context", type=options.count, help="tokens in a window (default: 128)")
    add("--lora", action="store_true", help="train only adapters, on the blocks' linear layers")
    add("--lora-rank", type=options.count, help="(default: 8)")
    add(
        "--frozen",
        type=options.storage_format,
        metavar="FORMAT",
        help="of the frozen weights: int8, nf4, ...",
    )
    add(
        "--frozen-embeddings",
        type=options.storage_format,
        metavar="FORMAT",
        help="(default: as --frozen)",
    )
    return command


def _complete_train(arguments: argparse.Namespace, command: argparse.ArgumentParser) -> None:
    """Refuse options that would have no effect, and fill in defaults that depend on others."""
    given = {name for name, value in vars(arguments).items() if value not in (None, False)}
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            command.error(f"argument --{name}: it needs --{needed}".replace("_", "-"))
    if arguments.local_steps and arguments.layout != "node":
        command.error("argument --local-steps: it needs --layout node, where a node has the model")
    has_nodes = (arguments.nodes or 1) > 1 or isinstance(arguments.ranks_per_node, tuple)
    if arguments.coordinator and has_nodes:
        command.error("argument --coordinator: each node runs its own zpp train, as one node")
    if arguments.coordinator and arguments.balance:
        command.error("argument --balance: with --coordinator, give each node its --batch-size")
    is_demo, demo_rate = arguments.model is None, _DEMO_RATES[arguments.optimizer]
    arguments.batch_size = arguments.batch_size or (8 if is_demo else 2)
    arguments.lr = arguments.lr or (demo_rate if is_demo else 5e-4 if arguments.lora else 5e-5)
    arguments.lora_rank = arguments.lora_rank or 8
    arguments.save_every = arguments.save_every or 100


def _add_coordinate(commands: Any) -> None:
    command = commands.add_parser(
        "coordinate",
        help="let nodes leave and join a job with local steps",
        description="Tell the nodes of one job who is there. It holds no weights, and can be "
        "started again at any time. Whoever can reach its address can join the job.",
    )
    command.set_defaults(start=_lazy("coordinate.start"))
    command.add_argument(
        "--listen",
        type=options.address,
        required=True,
        metavar="HOST:PORT",
        help="an address of this host that all nodes reach, and nobody else",
    )


def _add_export(commands: Any) -> None:
    command = commands.add_parser(
        "export",
        help="turn a checkpoint into safetensors files",
        description="Write a checkpoint's model, or its PEFT adapter, for from_pretrained.",
    )
    command.set_defaults(start=_lazy("checkpoints.start_export"))
    add = command.add_argument
    add("checkpoint", type=options.place, nargs="+", help=f"{_CHECKPOINT}. It takes the newest")
    add("output", type=options.place, help="a new or empty folder")
    add("--dtype", choices=("fp32", "bf16", "fp16"), default="fp32", help="(default: fp32)")
    add("--merge", action="store_true", help="write the model with its LoRA adapter merged in")
    add("--base", metavar="NAME_OR_FOLDER", help="for frozen weights that the checkpoint lacks")
    add(
        "--shard-mb",
        type=options.count,
        default=2000,
        help="the size of a model's files (default: 2000)",
    )


def _add_import(commands: Any) -> None:
    command = commands.add_parser(
        "import",
        help="turn a checkpoint of DeepSpeed's into one of zpp's",
        description="Read a ZeRO 1, 2 or 3 checkpoint with its optimizer's state, and write one "
        "that resumes on any number of ranks. It needs no DeepSpeed, and runs no code from the "
        "files.",
    )
    command.set_defaults(start=_lazy("checkpoints.start_import"))
    add = command.add_argument
    add("checkpoint", type=Path, help="a tag's folder, or the one above it for the latest")
    add("output", type=options.place, help="a new or empty folder")
    add("--weights-only", action="store_true", help="leave out the optimizer's state")
    add("--exclude-frozen", action="store_true", help="leave out the frozen parameters")


def _add_inspect(commands: Any) -> None:
    command = commands.add_parser(
        "inspect",
        help="describe and verify checkpoints",
        description="Describe checkpoints and verify their checksums. Exits with 1 on damage.",
    )
    command.set_defaults(start=_lazy("checkpoints.start_inspect"))
    command.add_argument("checkpoint", type=options.place, nargs="+", help=_CHECKPOINT)


def _add_plan(commands: Any) -> None:
    command = commands.add_parser(
        "plan",
        help="predict memory, bytes and step time, or explain a ds_config.json",
        description="Predict each layout's memory, bytes and step time, and recommend one.",
    )
    command.set_defaults(start=_lazy("plan.command.start"))
    add = command.add_mutually_exclusive_group().add_argument
    add(
        "--parameters",
        type=options.parameter_count,
        metavar="COUNT",
        help="such as 7B, 350M or 7e9",
    )
    add("--model", metavar="NAME_OR_PATH", help="a Hugging Face name, folder or config.json")
    add = command.add_argument
    add("--config", type=Path, metavar="FILE", help="a ds_config.json to explain and to predict")
    add("--nodes", type=options.count, default=options.Default(2), help="(default: 2)")
    _add_sizes(add, "8", 8)
    add("--memory-gb", type=options.positive, default=80, help="of one rank's device (default: 80)")
    add("--link-mbit", type=options.positive, default=10_000, help="of one node (default: 10000)")
    add("--delay-ms", type=options.positive, help="of the link, each way (default: none)")
    add(
        "--local-steps",
        type=options.count,
        metavar="STEPS",
        help="for the row of local steps (default: the fewest that hide the link)",
    )
    add("--backend", choices=("nccl", "gloo"), default="nccl", help="(default: nccl)")
    add("--precision", choices=PRECISIONS, help="(default: bf16, or the config's)")
    add("--micro-batches", type=options.count, help="in a step (default: 1, or the config's)")
    add("--compute-seconds", type=options.positive, help="of a step, as measured with no slow link")
    add(
        "--tokens",
        type=options.count,
        help="in a rank's micro-batch, to estimate that (default: 4096)",
    )
    add(
        "--tflops",
        type=options.positive,
        help="that a rank sustains, to estimate that (default: 300)",
    )


def _add_doctor(commands: Any) -> None:
    command = commands.add_parser(
        "doctor",
        help="check the kernels, the network and training",
        description="Show versions and kernels. Under torchrun, also try each back end, and "
        "measure the speed inside and between nodes. Exits with 1 if anything is wrong or slow.",
    )
    command.set_defaults(start=_lazy("doctor.command.start"))
    add = command.add_argument
    add(
        "--train",
        nargs="?",
        const=Path(),
        type=Path,
        metavar="FOLDER",
        help="also train, save in this folder (default: the current one) and resume",
    )
    _add_sizes(add, "as torchrun says")
    add(
        "--timeout",
        type=options.seconds,
        default=60,
        metavar="SECONDS",
        help="for a rank (default: 60)",
    )


def _add_bench(commands: Any) -> None:
    command = commands.add_parser(
        "bench",
        help="compare zpp with FSDP2 and DeepSpeed on emulated nodes",
        description="Compare zpp with FSDP2, and DeepSpeed if it is installed, on nodes emulated "
        "by network namespaces. Needs Linux, root and iproute2.",
    )
    command.set_defaults(
        start=_lazy("bench.command.start"), run_rank=_lazy("bench.command.run_rank")
    )
    add = command.add_argument
    add("--steps", type=options.count, default=12, help="timed steps for each figure (default: 12)")
    add("--micro-batches", type=options.count, default=1, help="micro-batches a step (default: 1)")
    add("--layers", type=options.count, default=4, help="blocks of 1.8M parameters (default: 4)")
    add("--nodes", type=options.count, default=2, help="(default: 2)")
    add("--ranks-per-node", type=options.count, default=2, help="(default: 2)")
    add(
        "--link-mbit",
        type=options.rate,
        nargs="+",
        help="speeds in Mbit/s (default: the one at which HSDP's step is 4 times as long)",
    )
    add("--sweep", action="store_true", help="that speed, and 2, 4 and 16 times it")
    add("--delay-ms", type=options.positive, help="also time each link with this delay each way")
    add("--only", nargs="+", choices=options.CONTENDERS, help="these beside HSDP (default: all)")
    add("--no-hsdp", action="store_true", help="leave HSDP out too, as on a link too slow for it")
    add("--json", type=Path, metavar="FILE", help="write all times and bytes")
    add("--plot", type=Path, metavar="FILE", help="draw step time against link speed")


def _add_sizes(add: Callable[..., object], in_words: str, default: int | None = None) -> None:
    text = f"one number, or one for each node, as in 4,2 (default: {in_words})"
    add("--ranks-per-node", type=options.count_or_counts, default=default, help=text)


def _lazy(name: str) -> Callable[..., Any]:
    """Most commands import torch, which takes longer than all of `zpp plan` may."""
    module, _, function = f"zpp_train._cli.{name}".rpartition(".")

    def call(*args: Any) -> Any:
        with lasting_objects():
            imported = importlib.import_module(module)
        return getattr(imported, function)(*args)

    return call


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For imports. Searching torch's objects for garbage, again and again, takes a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _Version(argparse.Action):
    def __call__(self, *_: object, **__: object) -> NoReturn:
        print(f"zpp-train {importlib.import_module('importlib.metadata').version('zpp-train')}")
        raise SystemExit(0)


def _exit(number: int, _: object) -> NoReturn:
    """An exception, so that ranks and namespaces are cleaned up on the way out."""
    raise SystemExit(128 + number)
