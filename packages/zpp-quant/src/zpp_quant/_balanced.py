"""Messages of matrices, in which the error of each row and column follows its own scale.

Note [Balance]
Adam divides each element by its own size, but a block is rounded against its largest. So each value
is first divided by a gain for its row and one for its column, and the receiver multiplies them
back. A row or column of zeros has the gain 0, and arrives as zeros.

A row's gain is first its largest size. A column's is the mean of its nonzero sizes over those, so
that a loud row has no more say than others. The row's is then its largest size over the columns'
gains. More such rounds, or means of logarithms, would fit a loud line better. But where half of a
matrix is nearly zero, they make the error many times as large as the values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
        seed = stream_seed(self.encoding.seed or 0, stream)
        return Balanced(replace(self.encoding, seed=seed), self.pieces)

    def message_bytes(self, size: int, dtype: torch.dtype = torch.float32) -> int:
        return block_bytes(self.encoding, size) + self.pieces.gain_count

    def write(self, message: Tensor, values: Tensor, dtype: torch.dtype = torch.float32) -> None:
        assert values.dtype == torch.float32
        *parts, gap = self._split(message, values.numel())
        if gap.numel():  # It is sent too, so it must not show what the memory held before.
            gap.zero_()
        is_noisy = self.encoding.rounding == "stochastic" or self._is_shifted
        self._run(Action.MEASURE, values, parts, is_noisy=False)
        self._run(Action.ENCODE, values, parts, is_noisy=is_noisy)

    def read(
        self, message: Tensor, out: Tensor, dtype: torch.dtype = torch.float32, *, add: bool = False
    ) -> None:
        self.decode(self.parts(message, out.numel()), out, add=add)

    def parts(self, messages: Tensor, size: int) -> Sequence[Tensor]:
        """The bytes of the codes, scales and gains of one message, or of each row of several."""
        return self._split(messages, size)[:-1]

    def decode(self, parts: Sequence[Tensor], out: Tensor, *, add: bool = False) -> None:
        """From contiguous parts. `out` may also be bf16 or fp16."""
        self._run(Action.ADD if add else Action.DECODE, out, parts, is_noisy=self._is_shifted)

    def _split(self, messages: Tensor, size: int) -> Sequence[Tensor]:
        codes, blocks = self.encoding.code_bytes(size), block_bytes(self.encoding, size)
        sizes = codes, blocks - codes, self.pieces.gain_count
        return messages.split_with_sizes((*sizes, messages.shape[-1] - sum(sizes)), -1)

    @property
    def _is_shifted(self) -> bool:
        encoding = self.encoding
        is_integer = isinstance(FORMATS[encoding.format], Integer)
        return is_integer and encoding.rounding == "nearest" and encoding.seed is not None

    def _run(
        self, action: Action, values: Tensor, parts: Sequence[Tensor], *, is_noisy: bool
    ) -> None:
        if not values.numel():
            return
        encoding, (codes, scales, gains), (*leading, size) = self.encoding, parts, values.shape
        # The kernels follow bare addresses.
        assert self.pieces.stop <= size == size - size % encoding.block_size
        assert sum(map(Tensor.numel, parts)) == math.prod(leading) * self.message_bytes(size)
        assert all(t.is_contiguous() and t.device == values.device for t in (values, *parts))
        seed, rotates = encoding.seed or 0, encoding.rotates
        scheme = Scheme(encoding.format, encoding.block_size, rotates, seed if rotates else 0)
        rest = scales.view(_SCALE_DTYPE), seed if is_noisy else None, Balance(self.pieces, gains)
        _backends.run(KernelJob(action, scheme, values, codes, *rest))


def unbiased(format: str, block_size: int = 128) -> Encoding:
    """The options with which a `Balanced` message of this format has the mean of its values."""
    needs_noise = not isinstance(FORMATS[format], Integer | Gaussian)
    return Encoding(format, block_size, True, "stochastic" if needs_noise else "nearest", 0)


def block_bytes(encoding: Encoding, size: int) -> int:
    """Of the codes and scales of `size` balanced values."""
    return encoding.code_bytes(size) + size // encoding.block_size * _SCALE_DTYPE.itemsize
