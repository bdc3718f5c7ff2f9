"""Accelerate's own `GradScaler`, for fp16 autocast over fp32 weights.

The scaler would look for gradients in the optimizer's groups, where zpp has none. So each gradient
is unscaled on its way into `.grad`, and the scaler only learns whether the step has overflowed.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge


class LossScale:
    def __init__(self, scaler: Any, parameters: Iterable[Tensor], device: torch.device) -> None:
        self._scaler, one = scaler, torch.ones((), device=device)

        def unscaled(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
            return tuple(each if each is None else each / scaler.scale(one) for each in gradients)

        # Hook the AccumulateGrad nodes, since a tensor's hook would also run in autograd.grad. The
        # nodes are kept, because their hooks end with them.
        self._nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        for node in self._nodes:
            node.register_prehook(unscaled)
        self._probe = torch.zeros((), device=device, requires_grad=True)
        self._optimizer = torch.optim.SGD([self._probe], lr=0)

    def update(self, *, has_overflowed: bool) -> None:
        self._probe.grad = torch.full_like(self._probe, math.inf if has_overflowed else 0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
