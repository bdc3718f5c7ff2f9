"""Turns a bad or mismatched call on one rank into an error on all, before any data moves.

Left alone, gloo returns partial data or ends the process when sizes differ, and NCCL hangs.
"""

import hashlib
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_TEXT_BYTES = 512
_REFUSED = "was refused: "


def agreed(group: dist.ProcessGroup, prepare: Callable[[], tuple[T, str]], check: bool) -> T:
    """`prepare` checks this rank's arguments. It returns a result, and the call in words."""
    if not check or group.size() == 1:
        return prepare()[0]
    try:
        result, description = prepare()
    except (TypeError, ValueError) as error:
        _compare(group, f"{_REFUSED}{error}")
        raise
    descriptions = _compare(group, f"called {description}")
    if descriptions:
        refused = [rank for rank, text in enumerate(descriptions) if text.startswith(_REFUSED)]
        other = next(rank for rank, text in enumerate(descriptions) if text != descriptions[0])
        calls = (f"rank {rank} {descriptions[rank]}" for rank in refused[:1] or (0, other))
        raise ValueError(f"the ranks of the group do not agree: {', and '.join(calls)}")
    return result


def device_types(group: dist.ProcessGroup) -> list[str]:
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def _compare(group: dist.ProcessGroup, text: str) -> list[str]:
    """Every rank's text, or nothing if they are all the same."""
    data = text.encode()[:_TEXT_BYTES]
    if len(set(_gather(group, hashlib.blake2b(data, digest_size=8).digest()))) == 1:
        return []
    texts = _gather(group, data.ljust(_TEXT_BYTES))
    return [each.decode(errors="replace").rstrip() for each in texts]


def _gather(group: dist.ProcessGroup, data: bytes) -> list[bytes]:
    types = device_types(group)
    device = "cpu" if "cpu" in types else group.bound_device_id or types[0]
    mine = torch.tensor(list(data), dtype=torch.uint8, device=device)
    rows = mine.new_empty(group.size(), len(data))
    dist.all_gather(list(rows), mine, group=group)
    return list(map(bytes, rows.tolist()))
