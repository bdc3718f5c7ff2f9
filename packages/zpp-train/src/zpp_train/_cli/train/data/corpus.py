"""Tokens to train on: which windows come next, and their tensors."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zpp_train._cli.train.data.cache import Entry
from zpp_train._cli.train.data.packing import HELD_OUT_SHARE, Piece

# The target of a token that carries no loss, as torch's cross-entropy has it.
IGNORED = -100
_POSITION_VERSION = 1
_SHUFFLE_ROUNDS = 6


class Window(NamedTuple):
    """One row of a batch."""

    pieces: Sequence[Piece]

    @property
    def tokens(self) -> int:
        return sum(piece.length for piece in self.pieces)

    @property
    def counted(self) -> int:
        """The tokens that carry loss. There is at least one."""
        return sum(piece.counted for piece in self.pieces)


@dataclass(frozen=True)
class Batch:
    """A row for each window, padded at its end. `positions` start from 0 in each piece."""

    windows: Sequence[Window]
    inputs: Tensor
    targets: Tensor
    positions: Tensor

    def __len__(self) -> int:
        return len(self.windows)

    @property
    def counted(self) -> int:
        return sum(window.counted for window in self.windows)

    def to(self, device: torch.device) -> "Batch":
        names = "inputs", "targets", "positions"
        return replace(self, **{name: getattr(self, name).to(device) for name in names})

    def joined(self) -> Tensor:
        """Each row of a `ByteCorpus` with the byte after it, as the small GPT takes them."""
        return torch.cat([self.inputs, self.targets[:, -1:]], dim=1)


class Corpus(ABC):
    """Every rank takes the same windows, so one position holds for a job of any shape.

    Attributes:
        notes: lines for the user, about what became of the data.
    """

    def __init__(
        self,
        tokens: NDArray[Any],
        counted: NDArray[np.bool_] | None,
        context: int,
        checksum: str,
        notes: Sequence[str],
    ) -> None:
        self._tokens, self._counted, self._checksum = tokens, counted, checksum
        self.context, self.notes = context, list(notes)

    def __len__(self) -> int:
        return len(self._tokens)

    def checksum(self) -> str:
        """The checksum of all tokens. It must not change between releases: checkpoints hold it."""
        return self._checksum

    def batch(self, windows: Sequence[Window]) -> Batch:
        inputs = np.zeros((len(windows), self.context), np.int64)
        targets, positions = np.full_like(inputs, IGNORED), np.empty_like(inputs)
        for row, window in enumerate(windows):
            at = 0
            for start, length, _ in window.pieces:
                inputs[row, at : at + length] = self._tokens[start : start + length]
                following = slice(start + 1, start + length + 1)
                counted = True if self._counted is None else self._counted[following]
                np.copyto(targets[row, at : at + length], self._tokens[following], where=counted)
                # The padding continues the last piece's positions, which is safe under causal
                # attention.
                positions[row, at:] = np.arange(self.context - at)
                at += length
        return Batch(windows, *map(torch.from_numpy, (inputs, targets, positions)))

    @abstractmethod
    def take(self, count: int) -> list[Window]:
        """The next windows to train on."""

    @abstractmethod
    def held_out(self, at_most: int) -> list[Window]:
        """Windows that do not overlap, spread over the held-out data."""

    @abstractmethod
    def reorder(self, seed: int) -> None:
        """Start again, in another order."""

    @abstractmethod
    def position(self) -> object:
        """The place in the data, which a checkpoint keeps for `seek`."""

    @abstractmethod
    def seek(self, position: Any) -> None: ...


class ByteCorpus(Corpus):
    """For the small GPT. A window starts anywhere in the first nine tenths of the bytes."""

    def __init__(
        self, data: NDArray[np.uint8], context: int, seed: int, checksum: str, notes: Sequence[str]
    ) -> None:
        super().__init__(data, None, context, checksum, notes)
        self._cut = len(data) - len(data) // HELD_OUT_SHARE
        self._generator = torch.Generator().manual_seed(seed)

    def take(self, count: int) -> list[Window]:
        starts = torch.randint(self._cut - self.context, (count,), generator=self._generator)
        return self._windows(starts.tolist())

    def held_out(self, at_most: int) -> list[Window]:
        starts = range(self._cut, len(self) - self.context, self.context)
        return self._windows(_spread(starts, at_most))

    def reorder(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def position(self) -> Tensor:
        return self._generator.get_state()

    def seek(self, position: Tensor) -> None:
        self._generator.set_state(position)

    def _windows(self, starts: Sequence[int]) -> list[Window]:
        return [Window([Piece(start, self.context, self.context)]) for start in starts]


class PackedCorpus(Corpus):
    """Each pass over the data takes every window once, in an order of its own."""

    def __init__(
        self, tokens: Entry, windows: Entry, context: int, seed: int, notes: Sequence[str]
    ) -> None:
        ids, counted = tokens.array("tokens.bin", "<i4"), tokens.array("counted.bin", np.bool_)
        super().__init__(ids, counted, context, tokens.facts["checksum"], notes)
        self._pieces = windows.array("pieces.bin", "<i8").reshape(-1, len(Piece._fields))
        self._starts = windows.array("windows.bin", "<i8")
        self._training: int = windows.facts["training windows"]
        self._packing: str = windows.facts["checksum"]
        self._seed, self._taken = seed, 0

    def take(self, count: int) -> list[Window]:
        turns = [divmod(self._taken + at, self._training) for at in range(count)]
        self._taken += count
        return [
            self._window(shuffled(at, self._training, f"{self._seed} {epoch}"))
            for epoch, at in turns
        ]

    def held_out(self, at_most: int) -> list[Window]:
        indices = range(self._training, len(self._starts) - 1)
        return [self._window(index) for index in _spread(indices, at_most)]

    def reorder(self, seed: int) -> None:
        self._seed, self._taken = seed, 0

    def position(self) -> dict[str, object]:
        order = {"seed": self._seed, "windows": self._packing}
        return {"version": _POSITION_VERSION, "taken": self._taken, **order}

    def seek(self, position: Tensor | dict[str, Any]) -> None:
        if isinstance(position, Tensor):  # Release 8f0e0be saved a random generator's state here.
            self.notes.append(
                "The checkpoint's run drew windows at random, with the loss on every token. "
                "From here on, each sample comes once in a pass, with the loss on its answers"
            )
            return
        if position["version"] != _POSITION_VERSION:
            raise ValueError("the checkpoint's place in the data is from a newer zpp; upgrade zpp")
        if position["windows"] != self._packing:
            raise ValueError(
                "the data has the tokens of the saved run, but other samples, answers or splits; "
                "repeat that run's data, or give another --output"
            )
        self._seed, self._taken = position["seed"], position["taken"]

    def _window(self, index: int) -> Window:
        first, stop = self._starts[index : index + 2]
        return Window([Piece(*each) for each in self._pieces[first:stop].tolist()])


def shuffled(index: int, count: int, key: str) -> int:
    """Where a random permutation of range(count) takes `index`, without a table of all.

    A Feistel network permutes the numbers below a power of four. It is applied until the result is
    below `count`.
    """
    bits = -(-count.bit_length() // 2)
    while True:
        high, low = divmod(index, 1 << bits)
        for turn in range(_SHUFFLE_ROUNDS):
            noise = hashlib.blake2b(f"{key} {turn} {low}".encode(), digest_size=8).digest()
            high, low = low, high ^ int.from_bytes(noise) % (1 << bits)
        if (index := high << bits | low) < count:
            return index


def _spread(values: range, at_most: int) -> range:
    return values[:: -(-len(values) // at_most)]
