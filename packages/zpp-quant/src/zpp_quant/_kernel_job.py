"""One piece of work for a back end."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from zpp_quant import _reference
from zpp_quant._scheme import Scheme


class Action(IntEnum):
    """Numbered as in csrc/problem.h."""

    ENCODE = 0
    DECODE = 1
    ADD = 2


@dataclass(frozen=True)
class KernelJob:
    """Checked, contiguous tensors that are not empty. A `noise_seed` makes rounding stochastic."""

    action: Action
    scheme: Scheme
    values: Tensor
    codes: Tensor
    scales: Tensor
    noise_seed: int | None = None

    @property
    def columns(self) -> int:
        return self.values.shape[-1] if self.values.ndim else 1

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.codes, self.scales) if self.action is Action.ENCODE else (self.values,)

    def copy_to(self, device: torch.device) -> "KernelJob":
        values, codes, scales = (
            tensor.to(device, copy=True) for tensor in (self.values, self.codes, self.scales)
        )
        return KernelJob(self.action, self.scheme, values, codes, scales, self.noise_seed)


def run_reference(job: KernelJob) -> None:
    values = job.values.detach().view(-1, job.columns)
    codes, scales = job.codes.view(len(values), -1), job.scales.detach().view(len(values), -1)
    if job.action is Action.ENCODE:
        new_codes, new_scales = _reference.encode(job.scheme, values, job.noise_seed)
        codes.copy_(new_codes)
        scales.copy_(new_scales)
    else:
        decoded = _reference.decode(job.scheme, codes, scales, job.columns)
        values.copy_(values.float() + decoded if job.action is Action.ADD else decoded)
