"""Turning one rank's bad input, or a difference between ranks, into the same error on all."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def from_all_ranks(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def agreement() -> Iterator[dict[str, object]]:
    """Run checks on every rank, and compare the facts that they put in the yielded dict.

    The body must not communicate, because a rank may leave it early.
    """
    facts: dict[str, object] = {}
    error = None
    try:
        yield facts
    except Exception as raised:
        error = raised
    texts = {name: repr(value) for name, value in facts.items()}
    digest = hashlib.sha256(repr(texts).encode()).hexdigest()
    problem = None if error is None else (isinstance(error, TypeError), str(error) or repr(error))
    problems, digests = zip(*from_all_ranks((problem, digest)), strict=True)
    if error is not None and len(set(problems)) == 1:
        raise error
    for rank, found in enumerate(problems):
        if found is not None:
            is_type_error, message = found
            raise (TypeError if is_type_error else ValueError)(f"rank {rank}: {message}") from error
    if len(set(digests)) > 1:
        raise ValueError(_first_difference(from_all_ranks(texts)))


def _first_difference(ranks: list[dict[str, str]]) -> str:
    for rank, facts in enumerate(ranks):
        for name in ranks[0] | facts:
            ours, theirs = ranks[0].get(name, "absent"), facts.get(name, "absent")
            if ours != theirs:
                return (
                    f"the ranks disagree: {name} is {ours} on rank 0 but {theirs} on rank {rank}; "
                    f"it must be the same on all"
                )
    return "the ranks disagree: their models register the same parameters in different orders"
