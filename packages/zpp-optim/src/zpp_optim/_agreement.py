"""Raising on every rank of a group when one has bad input, or when their settings differ."""

import json
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

Facts = dict[str, object]


@contextmanager
def agreement(
    optimizer: object,
    group: dist.ProcessGroup | None,
    model_groups: Sequence[dist.ProcessGroup] = (),
) -> Iterator[tuple[Facts, Facts]]:
    """The body checks without communicating, and notes what must be equal over `group`, and what
    must be equal over all groups. An error passes through each in turn, and so reaches every rank.
    """
    in_group: Facts = {}
    everywhere: Facts = {}
    gpu = _gpu_of(optimizer)
    with ExitStack() as stack:
        for each in model_groups:
            stack.enter_context(_compared(each, gpu, everywhere))
        if group is not None:
            stack.enter_context(_compared(group, gpu, ChainMap(in_group, everywhere)))
        yield in_group, everywhere


@contextmanager
def _compared(group: dist.ProcessGroup, gpu: str, facts: Mapping[str, object]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _from_all(group, gpu, f"{type(error).__name__}: {error}")
        raise
    reports = _from_all(group, gpu, {name: repr(value) for name, value in facts.items()})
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


def _gpu_of(optimizer: object) -> str:
    """A script need not have made its GPU the current one. `optimizer` is not checked yet."""
    tensors = (p for group in getattr(optimizer, "param_groups", ()) for p in group["params"])
    return next((str(tensor.device) for tensor in tensors if tensor.is_cuda), "cuda")


def _from_all(group: dist.ProcessGroup, gpu: str, value: object) -> list[Any]:
    """As JSON, because torch's exchange of objects needs numpy."""
    device = "cpu" if "gloo" in dist.get_backend_config(group) else gpu
    text = json.dumps(value).encode()
    longest = torch.tensor(len(text), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    mine = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
    rows = mine.new_empty(group.size(), len(mine))
    dist.all_gather(list(rows), mine, group)
    return [json.loads(bytes(row.tolist())) for row in rows]
