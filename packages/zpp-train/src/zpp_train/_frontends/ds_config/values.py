"""Parsers of config values. Each raises a ValueError whose text is what it expected."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

Parser = Callable[[Any], Any]


def flag(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return text in ("true", "1")


def number(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    raise ValueError("a number of at least 0")


def whole(least: int, most: float = math.inf) -> Parser:
    def parse(value: Any) -> int:
        with contextlib.suppress(ValueError):
            if (found := number(value)).is_integer() and least <= found <= most:
                return int(found)
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"a whole number {limits}")

    return parse


def pair(value: Any) -> tuple[float, ...]:
    with contextlib.suppress(ValueError):
        if isinstance(value, list | tuple) and len(value) == 2:
            return tuple(map(number, value))
    raise ValueError("a list of two numbers of at least 0")


def per_group(value: Any) -> float | tuple[float, ...]:
    try:
        return tuple(map(number, value)) if isinstance(value, list | tuple) else number(value)
    except ValueError:
        raise ValueError("a number of at least 0, or a list with one for each group") from None


def flag_or_size(value: Any) -> bool | int:
    for parse in (whole(2), flag):
        with contextlib.suppress(ValueError):
            return parse(value)
    raise ValueError("true, false or a whole number")


def name(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a name in quotes")
    return value.strip().lower()


def text(value: Any) -> str:
    if not isinstance(value, str | int | float | os.PathLike):
        raise ValueError("a text in quotes")
    return str(value)


def one_of(names: Iterable[str]) -> Parser:
    spellings = {each.lower(): each for each in names}

    def parse(value: Any) -> str:
        if (text := str(value).strip().lower()) not in spellings:
            raise ValueError(f"one of {', '.join(spellings.values())}")
        return spellings[text]

    return parse
