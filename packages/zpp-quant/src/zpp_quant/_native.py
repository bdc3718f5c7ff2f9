"""Calls to the CPU's kernels. For any kernel, a job is the bytes of csrc/problem.h's `Problem`."""

import functools
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from zpp_quant import _random
from zpp_quant._checks import VALUE_DTYPES
from zpp_quant._formats import FORMATS, Float, Gaussian, Integer, Table
from zpp_quant._kernel_job import KernelJob

try:
    import zpp_quant._core as _core
except ModuleNotFoundError:  # A clone on PYTHONPATH, which can still use a GPU's kernels.
    _core = None  # type: ignore[assignment]

_PROBLEM = struct.Struct("@5P4q2Q3i2h")
_FORMAT = struct.Struct("@4i2f16f16f")
_FAMILIES = (Integer, Float, Table, Gaussian)


def instruction_sets() -> list[str]:
    """The instruction sets that have kernels and that this processor supports, fastest first."""
    return _core.instruction_sets() if _core else []


def has_threads() -> bool:
    return _core.has_threads


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
    """A tensor that a kernel is about to fill."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    # A tensor of 32 MiB gets fresh pages, and faulting in small pages takes longer than the kernel.
    real = not torch.compiler.is_compiling() and type(tensor) is Tensor
    if real and _core and tensor.is_cpu and tensor.nbytes >= 32 << 20:
        _core.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def run_cpu(instruction_set: str, job: KernelJob) -> None:
    _core.run_cpu(problem(job), instruction_set, torch.get_num_threads())


def extent(job: KernelJob) -> tuple[int, int, int]:
    """The rows and columns that the kernels are given, and the logarithm of their block size."""
    scheme, columns = job.scheme, job.columns
    rows = job.values.numel() // columns
    # Shrink the block to fit a short row, and join rows of whole blocks into one. Neither changes a
    # byte, and both are faster where rows are short.
    block_shift = max(5, (min(columns, scheme.block_size) - 1).bit_length())
    if not (scheme.rotate or job.balance) and columns % (1 << block_shift) == 0:
        rows, columns = 1, rows * columns
    return rows, columns, block_shift


def problem(job: KernelJob, table: Tensor | None = None) -> bytes:
    """Pack `job` as a `Problem`. A GPU passes its own copy of the pieces' `table`."""
    scheme, stochastic = job.scheme, job.noise_seed is not None
    rows, columns, block_shift = extent(job)
    balance = 0, 0, 0, 0
    if job.balance:
        pieces, gains = job.balance.pieces, job.balance.gains
        table = pieces.table if table is None else table
        balance = table.data_ptr(), gains.data_ptr(), len(pieces.each), pieces.gain_count
    return _PROBLEM.pack(
        job.values.data_ptr(),
        job.codes.data_ptr(),
        job.scales.data_ptr(),
        *balance,
        rows,
        columns,
        _random.sign_key(scheme.seed) if scheme.rotate else 0,
        0 if job.noise_seed is None else _random.noise_key(job.noise_seed),
        job.action,
        VALUE_DTYPES.index(job.values.dtype),
        block_shift,
        scheme.rotate,
        stochastic,
    ) + _describe(scheme.format, stochastic)


@functools.cache
def _describe(name: str, stochastic: bool) -> bytes:
    format = FORMATS[name]
    top_code, mantissa_bits, smallest_normal = 0, 0, 0.0
    levels: Sequence[float] = ()
    thresholds: Sequence[float] = ()
    if isinstance(format, Float):
        top_code, mantissa_bits = format.top_code, format.mantissa_bits
        smallest_normal = 2.0**format.smallest_exponent
    elif isinstance(format, Table):
        levels = format.levels
        ascending = (*levels[1:-1], math.inf) if stochastic else format.thresholds
        thresholds = (0, ascending[7], *ascending[3::8], *ascending[1::4], *ascending[0::2])
    elif isinstance(format, Gaussian):
        levels, thresholds = format.levels, format.squared_thresholds
    return _FORMAT.pack(
        _FAMILIES.index(type(format)),
        format.bits,
        top_code,
        mantissa_bits,
        smallest_normal,
        format.top,
        *_padded(levels),
        *_padded(thresholds),
    )


def _padded(table: Sequence[float]) -> list[float]:
    return [*table, *[0.0] * (16 - len(table))]
