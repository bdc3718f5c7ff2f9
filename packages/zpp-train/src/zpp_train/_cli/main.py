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

from zpp_train._base.choices import PRECISIONS
from zpp_train._cli import options
from zpp_train._cli.launch import UsageError
from zpp_train._cli.train import flags, settings
from zpp_train._job.launchers import unjoined_tasks

_CHECKPOINT = "a checkpoint or a folder of them, as a path or a URL; or that of each node's disk"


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
        if arguments.settings is not None:
            settings.take_as_defaults(arguments.settings, training)
            arguments = parser.parse_args(argv)
        flags.complete(arguments, training)
    return arguments


def _add_train(commands: Any) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        "train",
        help="fine-tune or pre-train a language model, or train a small GPT",
        description="Fine-tune or pre-train a causal language model, or without --model train a "
        "small GPT. Alone, this starts two logical nodes of two ranks on this host. Under "
        "torchrun, it joins that job.",
    )
    command.set_defaults(
        start=_lazy("train.command.start"), run_rank=_lazy("train.command.run_rank")
    )
    flags.add_to(command)
    return command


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
    options.add_sizes(add, "8", 8)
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
        help="in a rank's micro-batch, to estimate that and activations (default: 4096)",
    )
    add(
        "--tflops",
        type=options.positive,
        help="that a rank sustains, to estimate that (default: 300)",
    )
    add = command.add_argument_group("as in zpp train").add_argument
    add("--context", type=options.count, help="tokens in a window (default: as many as it takes)")
    add("--activation-checkpointing", action="store_true", help="run each block again in backward")
    add("--lora", action="store_true", help="train only adapters, on the blocks' linear layers")
    add("--lora-rank", type=options.count, help="(default: 8)")
    for flag in ("--frozen", "--frozen-embeddings"):
        add(flag, type=options.storage_format, metavar="FORMAT", help="int8, nf4, ...")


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
    options.add_sizes(add, "as torchrun says")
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
        help="compare zpp with DDP, FSDP2 and DeepSpeed on emulated nodes",
        description="Compare zpp with DDP, FSDP2, and DeepSpeed if it is installed, on nodes "
        "emulated by network namespaces. Needs Linux, root and iproute2.",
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
    add(
        "--loss-steps",
        type=options.count,
        metavar="N",
        help="also find each one's time to the held-out loss that the first has after N steps",
    )
    add("--json", type=Path, metavar="FILE", help="write all times and bytes")
    add("--plot", type=Path, metavar="FILE", help="draw step time against link speed")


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
