"""Raising on every rank of a group when one has bad input, or when their settings differ."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


@contextmanager
def agreement(group: dist.ProcessGroup | None) -> Iterator[dict[str, object]]:
    """The body checks, without communicating, and notes what must be equal in the yielded dict."""
    facts: dict[str, object] = {}
    try:
        yield facts
    except Exception as error:
        if group is not None:
            _from_all(group, f"{type(error).__name__}: {error}")
        raise
    if group is None:
        return
    reports = _from_all(group, {name: repr(value) for name, value in facts.items()})
    by_rank = dict(zip(dist.get_process_group_ranks(group), reports, strict=True))
    for rank, report in by_rank.items():
        if isinstance(report, str):
            raise ValueError(f"rank {rank} raised {report}")
    (first, expected), *others = by_rank.items()
    for rank, report in others:
        for name in expected | report:
            if expected.get(name) != report.get(name):
                raise ValueError(
                    f"{name} is {expected.get(name, 'absent')} on rank {first} but "
                    f"{report.get(name, 'absent')} on rank {rank}; it must be the same on all"
                )


def _from_all(group: dist.ProcessGroup, value: object) -> list[Any]:
    """As JSON, because torch's exchange of objects needs numpy."""
    device = "cpu" if "gloo" in dist.get_backend_config(group) else "cuda"
    text = json.dumps(value).encode()
    longest = torch.tensor(len(text), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    mine = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
    rows = mine.new_empty(group.size(), len(mine))
    dist.all_gather(list(rows), mine, group)
    return [json.loads(bytes(row.tolist())) for row in rows]
