"""Arguments, signals and exit codes."""

import argparse
import math
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from zpp_train._cli import bench, train
from zpp_train._cli.launch import UsageError
from zpp_train._config import DTYPES, WIRE_FORMATS


def main() -> int:
    arguments = parse(sys.argv[1:])
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _exit)
    try:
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

    command = commands.add_parser(
        "train",
        help="train a small GPT on a text",
        description="Train a small GPT. Alone, this starts two logical nodes of two ranks on this "
        "host. Under torchrun, it joins that job.",
    )
    command.set_defaults(start=train.start, run_rank=train.run_rank)
    add = command.add_argument
    add("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's language reference)")
    add("--steps", type=_count, default=200, help="optimizer steps (default: 200)")
    add("--micro-batches", type=_count, default=1, help="micro-batches a step (default: 1)")
    add("--precision", choices=DTYPES, default="bf16", help="(default: bf16)")
    add("--weights", choices=WIRE_FORMATS, default="auto", help="wire format (default: auto)")
    add("--gradients", choices=WIRE_FORMATS, default="auto", help="wire format (default: auto)")
    add("--nodes", type=_count, help="(default: 2, or as torchrun says)")
    add("--ranks-per-node", type=_count, help="(default: 2, or as torchrun says)")
    add("--seed", type=_seed, default=0, help="of the weights and the batches (default: 0)")

    command = commands.add_parser(
        "bench",
        help="compare zpp with FSDP2 on emulated nodes",
        description="Compare zpp with FSDP2 on nodes emulated by network namespaces. "
        "Needs Linux, root and iproute2.",
    )
    command.set_defaults(start=bench.start, run_rank=bench.run_rank)
    add = command.add_argument
    add("--steps", type=_count, default=12, help="timed steps for each figure (default: 12)")
    add("--micro-batches", type=_count, default=1, help="micro-batches a step (default: 1)")
    add("--layers", type=_count, default=4, help="blocks of 1.8M parameters (default: 4)")
    add("--nodes", type=_count, default=2, help="(default: 2)")
    add("--ranks-per-node", type=_count, default=2, help="(default: 2)")
    add(
        "--link-mbit",
        type=_rate,
        help="the slow link in Mbit/s (default: the speed at which HSDP's step is 4 times as long)",
    )
    return parser.parse_args(argv)


class _Version(argparse.Action):
    def __call__(self, *_: object, **__: object) -> NoReturn:
        print(f"zpp-train {version('zpp-train')}")
        raise SystemExit(0)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**32 - 1")
    return int(text)


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 1 <= rate <= 100_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 100000")
    return rate


def _exit(number: int, _: object) -> NoReturn:
    """An exception, so that ranks and namespaces are cleaned up on the way out."""
    raise SystemExit(128 + number)
