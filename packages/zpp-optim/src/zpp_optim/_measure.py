"""All that a step must know about its gradients, from one collective and one read by the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zpp_optim import _fused
from zpp_optim._interruptions import Damage, Interruptions
from zpp_optim._parallel import ModelParallel
from zpp_optim._transport import Transport


@dataclass(frozen=True)
class Measurement:
    """The same on all ranks. `norm` is unscaled, and inf if any gradient is not finite."""

    norm: float
    zeros: int
    has_gradients: bool
    is_misscaled: bool

    @property
    def is_usable(self) -> bool:
        return self.has_gradients and self.norm < math.inf


def measure(
    gradients: Sequence[Tensor | None],
    parameters: Sequence[Tensor],
    transport: Transport,
    parallel: ModelParallel,
    interruptions: Interruptions,
    *,
    scale: float,
    is_misscaled: bool,
    count_zeros: bool,
) -> Measurement:
    present = [gradient for gradient in gradients if gradient is not None]
    owners = [p for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None]
    device = (present or transport.masters)[0].device
    mine = torch.zeros(4, dtype=torch.float64, device=device)
    mine[0] = parallel.sum_of_squares(present, owners, device)
    if count_zeros:
        mine[1] = _fused.count_zeros(parallel.separate(present, owners)[0], device)
    mine[2].fill_(len(present))
    mine[3].fill_(is_misscaled)
    with interruptions.risking(Damage.NONE, sends=True):
        squares, zeros, tensors, misscaled_ranks = transport.sum(mine).tolist()
    norm = math.sqrt(squares) / scale if math.isfinite(squares) else math.inf
    return Measurement(norm, int(zeros), tensors > 0, misscaled_ranks > 0)
