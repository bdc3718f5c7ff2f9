"""Hands a job to the fastest back end for its device."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch.autograd.graph import increment_version

from zpp_quant import _core, _native
from zpp_quant._kernel_job import KernelJob, run_reference
from zpp_quant._self_check import check_kernels

CPU_BACKEND = _core.instruction_sets()[0]


def run(job: KernelJob) -> None:
    _backend(job.values.device, job.scheme.format, CPU_BACKEND)(job)
    # Autograd cannot see a write through a pointer, and must know that saved values changed.
    increment_version(job.outputs)


@functools.cache
def _backend(device: torch.device, format: str, cpu_backend: str) -> Callable[[KernelJob], None]:
    kernels: Callable[[KernelJob], None]
    if device.type == "cpu":
        if cpu_backend == "reference":
            return run_reference
        if not _core.has_threads:
            warnings.warn("zpp-quant was built without OpenMP, so it uses one thread", stacklevel=1)
        kernels = functools.partial(_native.run_cpu, cpu_backend)
    elif device.type == "cuda" and torch.version.cuda and hasattr(_core, "run_cuda"):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"use {format} on {device} once before capturing a CUDA graph")
        kernels = _native.run_cuda
    else:
        warnings.warn(
            f"this build of zpp-quant has no kernels for {device.type}, so it uses plain PyTorch "
            "operations, which are much slower. For NVIDIA GPUs, install it again with ZPP_CUDA=1",
            stacklevel=1,
        )
        return run_reference
    check_kernels(kernels, device, format)
    return kernels
