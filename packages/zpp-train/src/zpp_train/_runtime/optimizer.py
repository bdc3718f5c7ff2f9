"""The optimizer that `prepare` returns."""

from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from zpp_core import Traffic
from zpp_optim import MixedPrecisionOptimizer
from zpp_train._base.config import Config, check_count, new_loss_scaler
from zpp_train._job import leaving
from zpp_train._job.cores import share_under_torchrun
from zpp_train._runtime.interface import Prepared
from zpp_train._runtime.runtime import Runtime

# Without a loss scale, the loops that zpp runs itself give up after so many skips in a row.
MOST_SKIPPED = 10


class PreparedOptimizer(MixedPrecisionOptimizer):
    def __init__(self, optimizer: Optimizer, config: Config, runtime: Runtime) -> None:
        super().__init__(
            optimizer,
            max_grad_norm=config.max_grad_norm,
            loss_scaler=new_loss_scaler(config),
            count_zero_gradients=config.count_zero_gradients,
            transport=runtime,
        )
        self._runtime, self._interruptions = runtime, runtime.interruptions
        self._group_numbers = [n for n, g in enumerate(self.param_groups) for _ in g["params"]]
        # For the whole process, since the host also adds up gradients during backward.
        if config.offload_optimizer and torch.get_num_threads() == 1:
            torch.set_num_threads(share_under_torchrun() or 1)

    @property
    def _prepared(self) -> Prepared:
        return self._runtime

    @property
    def traffic(self) -> Traffic:
        """The bytes that left this node in the last step, and the time that this rank waited."""
        return self._runtime.layout.traffic

    @property
    def accumulation_steps(self) -> int | None:
        """As in `Config`. It can be set between steps."""
        return self._runtime.accumulation_steps

    @accumulation_steps.setter
    def accumulation_steps(self, count: int | None) -> None:
        check_count("accumulation_steps", count)
        if count != self.accumulation_steps and self._runtime.has_gradients():
            raise RuntimeError(
                "this step has gradients already; change accumulation_steps after step()"
            )
        self._runtime.accumulation_steps = count

    def _step_once(self) -> None:
        with leaving.in_step() if self._runtime.groups.everyone is None else nullcontext():
            super()._step_once()

    def weight_norm(self) -> float:
        self._runtime.wait_for_forwards()
        return super().weight_norm()

    # The inherited pair would appear to work, but lose the nodes' copy of the weights.
    def state_dict(self) -> NoReturn:
        raise NotImplementedError("save a prepared optimizer with zpp_train.save")

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise NotImplementedError("load a prepared optimizer with zpp_train.load")

    def _set_own_state(self, state: dict[str, Any]) -> None:
        self._discard_gradients()
        super().load_state_dict(state)
        self._runtime.set_applied_steps(state["applied_steps"])


def checked_pair(model: object, optimizer: object) -> PreparedOptimizer:
    if not isinstance(optimizer, PreparedOptimizer) or optimizer._runtime.model is not model:
        raise TypeError("model and optimizer must be the pair that prepare() returned, unwrapped")
    return optimizer
