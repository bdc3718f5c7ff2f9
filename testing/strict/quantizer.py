"""zpp-quant's CPU kernels in place of its CUDA kernels, which give the same bytes."""

import torch

from zpp_quant import _backends, _cuda, _native
from zpp_quant._kernel_job import KernelJob, run_reference


def install() -> None:
    _cuda._gpu, _cuda.run_cuda = lambda index: None, _run


def _run(job: KernelJob) -> None:
    tensors = [job.values, job.codes, job.scales, *([job.balance.gains] if job.balance else [])]
    writes = [any(tensor is output for output in job.outputs) for tensor in tensors]
    aliases = iter(torch.ops.strict.use(tensors, writes, f"zpp-quant's {job.action.name}"))
    on_host = job.with_tensors(lambda _: next(aliases))
    if _native.instruction_sets():
        _native.run_cpu(_backends.CPU_BACKEND, on_host)
    else:
        run_reference(on_host)
