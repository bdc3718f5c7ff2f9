"""Room for messages. zpp-quant's wires say how their values are written."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zpp_comm._buffers import Allocate
from zpp_comm._spans import aligned
from zpp_quant._balanced import Balanced as Balanced
from zpp_quant._balanced import block_bytes as block_bytes
from zpp_quant._balanced import unbiased as unbiased
from zpp_quant._pieces import Pieces as Pieces
from zpp_quant._pieces import matrix_columns as matrix_columns
from zpp_quant._wire import Encoding as Encoding
from zpp_quant._wire import Wire as Wire


@dataclass(frozen=True)
class WithExactTail:
    """A `Wire` that writes `head_size` values with `head`, and the next `tail_size` exact.

    Any further values are padding, and are not sent.
    """

    head: Wire
    head_size: int
    tail_size: int

    def for_stream(self, stream: int) -> "WithExactTail":
        return WithExactTail(self.head.for_stream(stream), self.head_size, self.tail_size)

    def message_bytes(self, size: int, dtype: torch.dtype) -> int:
        return self.head.message_bytes(self.head_size, dtype) + self.tail_size * dtype.itemsize

    def write(self, message: Tensor, values: Tensor, dtype: torch.dtype) -> None:
        (head, tail), (first, second, _) = self._split(message, values, dtype)
        self.head.write(head, first, dtype)
        tail.copy_(second.to(dtype).view(torch.uint8))

    def read(self, message: Tensor, out: Tensor, dtype: torch.dtype, *, add: bool = False) -> None:
        (head, tail), (first, second, _) = self._split(message, out, dtype)
        self.head.read(head, first, dtype, add=add)
        (second.add_ if add else second.copy_)(tail.clone().view(dtype))  # The clone is aligned.

    def _split(
        self, message: Tensor, values: Tensor, dtype: torch.dtype
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        tail_bytes, sizes = self.tail_size * dtype.itemsize, (self.head_size, self.tail_size)
        return (
            message.split_with_sizes((message.numel() - tail_bytes, tail_bytes)),
            values.split_with_sizes((*sizes, values.numel() - sum(sizes))),
        )


def new_messages(nbytes: Sequence[int], allocate: Allocate) -> Sequence[Tensor]:
    """Allocate a message of each size in `nbytes`, as aligned parts of one buffer."""
    sizes = [size for count in nbytes for size in (count, aligned(count) - count)]
    return allocate((sum(sizes),), torch.uint8).split_with_sizes(sizes)[::2]


def always_rotates(name: str, format: str, block_size: int = 128) -> bool:
    """Whether `format` always rotates. An unknown format raises, naming the setting `name`."""
    if format == "exact":
        return False
    encoding = Encoding(format, block_size)
    encoding.check(name)
    return encoding.rotates
