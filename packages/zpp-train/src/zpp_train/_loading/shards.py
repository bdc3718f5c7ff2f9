"""This rank's part of every tensor, collected before the model changes."""

import ctypes
import sys
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from zpp_comm import Groups, NodeExchange
from zpp_quant import QuantizedTensor, quantize
from zpp_train._loading.loader import Pieces


class Shards:
    """A `Sink`. Each shard has as many rows as rank 0's, filled up with zeros, as FSDP2 wants.

    `sharded` are the parameters to shard over `groups.node`. `formats` names those to keep as
    codes, and `index` has the place in `exchange` of those that are trained. Shards are kept on
    `home`.
    """

    def __init__(
        self,
        sharded: Collection[Tensor],
        formats: Mapping[Tensor, str],
        index: Mapping[Tensor, int],
        exchange: NodeExchange,
        groups: Groups,
        dtype: torch.dtype,
        home: torch.device,
    ) -> None:
        self._home = home
        self._sharded, self._formats, self._index = sharded, formats, index
        self._exchange, self._groups, self._dtype = exchange, groups, dtype
        self.padded: dict[Tensor, Tensor | QuantizedTensor] = {}
        self.wholes: dict[Tensor, Tensor] = {}

    def rows(self, tensor: Tensor) -> range | None:
        return self._rows(tensor) if tensor in self._sharded else None

    def add_whole(self, tensor: Tensor, values: Tensor) -> None:
        self.wholes[tensor] = values

    def add_rows(self, tensor: Tensor, pieces: Pieces) -> None:
        self._fill(tensor, pieces)
        _return_free_memory()

    def _fill(self, tensor: Tensor, pieces: Pieces) -> None:
        rows, device = self._rows(tensor), self._home
        shape = (self._room(tensor), *tensor.shape[1:])
        places = ((slice(at - rows.start, at - rows.start + len(p)), p) for at, p in pieces)
        if (format := self._formats.get(tensor)) is not None:
            self.padded[tensor] = codes = zero_codes(shape, format, device)
            for place, piece in places:
                # From the source's own precision, so that nothing is rounded twice.
                values = piece.float() if piece.dtype == torch.float64 else piece
                quantize(values.to(device), format, out=codes[place])
            return
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        self.padded[tensor] = padded = torch.zeros(shape, dtype=dtype, device=device)
        index, shard = self._index.get(tensor), padded[: len(rows)]
        values = shard if index is None else shard.float()  # Masters start before the cast.
        for place, piece in places:
            values[place] = piece
        if index is not None:
            self._exchange.track(index, shard.copy_(values), values)

    def release(self, tensor: Tensor) -> None:
        """Keep its shape but not its memory, since the optimizer still holds it."""
        if tensor in self._sharded and not tensor.is_meta:
            tensor.grad, tensor.data = None, tensor.new_empty(()).expand(tensor.shape)

    def _room(self, tensor: Tensor) -> int:
        return -(-len(tensor) // self._groups.topology.ranks_per_node)

    def _rows(self, tensor: Tensor) -> range:
        start = self._room(tensor) * self._groups.topology.local_rank
        return range(len(tensor))[start : start + self._room(tensor)]


def _return_free_memory() -> None:
    """glibc would keep the holes that pieces leave between shards, which can outgrow the shards."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def zero_codes(shape: tuple[int, ...], format: str, device: torch.device) -> QuantizedTensor:
    codes = QuantizedTensor.empty(shape, format, device=device)
    codes.codes.zero_()
    codes.scales.zero_()
    return codes
