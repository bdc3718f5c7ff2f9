"""Turning one rank's bad input, or a difference between ranks, into the same error on all."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def from_all_ranks(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


@contextmanager
def agreement(group: dist.ProcessGroup | None = None) -> Iterator[dict[str, object]]:
    """Run checks on every rank, and compare the facts that they put in the yielded dict.

    The body must not communicate, because a rank may leave it early. A `group` has all ranks.
    """
    facts: dict[str, object] = {}
    error = None
    try:
        yield facts
    except Exception as raised:
        error = raised
    texts = {name: repr(value) for name, value in facts.items()}
    digest = hashlib.sha256(repr(texts).encode()).hexdigest()
    kind = next((kind for kind in (TypeError, OSError) if isinstance(error, kind)), ValueError)
    problem = None if error is None else (kind, str(error) or repr(error))
    problems, digests = zip(*from_all_ranks((problem, digest), group), strict=True)
    if error is not None and len(set(problems)) == 1:
        raise error
    for rank, found in enumerate(problems):
        if found is not None:
            raise found[0](f"rank {rank}: {found[1]}") from error
    if len(set(digests)) > 1:
        raise ValueError(_first_difference(from_all_ranks(texts, group)))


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
