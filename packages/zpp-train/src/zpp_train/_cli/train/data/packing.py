"""Cutting samples into pieces that fit the context, and packing those into windows."""

import hashlib
import itertools
import struct
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zpp_train._cli.train.data.cache import Entry, Facts
from zpp_train._cli.train.data.patience import stop_if_needless

HELD_OUT_SHARE = 10
# Only so many pieces that follow each other are packed together, which bounds the memory.
_GROUP = 1024
INDEX = struct.Struct("<q")
_PIECE = struct.Struct("<3q")


class Piece(NamedTuple):
    """The model gets `length` tokens from `start` on, and predicts the token after each.

    `counted` is the number of these predictions that carry loss.
    """

    start: int
    length: int
    counted: int


def write_windows(folder: Path, tokens: Entry, context: int) -> Facts:
    """Write the pieces to pieces.bin, and the boundaries of the windows in it to windows.bin."""
    if (boundary := tokens.facts["training tokens"]) < tokens.facts["tokens"]:
        training = sum(piece.start < boundary for piece in _pieces(tokens, context))
    else:
        count = sum(1 for _ in _pieces(tokens, context))
        training = max(0, count - max(1, count // HELD_OUT_SHARE))
    pieces, counts, digest = _pieces(tokens, context), [0, 0], hashlib.sha256()
    with (folder / "pieces.bin").open("wb") as file, (folder / "windows.bin").open("wb") as starts:
        starts.write(INDEX.pack(written := 0))
        for split, some in enumerate((itertools.islice(pieces, training), pieces)):
            while group := list(itertools.islice(some, _GROUP)):
                for window in packed(group, context):
                    file.write(data := b"".join(_PIECE.pack(*piece) for piece in window))
                    starts.write(INDEX.pack(written := written + len(window)))
                    digest.update(data)
                    counts[split] += 1
    sizes = (end - start for start, end in _samples(tokens))
    return {
        "training windows": counts[0],
        "held-out windows": counts[1],
        "long samples": sum(size > context + 1 for size in sizes),
        "checksum": digest.hexdigest()[:12],
    }


def packed(pieces: Iterable[Piece], context: int) -> list[list[Piece]]:
    """From the longest down, each piece goes into the fullest window that has room for it."""
    windows: list[list[Piece]] = []
    rooms: list[tuple[int, int]] = []  # Each window's free tokens and its index, sorted.
    for piece in sorted(pieces, key=lambda piece: -piece.length):
        if (at := bisect_left(rooms, (piece.length, 0))) < len(rooms):
            room, index = rooms.pop(at)
        else:
            room, index = context, len(windows)
            windows.append([])
        windows[index].append(piece)
        if room > piece.length:
            insort(rooms, (room - piece.length, index))
    return windows


def _pieces(tokens: Entry, context: int) -> Iterator[Piece]:
    """A long sample is cut from its end, so that its last answer sees as much as fits."""
    with (tokens.folder / "counted.bin").open("rb") as file:
        for start, end in _samples(tokens):
            file.seek(start + 1)
            while (left := end - 1 - start) > 0:
                stop_if_needless()
                counted = file.read(size := left % context or context).rstrip(b"\0")
                if counted:
                    yield Piece(start, len(counted), counted.count(1))
                start += size


def _samples(tokens: Entry) -> Iterator[tuple[int, int]]:
    with (tokens.folder / "samples.bin").open("rb") as file:
        blocks = iter(lambda: file.read(_GROUP * INDEX.size), b"")
        ends = (end for block in blocks for end in np.frombuffer(block, "<i8").tolist())
        yield from itertools.pairwise(itertools.chain([0], ends))
