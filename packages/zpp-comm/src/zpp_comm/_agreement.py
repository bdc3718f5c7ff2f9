"""Turning a bad or mismatched call on one rank into an error on all, before any data moves."""

import hashlib
from collections.abc import Callable
from typing import TypeVar

import torch

from zpp_comm._chunks import cut
from zpp_comm._groups import Groups
from zpp_comm._messages import Encoding
from zpp_comm._route import pipeline

T = TypeVar("T")
_TEXT_BYTES = 512
_REFUSED = "was refused: "


def agreed(groups: Groups, prepare: Callable[[], tuple[T, str]], check: bool = True) -> T:
    """`prepare` checks this rank's arguments, and returns a result and the call in words."""
    if not isinstance(groups, Groups):
        raise TypeError(f"groups is a {type(groups).__name__}; it must be a zpp_comm.Groups")
    try:
        result, call = prepare()
    except (TypeError, ValueError) as error:
        if check:
            _differences(groups, f"{_REFUSED}{error}")
        raise
    if check and (texts := _differences(groups, f"called {call}")):
        for rank, text in enumerate(texts):
            if text.startswith(_REFUSED):
                raise ValueError(f"rank {rank} {text}")
        other = next((rank for rank, text in enumerate(texts) if text != texts[0]), 0)
        raise ValueError(f"rank 0 {texts[0]}, but rank {other} {texts[other]}")
    return result


def _differences(groups: Groups, text: str) -> list[str]:
    if len(set(_from_all(groups, hashlib.sha256(text.encode()).digest()[:8]))) == 1:
        return []
    texts = _from_all(groups, text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES))
    return [each.decode(errors="replace").rstrip() for each in texts]


def _from_all(groups: Groups, data: bytes) -> list[bytes]:
    route, row = groups._route(), torch.tensor(list(data), dtype=torch.uint8, device=groups.device)
    rows = row.new_empty(route.size, len(data))
    chunks = cut([(0, len(data))], torch.uint8, Encoding(), route.chunk_elements, pad=False)
    pipeline(route.gather(chunk, rows, row) for chunk in chunks)
    return [bytes(each) for each in rows.tolist()]
