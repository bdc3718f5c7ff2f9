"""The message that moves one piece of a node's copy towards its masters.

Note [Differences]
A quantized message holds the difference between the masters and the copy, not the weights. Every
node, the owner too, adds the same decoded difference, so the copies stay bit-identical. What
rounding lost remains in the difference, and is sent with the next step. The masters are first
rounded to the copy's dtype, because the copy could never take in the rest.

Note [Large weights]
The `rot` formats spread each value over its block, and cannot write a zero. So each row has a gain,
which is 0 for a row that has not moved, and so keeps noise out of it. Columns have no gains:
rounding error is sent again in the next step, and with both kinds of gain it can grow without
bound.

A large weight in bf16 moves in jumps far larger than its neighbours' steps. So in each *segment* of
`SEGMENT_ELEMENTS` values, the largest difference is sent exact, beside the rotated ones. The jumps
of other large weights are held back for a later step, unless the weight has fallen two units in the
last place behind its master.
"""

import torch
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._messages import Balanced, Encoding, Pieces
from zpp_core._gains import SEGMENT_ELEMENTS

# A weight counts as large above this multiple of the mean magnitude in its piece.
_LARGE = 8
_TILE_COLUMNS = 32


class Differences:
    """Writes and applies the difference of `size` elements, in a format that does not rotate."""

    def __init__(self, encoding: Encoding, size: int, allocate: Allocate) -> None:
        self._encoding, self._size, self._allocate = encoding, size, allocate
        # Pad to whole blocks: a rotation would skip a short last group, whose error could then
        # grow.
        self._padded = size + -size % encoding.block_size
        self.message_bytes = encoding.message_bytes(self._padded, torch.float32)

    def write(self, message: Tensor, masters: Tensor, copy: Tensor, stream: int) -> None:
        copy = copy.to(message.device)
        difference = self._filled(masters, self._padded, copy.dtype)
        difference[: self._size].sub_(copy)
        self._encode(message, difference, copy, stream)

    def add(self, message: Tensor, copy: Tensor, stream: int) -> None:
        if self._padded == self._size and copy.device == message.device:
            self._decode(message, copy, stream)
        else:
            self._decode(message, values := self._filled(copy, self._padded, copy.dtype), stream)
            copy.copy_(values[: self._size])

    def _encode(self, message: Tensor, difference: Tensor, copy: Tensor, stream: int) -> None:
        self._encoding.write(message, difference, torch.float32)

    def _decode(self, message: Tensor, values: Tensor, stream: int) -> None:
        self._encoding.read(message, values, torch.float32, add=True)

    def _filled(self, values: Tensor, size: int, dtype: torch.dtype) -> Tensor:
        """A copy of `values` on the messages' device, padded with zeros to `size`."""
        result = self._allocate((size,), dtype)
        result[: len(values)].copy_(values)
        if size > len(values):
            result[len(values) :].zero_()
        return result


class RotatedDifferences(Differences):
    """Rotated differences of `size` elements from `offset` in a matrix. See Note [Large weights].

    A message has the index of each segment's largest difference as an int16, then those differences
    in bf16, and then all other differences, rotated and quantized.
    """

    def __init__(
        self, encoding: Encoding, size: int, allocate: Allocate, columns: int, offset: int
    ) -> None:
        super().__init__(encoding, size, allocate)
        self._wire = Balanced(encoding, Pieces([(0, size, columns, offset)], by_columns=False))
        self._segments = -(-size // SEGMENT_ELEMENTS)
        rest = self._wire.message_bytes(self._padded)
        self.message_bytes = 4 * self._segments + rest + rest % 2

    def _encode(self, message: Tensor, difference: Tensor, copy: Tensor, stream: int) -> None:
        places, exact, rest = self._parts(message)
        values = self._filled(difference, self._segments * SEGMENT_ELEMENTS, torch.float32)
        segments, steps = values.view(-1, SEGMENT_ELEMENTS), values.abs()
        largest = _largest_in_segments(steps)
        places.copy_(largest[:, 0])
        exact.copy_(segments.gather(1, largest)[:, 0])
        segments.scatter_(1, largest, 0)
        # Hold back the difference of a weight whose magnitude exceeds its limit: that weight is
        # large, and under two units in the last place behind. Float masks are faster than bools.
        sizes = self._filled(copy, self._size, torch.float32).abs_()
        limits = steps[: self._size].mul_(0.5 / torch.finfo(copy.dtype).eps)
        torch.maximum(limits, _LARGE * sizes.mean(), out=limits)
        values[: self._size].mul_(sizes.le_(limits))
        self._wire.for_stream(stream).write(rest, values[: self._padded])

    def _decode(self, message: Tensor, values: Tensor, stream: int) -> None:
        places, exact, rest = self._parts(message)
        self._wire.for_stream(stream).read(rest, values, add=True)
        starts = torch.arange(0, self._size, SEGMENT_ELEMENTS, device=values.device)
        values.index_add_(0, starts.add_(places), exact.to(values.dtype))

    def _parts(self, message: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        middle, end = 2 * self._segments, 4 * self._segments
        places, exact = message[:middle].view(torch.int16), message[middle:end].view(torch.bfloat16)
        return places, exact, message[end:]


def _largest_in_segments(sizes: Tensor) -> Tensor:
    """The index of each segment's maximum, as a column. A plain `argmax` is three times slower."""
    tiles = sizes.view(-1, SEGMENT_ELEMENTS // _TILE_COLUMNS, _TILE_COLUMNS)
    column = tiles.amax(dim=1, keepdim=True).argmax(dim=2, keepdim=True)
    row = tiles.gather(2, column.expand(-1, tiles.shape[1], 1)).argmax(dim=1)
    return column[:, 0].add_(row, alpha=_TILE_COLUMNS)
