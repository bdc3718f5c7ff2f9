"""This rank's part of every tensor, collected before the model changes."""

import ctypes
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from zpp_quant._frozen_choice import Choice
from zpp_train._loading.loader import Pieces
from zpp_train._loading.meta_parameters import Coded
from zpp_train._loading.pages import page_out_if_borrowed


@dataclass(frozen=True)
class Share:
    """This rank keeps part `place` of `count`. Tensors are cut along dimension 0, as in FSDP2."""

    place: int
    count: int

    def room(self, tensor: Tensor) -> int:
        """The rows of the largest part, to which the others are padded."""
        return -(-len(tensor) // self.count)

    def rows(self, tensor: Tensor) -> range:
        start = self.room(tensor) * self.place
        return range(len(tensor))[start : start + self.room(tensor)]


class Shards:
    """A `Sink` that keeps `share` of each of `parameters` on `home`, padded with zeros.

    `choices` names those to keep as codes. For the others, `on_loaded` gets the parameter, this
    rank's rows in `dtype`, and the same rows before that cast.
    """

    def __init__(
        self,
        parameters: Collection[Tensor],
        choices: Mapping[Tensor, Choice],
        share: Share,
        dtype: torch.dtype,
        home: torch.device,
        on_loaded: Callable[[Tensor, Tensor, Tensor], None],
    ) -> None:
        self._parameters, self._choices, self._share = parameters, choices, share
        self._dtype, self._home, self._on_loaded = dtype, home, on_loaded
        self.padded: dict[Tensor, Tensor | Coded] = {}
        self.wholes: dict[Tensor, Tensor] = {}

    def rows(self, tensor: Tensor) -> range | None:
        return self._share.rows(tensor) if tensor in self._parameters else None

    def add_whole(self, tensor: Tensor, values: Tensor) -> None:
        self.wholes[tensor] = values

    def sampled_rows(self, tensor: Tensor) -> range:
        return self._choices[tensor].storage.sampled_rows if tensor in self._choices else range(0)

    def add_rows(self, tensor: Tensor, pieces: Pieces, sample: Iterator[Tensor]) -> None:
        self._fill(tensor, pieces, sample)
        return_free_memory()

    def _fill(self, tensor: Tensor, pieces: Pieces, sample: Iterator[Tensor]) -> None:
        rows, device = self._share.rows(tensor), self._home
        shape = (self._share.room(tensor), *tensor.shape[1:])
        places = ((slice(at - rows.start, at - rows.start + len(p)), p) for at, p in pieces)
        if (choice := self._choices.get(tensor)) is not None:
            storage = choice.storage
            energies = storage.energies((part.to(device) for part in sample), device)
            return_free_memory()  # The sample's pieces have left gaps in the heap.
            self.padded[tensor] = coded = Coded(choice, storage.zeros(device, shape[0]))
            for place, piece in places:
                # From the source's own precision, so that nothing is rounded twice.
                out = (part[place] for part in coded.parts)
                storage.encode(piece.to(device), rows.start + place.start, energies, *out)
                return_free_memory()
            return
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        self.padded[tensor] = padded = torch.zeros(shape, dtype=dtype, device=device)
        shard = padded[: len(rows)]
        values = shard.float() if tensor.requires_grad else shard
        for place, piece in places:
            values[place] = piece
        self._on_loaded(tensor, shard.copy_(values), values)

    def release(self, tensor: Tensor) -> None:
        if tensor in self._parameters and not tensor.is_meta:
            page_out_if_borrowed(tensor)
            free_values(tensor)


def free_values(parameter: Tensor) -> None:
    """Free a parameter's memory but keep its shape, since the optimizer still refers to it."""
    parameter.grad, parameter.data = None, parameter.new_empty(()).expand(parameter.shape)


def return_free_memory() -> None:
    """Return freed memory to the system. glibc would keep gaps that can outgrow the shards."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
