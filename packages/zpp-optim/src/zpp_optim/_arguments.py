"""Checks of plain settings. Each returns the value that it has checked."""

import math


def check_positive(name: str, value: object, *, finite: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} is {value!r}; it must be a positive number")
    if finite and value == math.inf:
        raise ValueError(f"{name} is inf; it must be finite")
    return float(value)


def check_count(name: str, value: object, *, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} is {value!r}; it must be a whole number of at least {least}")
    return value


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {value!r}; it must be True or False")
    return value
