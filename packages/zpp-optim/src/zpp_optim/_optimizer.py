"""One step: reduce, measure, clip, update, publish."""

import logging
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_optim._elementwise import check_optimizer
from zpp_optim._inner import InnerOptimizer
from zpp_optim._torch_internals import multiply, norms_in_float64
from zpp_optim._transport import LocalTransport, Transport

_logger = logging.getLogger("zpp")


class MixedPrecisionOptimizer(torch.optim.Optimizer):
    """Runs an elementwise `optimizer` on fp32 masters, of which `transport` may shard the ranges.

    The two optimizers share their parameter groups, whose `"params"` become the masters.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        max_grad_norm: float | None = None,
        transport: Transport | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm is {max_grad_norm!r}; it must be positive, or None")
        check_optimizer(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._transport = LocalTransport(parameters) if transport is None else transport
        self._masters = list(self._transport.masters)
        if len(self._masters) != len(parameters):
            raise ValueError(
                f"the transport has {len(self._masters)} masters for {len(parameters)} parameters"
            )
        self._inner = InnerOptimizer(optimizer, self._masters)
        self._max_grad_norm = max_grad_norm
        self._grad_norm: float | None = None
        # Optimizer.__init__ would build groups of its own; this sets up the rest of the base class.
        self.__setstate__(
            {key: getattr(optimizer, key) for key in ("defaults", "state", "param_groups")}
        )

    @property
    def grad_norm(self) -> float | None:
        """The last step's global norm before clipping: None at first, inf after a skipped step."""
        return self._grad_norm

    @property
    def step_applied(self) -> bool:
        return self._grad_norm is not None and math.isfinite(self._grad_norm)

    @property
    def loss_scale(self) -> float:
        """Always 1, because bf16 and fp32 need no scaling."""
        return 1.0

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of `loss` to this step's."""
        self._transport.backward(loss)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, unless a gradient is not finite. Either way, clear the gradients."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            pairs = [
                (master, gradient)
                for master, gradient in zip(self._masters, self._transport.reduce(), strict=True)
                if gradient is not None and gradient.numel()
            ]
            gradients = [gradient for _, gradient in pairs]
            norm = math.sqrt(self._transport.sum(_sum_of_squares(gradients)))
            self._grad_norm = norm if math.isfinite(norm) else math.inf
            if self.step_applied:
                self._clip(gradients, norm)
                self._update(pairs)
            elif not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
                _logger.warning("zpp skipped a step because a gradient was not finite")
            self._transport.clear()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            raise ValueError("set_to_none=False is not supported: zpp keeps no gradient in .grad")
        self._transport.clear()

    def _clip(self, gradients: list[Tensor], norm: float) -> None:
        if self._max_grad_norm is not None and gradients:
            # The same small constant as torch.nn.utils.clip_grad_norm_.
            factor = self._max_grad_norm / (norm + 1e-6)
            if factor < 1:
                multiply(gradients, factor)

    def _update(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        for master, gradient in pairs:
            master.grad = gradient
        self._inner.step()
        for master, _ in pairs:
            master.grad = None
        self._transport.publish()

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise NotImplementedError("add all parameter groups before handing the optimizer to zpp")

    # The inherited pair would appear to work, but lose the masters and other ranks' state.
    def state_dict(self) -> NoReturn:
        raise NotImplementedError("zpp cannot save optimizer state yet")

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise NotImplementedError("zpp cannot load optimizer state yet")


def _sum_of_squares(gradients: list[Tensor]) -> Tensor:
    """In float64, where no finite fp32 gradient overflows."""
    if not gradients:
        return torch.zeros((), dtype=torch.float64)
    device = gradients[0].device
    return torch.stack([norm.to(device) for norm in norms_in_float64(gradients)]).square().sum()
