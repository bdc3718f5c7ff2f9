"""The types of command-line options. Those that need torch import it only when they are given."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from zpp_train._base.address import Address
from zpp_train._checkpoint.storage import Place, Url, checked_place

# Of `zpp bench`.
LOCAL_STEPS = 32
POWER_SGD_RANK = 4
CONTENDERS = {
    "fsdp2": "FSDP2, fully sharded",
    "fsdp2-local": "FSDP2, node-local resharding",
    "deepspeed": "DeepSpeed ZeRO-3, hpZ",
    "hsdp": "HSDP",
    "ddp": "DDP",
    "powersgd": f"DDP, PowerSGD of rank {POWER_SGD_RANK}",
    "stage0": "zpp, stage 0",
    "world": "zpp, world",
    "node": "zpp, node",
    "rot2": "zpp, node, rot2",
    "rot1": "zpp, node, rot1",
    "local": f"zpp, {LOCAL_STEPS} local steps",
}
_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}


class Default(int):
    """A count that the user has not given."""


def add_sizes(add: Callable[..., object], in_words: str, default: int | None = None) -> None:
    text = f"one number, or one for each node, as in 4,2 (default: {in_words})"
    add("--ranks-per-node", type=count_or_counts, default=default, help=text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def count_or_counts(text: str) -> int | tuple[int, ...]:
    """One for all nodes, or one for each."""
    return tuple(map(count, text.split(","))) if "," in text else count(text)


def place(text: str) -> Place:
    try:
        return found if isinstance(found := checked_place(text or "."), Url) else Path(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def address(text: str) -> Address:
    try:
        return Address.parse("the address", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**32 - 1")
    return int(text)


def storage_format(text: str) -> str:
    from zpp_train._base.config import check_storage_format

    try:
        check_storage_format("the format", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return number


def seconds(text: str) -> float:
    from zpp_train._base.config import Config

    try:
        return float(Config(timeout=positive(text)).timeout or 0)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def rate(text: str) -> float:
    if not 1 <= (mbit := positive(text)) <= 100_000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 100000")
    return mbit


def parameter_count(text: str) -> int:
    digits, factor = text.strip().replace("_", ""), 1.0
    if digits[-1:].upper() in _SUFFIXES:
        digits, factor = digits[:-1], _SUFFIXES[digits[-1].upper()]
    try:
        if 1000 <= (number := float(digits) * factor) <= 1e15:
            return round(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a count from 1K to 1000T, such as 7B or 7e9")
