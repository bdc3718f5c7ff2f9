"""Turning one rank's bad input, or a difference between ranks, into the same error on all."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist

from zpp_optim._agreement import Facts, compared, gather_bytes

T = TypeVar("T")
_REORDERED = "their models register the same parameters in different orders"


def from_all_ranks(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """The `value` of each rank of `group`, by default the whole job, in the group's order."""
    return [pickle.loads(each) for each in gather_bytes(pickle.dumps(value), group)]


@contextmanager
def agreement(group: dist.ProcessGroup | None = None) -> Iterator[Facts]:
    """Run checks on every rank of `group`, and compare the facts that they put in the yielded dict.

    The body must not communicate, because a rank may leave it early.
    """
    facts: Facts = {}
    with compared(facts, group, if_reordered=_REORDERED):
        yield facts
