"""Which of the kernels in csrc/cuda do a job, and with how many threads."""

import functools
from typing import NamedTuple

from zpp_quant import _native
from zpp_quant._formats import FORMATS
from zpp_quant._kernel_job import Action, KernelJob

_THREADS, _WARP_THREADS = 256, 32
_ENCODING_SHIFT, _DECODING_SHIFT = 4, 3  # A thread has 1 << shift elements.
# Enough thread blocks to keep the largest GPU busy. In a larger job, each loops over more work.
_MAX_GRID = 1 << 14


class Launch(NamedTuple):
    """A kernel's name in C++, the number of thread blocks, and the threads in each."""

    kernel: str
    grid: int
    threads: int


def launches(job: KernelJob) -> list[Launch]:
    if job.balance and job.action is Action.MEASURE:
        return _measuring(job.balance.pieces.gain_count)
    is_encoding = job.action is Action.ENCODE
    rows, columns, block_shift = _native.extent(job)
    team_shift = block_shift - (_ENCODING_SHIFT if is_encoding else _DECODING_SHIFT)
    threads = max(_THREADS, 1 << team_shift)
    teams = rows * -(-columns >> block_shift)
    is_plain = (  # See Note [Plain].
        rows == 1
        and columns % (1 << block_shift) == 0
        and not (job.scheme.rotate or job.balance or job.noise_seed is not None)
        and (job.values.data_ptr() | job.codes.data_ptr()) % 16 == 0
    )
    kernel = _kernel(job.scheme.format, is_encoding, is_plain)
    return [Launch(kernel, _grid(teams, threads >> team_shift), threads)]


@functools.cache
def _kernel(name: str, is_encoding: bool, is_plain: bool) -> str:
    format = FORMATS[name]
    codec = f"zpp::cuda::{type(format).__name__}<{format.bits}>"
    return f"zpp::cuda::{'encode' if is_encoding else 'decode'}<{codec}, {str(is_plain).lower()}>"


def _measuring(gains: int) -> list[Launch]:
    if not gains:
        return []
    by_rows, by_columns = _grid(gains, _THREADS // _WARP_THREADS), _grid(gains, _WARP_THREADS)
    return [
        Launch("zpp::cuda::measure_rows<false>", by_rows, _THREADS),
        Launch("zpp::cuda::measure_columns<>", by_columns, _THREADS),
        Launch("zpp::cuda::measure_rows<true>", by_rows, _THREADS),
    ]


def _grid(items: int, items_per_turn: int) -> int:
    return min(-(-items // items_per_turn), _MAX_GRID)
