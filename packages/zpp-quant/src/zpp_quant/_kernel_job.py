"""One piece of work for a back end."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from zpp_quant import _reference, _reference_gains
from zpp_quant._pieces import Pieces
from zpp_quant._scheme import Scheme


class KernelError(RuntimeError):
    """A kernel did not compile, load or start, or it gave the wrong bytes."""


class Action(IntEnum):
    """Numbered as in csrc/problem.h."""

    ENCODE = 0
    DECODE = 1
    ADD = 2
    MEASURE = 3  # the gains of balanced values


@dataclass(frozen=True)
class Balance:
    """The `pieces` that every row of a job's values holds, and their gains. See Note [Balance]."""

    pieces: Pieces
    gains: Tensor


@dataclass(frozen=True)
class KernelJob:
    """Checked, contiguous tensors that are not empty. A `noise_seed` makes rounding stochastic.

    With a `balance`, rows are whole blocks, the scales are bf16, and decoding with a `noise_seed`
    takes that noise out again. Only one row of fp32 values can be measured.
    """

    action: Action
    scheme: Scheme
    values: Tensor
    codes: Tensor
    scales: Tensor
    noise_seed: int | None = None
    balance: Balance | None = None

    @property
    def columns(self) -> int:
        return self.values.shape[-1] if self.values.ndim else 1

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        if self.balance and self.action is Action.MEASURE:
            return (self.balance.gains,)
        return (self.codes, self.scales) if self.action is Action.ENCODE else (self.values,)

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "KernelJob":
        values, codes, scales = map(change, (self.values, self.codes, self.scales))
        balance = self.balance and Balance(self.balance.pieces, change(self.balance.gains))
        return replace(self, values=values, codes=codes, scales=scales, balance=balance)

    def copy_to(self, device: torch.device) -> "KernelJob":
        return self.with_tensors(lambda tensor: tensor.to(device, copy=True))


def run_reference(job: KernelJob) -> None:
    values, balance = job.values.detach().view(-1, job.columns), job.balance
    codes, scales = job.codes.view(len(values), -1), job.scales.detach().view(len(values), -1)
    if balance and job.action is Action.MEASURE:
        balance.gains.copy_(_reference_gains.measure(balance.pieces, values[0]))
        return
    gains = None
    if balance:
        rows = balance.gains.view(len(values), balance.pieces.gain_count)
        gains = torch.stack([_reference_gains.spread(balance.pieces, r, job.columns) for r in rows])
    if job.action is Action.ENCODE:
        new_codes, new_scales = _reference.encode(job.scheme, values, job.noise_seed, gains)
        codes.copy_(new_codes)
        scales.copy_(new_scales)
    else:
        noise_seed = job.noise_seed if balance else None
        decoded = _reference.decode(job.scheme, codes, scales, job.columns, noise_seed, gains)
        values.copy_(values.float() + decoded if job.action is Action.ADD else decoded)
