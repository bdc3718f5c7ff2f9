"""Hands a job to the fastest back end for its device."""

import functools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.autograd.graph import increment_version

from zpp_quant import _cuda, _native
from zpp_quant._kernel_job import KernelError, KernelJob, run_reference
from zpp_quant._self_check import check_kernels

CPU_BACKEND = (*_native.instruction_sets(), "reference")[0]


@dataclass(frozen=True)
class _Backend:
    """A way to run jobs. `drawback`, if any, says why it is slow and what to do about that."""

    run: Callable[[KernelJob], None]
    drawback: str | None = None


def run(job: KernelJob) -> None:
    backend = _backend(job.values.device, job.scheme.format, CPU_BACKEND)
    if backend.drawback:
        _warn_once(backend.drawback)
    backend.run(job)
    # Autograd cannot see a write through a pointer, and must know that saved values changed.
    increment_version(job.outputs)


def describe(device: torch.device, formats: Iterable[str]) -> tuple[bool, str]:
    """Whether native kernels will run all of `formats`, and a line that says what runs and why.

    This compiles, loads and checks the kernels, so that no later job waits for that. It leaves the
    warning about a slow back end to the first job. The format "exact" needs no kernel.
    """
    names = sorted(set(formats) - {"exact"})
    if not names:
        return True, "none are needed, since nothing is quantized"
    if device == torch.device("cuda"):
        device = torch.device("cuda", torch.cuda.current_device())
    try:
        backends = [_backend(device, name, CPU_BACKEND) for name in names]
    except KernelError as error:
        return False, str(error)
    notes = list(dict.fromkeys(each.drawback for each in backends if each.drawback))
    if any(each.run is run_reference for each in backends):
        return False, "; ".join(notes) or "the reference, in plain PyTorch"
    kind = CPU_BACKEND if device.type == "cpu" else "CUDA"
    return True, "; ".join([f"{kind} kernels for {', '.join(names)} match the reference", *notes])


@functools.cache
def _backend(device: torch.device, format: str, cpu_backend: str) -> _Backend:
    if device.type == "cpu":
        return _cpu_backend(device, format, cpu_backend)
    if device.type == "cuda":
        return _cuda_backend(device, format)
    return _fallback(device, "it has kernels only for CPUs and NVIDIA GPUs")


def _cpu_backend(device: torch.device, format: str, name: str) -> _Backend:
    if not _native.instruction_sets():
        return _fallback(device, "its extension is not built. Install zpp-quant with pip")
    if name == "reference":
        return _Backend(run_reference)
    kernels = functools.partial(_native.run_cpu, name)
    check_kernels(kernels, device, format)
    if _native.has_threads():
        return _Backend(kernels)
    return _Backend(kernels, "zpp-quant was built without OpenMP, so it uses one thread")


def _cuda_backend(device: torch.device, format: str) -> _Backend:
    def kernels(job: KernelJob) -> None:
        _cuda.run_cuda(job)  # Looked up for each job, since a simulated GPU replaces it.

    if torch.version.cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"use {format} on {device} once before capturing a CUDA graph")
    if cause := _cuda.unavailable(device):
        return _fallback(device, cause)
    try:
        check_kernels(kernels, device, format)
    except KernelError as error:
        return _fallback(device, str(error))
    return _Backend(kernels)


def _fallback(device: torch.device, cause: str) -> _Backend:
    effect = f"zpp-quant uses plain PyTorch operations on {device.type}, which are much slower"
    return _Backend(run_reference, f"{effect}: {cause}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
