"""Turns a bad or mismatched call on one rank into an error on all, before any data moves.

Left alone, gloo returns partial data or ends the process when sizes differ, and NCCL hangs.
zpp-comm uses `agreed_over` too, with its own way to gather.
"""

import hashlib
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
# It takes one row of bytes from this rank, and returns a matrix with the rows of all ranks.
GatherRows = Callable[[Tensor], Tensor]
_TEXT_BYTES = 512
_REFUSED = "was refused: "


def agreed(group: dist.ProcessGroup, prepare: Callable[[], tuple[T, str]], check: bool) -> T:
    """`agreed_over` one process group."""

    def gather(row: Tensor) -> Tensor:
        types = device_types(group)
        row = row.to("cpu" if "cpu" in types else group.bound_device_id or types[0])
        rows = row.new_empty(group.size(), len(row))
        dist.all_gather(list(rows), row, group=group)
        return rows

    return agreed_over(gather, prepare, check and group.size() > 1)


def agreed_over(gather: GatherRows, prepare: Callable[[], tuple[T, str]], check: bool) -> T:
    """`prepare` checks this rank's arguments. It returns a result, and the call in words."""
    if not check:
        return prepare()[0]
    try:
        result, call = prepare()
    except Exception as error:
        _differences(gather, f"{_REFUSED}{error}")
        raise
    if texts := _differences(gather, f"called {call}"):
        refused = [rank for rank, text in enumerate(texts) if text.startswith(_REFUSED)]
        # The texts have been cut short, so all may look alike.
        other = next((rank for rank, text in enumerate(texts) if text != texts[0]), 1)
        calls = (f"rank {rank} {texts[rank]}" for rank in refused[:1] or (0, other))
        raise ValueError(f"the ranks do not agree: {', but '.join(calls)}")
    return result


def device_types(group: dist.ProcessGroup) -> list[str]:
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def _differences(gather: GatherRows, text: str) -> list[str]:
    """Every rank's text, or nothing if they are all the same."""

    def from_all(data: bytes) -> list[bytes]:
        rows = gather(torch.tensor(list(data), dtype=torch.uint8, device="cpu"))
        return list(map(bytes, rows.tolist()))

    data = text.encode(errors="replace")
    if len(set(from_all(hashlib.sha256(data).digest()[:8]))) == 1:
        return []
    texts = from_all(data[:_TEXT_BYTES].ljust(_TEXT_BYTES))
    return [each.decode(errors="replace").rstrip() for each in texts]
