"""Messages of matrices, in which the error of each row and column follows its own scale.

Note [Balance]
Adam divides each element by its own size, but a block is rounded against its largest. So each value
is first divided by a gain for its row and one for its column, and the receiver multiplies them
back. A row or column of zeros has the gain 0, and arrives as zeros.

The gains are found in three passes. Each row first gets its largest magnitude. Each column then
gets the mean of its nonzero magnitudes divided by the rows' gains, so that a row of large values
has no more say than others. Last, each row gets its largest magnitude divided by the columns'
gains. More passes, or means of logarithms, would fit a large row or column better. But where half
of a matrix is nearly zero, they make the error many times as large as the values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zpp_quant import _backends
from zpp_quant._formats import FORMATS, Gaussian, Integer
from zpp_quant._kernel_job import Action, Balance, KernelJob
from zpp_quant._pieces import Pieces
from zpp_quant._scheme import Scheme
from zpp_quant._wire import Encoding, stream_seed

_SCALE_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Balanced:
    """A `Wire` for whole blocks of fp32 values, which hold `pieces`. The `dtype` plays no part.

    A message is codes, a bf16 scale for each block, the gains, and zeros in any room after that.
    With nearest rounding and a seed, integer formats round on a grid that is shifted at random for
    each value, and the receiver shifts it back. That removes their bias, and adds no error.
    """

    encoding: Encoding
    pieces: Pieces

    def for_stream(self, stream: int) -> "Balanced":
        encoding = self.encoding
        return Balanced(encoding.with_seed(stream_seed(encoding.seed or 0, stream)), self.pieces)

    def message_bytes(self, size: int, dtype: torch.dtype = torch.float32) -> int:
        return block_bytes(self.encoding, size) + self.pieces.gain_count

    def write(self, message: Tensor, values: Tensor, dtype: torch.dtype = torch.float32) -> None:
        assert values.dtype == torch.float32
        *parts, gap = self._split(message, values.numel())
        if gap.numel():  # The gap is sent too, so it must not show what the memory held before.
            gap.zero_()
        is_noisy = self.encoding.rounding == "stochastic" or self._is_shifted
        self._run(values, parts, (Action.MEASURE, False), (Action.ENCODE, is_noisy))

    def read(
        self, message: Tensor, out: Tensor, dtype: torch.dtype = torch.float32, *, add: bool = False
    ) -> None:
        self.decode(self.parts(message, out.numel()), out, add=add)

    def parts(self, messages: Tensor, size: int) -> Sequence[Tensor]:
        """The bytes of the codes, scales and gains of one message, or of each row of several."""
        return self._split(messages, size)[:-1]

    def decode(self, parts: Sequence[Tensor], out: Tensor, *, add: bool = False) -> None:
        """Decode contiguous `parts` into `out`, which may be fp32, bf16 or fp16."""
        self._run(out, parts, (Action.ADD if add else Action.DECODE, self._is_shifted))

    def _split(self, messages: Tensor, size: int) -> Sequence[Tensor]:
        codes, blocks = self.encoding.code_bytes(size), block_bytes(self.encoding, size)
        sizes = codes, blocks - codes, self.pieces.gain_count
        return messages.split_with_sizes((*sizes, messages.shape[-1] - sum(sizes)), -1)

    @property
    def _is_shifted(self) -> bool:
        encoding = self.encoding
        is_integer = isinstance(FORMATS[encoding.format], Integer)
        return is_integer and encoding.rounding == "nearest" and encoding.seed is not None

    @cached_property
    def _scheme(self) -> Scheme:
        encoding, rotates = self.encoding, self.encoding.rotates
        seed = encoding.seed or 0 if rotates else 0
        return Scheme(encoding.format, encoding.block_size, rotates, seed)

    def _run(self, values: Tensor, parts: Sequence[Tensor], *actions: tuple[Action, bool]) -> None:
        """Run `actions` in order. Each comes with a flag for whether it uses rounding noise."""
        if not (count := values.numel()):
            return
        (codes, scales, gains), size, device = parts, values.shape[-1], values.device
        # The kernels get raw pointers, and check no bounds.
        assert self.pieces.stop <= size == size - size % self.encoding.block_size
        assert sum(map(Tensor.numel, parts)) == count // size * self.message_bytes(size)
        assert all(t.is_contiguous() and t.device == device for t in (values, *parts))
        tensors, balance = (values, codes, scales.view(_SCALE_DTYPE)), Balance(self.pieces, gains)
        for action, is_noisy in actions:
            seed = self.encoding.seed or 0 if is_noisy else None
            _backends.run(KernelJob(action, self._scheme, *tensors, seed, balance))


def unbiased(format: str, block_size: int = 128) -> Encoding:
    """The options with which a `Balanced` message of this format is right on average."""
    needs_noise = not isinstance(FORMATS[format], Integer | Gaussian)
    return Encoding(format, block_size, True, "stochastic" if needs_noise else "nearest", 0)


def block_bytes(encoding: Encoding, size: int) -> int:
    """The bytes of the codes and scales of `size` balanced values, without their gains."""
    return encoding.code_bytes(size) + size // encoding.block_size * _SCALE_DTYPE.itemsize
