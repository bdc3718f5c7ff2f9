"""Runs jobs on NVIDIA GPUs. Each kernel is compiled and loaded when it is first needed.

Only `unavailable` and `run_cuda` lead to NVRTC or the driver, so a simulated GPU can replace them.
"""

import functools
import os
import weakref
from ctypes import c_void_p

import torch
from torch import Tensor

from zpp_quant import _native, _torch_internals
from zpp_quant._cuda_driver import Driver
from zpp_quant._cuda_launches import launches
from zpp_quant._kernel_job import KernelError, KernelJob
from zpp_quant._nvrtc import Nvrtc, Target
from zpp_quant._pieces import Pieces


def unavailable(device: torch.device) -> str | None:
    """Why the kernels cannot run on this GPU and what to do about it, or None if they can."""
    if os.environ.get("ZPP_CUDA") == "0":
        return "ZPP_CUDA is 0, which turns the CUDA kernels off. Unset it"
    try:
        _gpu(device.index)
    except KernelError as error:
        return str(error)
    return None


def run_cuda(job: KernelJob) -> None:
    """Queue a job on the current stream of its tensors' GPU."""
    index = job.values.get_device()
    gpu, stream = _gpu(index), _torch_internals.current_raw_stream(index)
    table = gpu.table(job.balance.pieces, job.values.device, stream) if job.balance else None
    problem = _native.problem(job, table)
    for kernel, grid, threads in launches(job):
        gpu.driver.launch(gpu.function(kernel), grid, threads, stream, problem)


class _Gpu:
    """One GPU's loaded kernels and tables. Threads that race here only do the same work twice."""

    def __init__(self, index: int) -> None:
        if not torch.version.cuda:
            raise KernelError("the kernels need an NVIDIA GPU and a torch that is built for CUDA")
        self._compiler = _compiler(int(torch.version.cuda.split(".")[0]))
        self.driver = Driver(index)
        self._target = self._compiler.target(self.driver.architecture)
        # Machine code runs on any driver of its major version, but PTX on none older than itself.
        needed = self._compiler.version if self._target.is_ptx else (self._compiler.version[0], 0)
        if self.driver.version < needed:
            raise KernelError(
                "NVIDIA's driver supports CUDA {}.{}, and the kernels need {}.{}. Update the "
                "driver, or install torch for an older CUDA".format(*self.driver.version, *needed)
            )
        self._functions: dict[str, c_void_p] = {}
        self._tables = weakref.WeakKeyDictionary[Pieces, tuple[Tensor, dict[int, Tensor]]]()

    def function(self, kernel: str) -> c_void_p:
        if kernel not in self._functions:
            compiled = _compiled(self._compiler, kernel, self._target)
            self._functions[kernel] = self.driver.load(*compiled)
        return self._functions[kernel]

    def table(self, pieces: Pieces, device: torch.device, stream: int) -> Tensor:
        """The pieces on the GPU, for kernels on the current stream.

        The table is copied from pinned memory, because a copy from other memory makes the host
        wait. Each stream has a copy of its own, so none reads it before it is there or after it is
        reused.
        """
        pinned, by_stream = self._tables.get(pieces) or (None, {})
        if (table := by_stream.get(stream)) is None:
            with torch.cuda.device(device):
                if pinned is None:
                    self._tables[pieces] = (pinned := pieces.table.pin_memory()), by_stream
                table = pinned.to(device, non_blocking=True)
                if not torch.cuda.is_current_stream_capturing():  # A graph only records the copy.
                    by_stream[stream] = table
        return table


_gpu = functools.cache(_Gpu)
_compiler = functools.cache(Nvrtc)


@functools.cache
def _compiled(compiler: Nvrtc, kernel: str, target: Target) -> tuple[bytes, bytes]:
    return compiler.compile(kernel, target)
