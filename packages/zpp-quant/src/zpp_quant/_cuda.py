"""Runs jobs on NVIDIA GPUs."""

import torch

from zpp_quant import _native
from zpp_quant._kernel_job import KernelError, KernelJob


def unavailable(device: torch.device) -> str | None:
    """Why the kernels cannot run on this GPU and what to do about it, or None if they can."""
    if torch.version.cuda and hasattr(vars(_native)["_core"], "run_cuda"):
        return None
    return "this build has no CUDA kernels. For NVIDIA GPUs, install it again with ZPP_CUDA=1"


def run_cuda(job: KernelJob) -> None:
    """Queue a job on the current stream of its tensors' device."""
    device = job.values.device
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream().cuda_stream
        try:
            vars(_native)["_core"].run_cuda(_native.problem(job), device.index, stream)
        except RuntimeError as error:
            raise KernelError(f"a kernel did not start: {error}. Update the driver") from error
