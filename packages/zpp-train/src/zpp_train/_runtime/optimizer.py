"""The optimizer that `prepare` returns."""

import functools
import logging
import math
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from zpp_core import Topology, Traffic
from zpp_optim import MixedPrecisionOptimizer
from zpp_optim._arguments import check_positive
from zpp_optim._interruptions import Damage
from zpp_optim._measure import Measurement
from zpp_train._base.config import Config, check_count, new_loss_scaler
from zpp_train._base.torch_internals import uncompiled
from zpp_train._job import leaving
from zpp_train._job.cores import share_under_torchrun
from zpp_train._runtime.interface import Prepared
from zpp_train._runtime.runtime import Runtime

# Without a loss scale, the loops that zpp runs itself give up after so many skips in a row.
MOST_SKIPPED = 10


@dataclass
class _Clipped:
    """What `clip_grad_norm_` has found, and leaves for the step to apply."""

    gradients: Sequence[Tensor | None]
    found: Measurement
    limit: float = math.inf


class PreparedOptimizer(MixedPrecisionOptimizer):
    """What `prepare` returns: a `zpp_optim.MixedPrecisionOptimizer` with these differences."""

    def __init__(self, optimizer: Optimizer, config: Config, runtime: Runtime) -> None:
        super().__init__(
            optimizer,
            max_grad_norm=config.max_grad_norm,
            loss_scaler=new_loss_scaler(config),
            count_zero_gradients=config.count_zero_gradients,
            transport=runtime,
        )
        self._runtime, self._interruptions = runtime, runtime.interruptions
        self._clipped: _Clipped | None = None
        self._accumulation = runtime.accumulation
        self._accumulation.discard = weakref.WeakMethod(self._discard_gradients)
        self._group_numbers = [n for n, g in enumerate(self.param_groups) for _ in g["params"]]
        if runtime.outer is not None:
            self._skipped.say = functools.partial(_warn_for_node, runtime.groups.topology)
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
    def steps(self) -> int:
        """The job's steps so far. With local steps all count, and otherwise the applied ones.

        With a coordinator, it jumps ahead when this node joins a job that is further on.
        """
        outer = self._runtime.outer
        return self._applied_steps if outer is None else outer.steps

    @property
    def accumulation_steps(self) -> int | None:
        """As in `Config`. Changing it while a step has gradients raises a RuntimeError."""
        return self._accumulation.steps

    @accumulation_steps.setter
    def accumulation_steps(self, count: int | None) -> None:
        check_count("accumulation_steps", count)
        self._accumulation.follow_reset()
        if count != self.accumulation_steps and self._runtime.has_gradients():
            raise RuntimeError(
                "this step has gradients already; change accumulation_steps after step()"
            )
        self._accumulation.steps = count

    def backward(
        self, loss: Tensor, *, retain_graph: bool = False, scaled_gradient: Tensor | None = None
    ) -> None:
        """As `zpp_optim.MixedPrecisionOptimizer.backward`. Each call is one accumulation step."""
        self._accumulation.follow_reset()
        super().backward(loss, retain_graph=retain_graph, scaled_gradient=scaled_gradient)

    def _check_shardable(self, optimizer: Optimizer) -> None:
        """Nothing to do: `prepare` has checked, and keeps a master whole where that is needed."""

    def _adopt_edits(self) -> None:
        self._accumulation.follow_reset()

    def synchronize(self) -> None:
        """Give all nodes the same weights: with local steps, their mean once all has arrived.

        All ranks call it, between steps, before they evaluate or read the weights. It sends as much
        as one round. Without local steps, or if no step has come since, it does nothing.

        Raises:
            ValueError: with local steps, this step has gradients, or the ranks are at different
                steps.
        """
        self._runtime.synchronize()
        self._follow_skips()

    def set_batch_size(self, samples: int) -> None:
        """Weight the mean over nodes by their numbers of samples.

        All ranks call it, between steps. Each rank's loss stays the mean over its own samples.
        Until it is called, all ranks count alike.

        Args:
            samples: the number of this rank's samples in a step.

        Raises:
            ValueError: `samples` is below 1 or differs within a node, or this step has gradients.
        """
        self._runtime.set_batch_size(samples)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip this step's gradients. All ranks call it, between the last backward and `step`.

        Args:
            max_norm: the largest global norm to allow.

        Returns:
            The norm before clipping, of the mean over all ranks and without the loss scale. It is
            inf if a gradient is not finite, and `step` then skips the update. With local steps,
            each node has its own.

        Raises:
            ValueError: `max_norm` is not a positive number.
            RuntimeError: gradients came without the loss scale, or an earlier step was interrupted.
        """
        limit = check_positive("max_norm", max_norm, finite=False)
        self._interruptions.check()
        self._accumulation.follow_reset()
        if self._clipped is None:
            with self._interruptions.risking(Damage.GRADIENTS), self._in_step(), torch.no_grad():
                self._clipped = _Clipped(*self._reduce())
            self._accumulation.hold()
        norm, before = self._clipped.found.norm, self._clipped.limit
        self._clipped.limit = min(before, limit)
        norm = min(norm, before) if norm < math.inf else norm
        return torch.full((), norm, dtype=torch.float32, device=self._runtime.groups.device)

    def _reduce(self) -> tuple[Sequence[Tensor | None], Measurement]:
        if self._clipped is None:
            return super()._reduce()
        with self._interruptions.risking(Damage.NONE, sends=True):
            self._runtime.resume_step()
        return self._clipped.gradients, self._clipped.found

    def _norm_limit(self) -> float:
        return min(super()._norm_limit(), self._clipped.limit if self._clipped else math.inf)

    def _discard_gradients(self) -> None:
        super()._discard_gradients()
        clipped, self._clipped = self._clipped, None
        # Lower the loss scale, or a loop that sees an infinite norm and skips `step` by itself
        # would overflow for ever.
        if clipped is not None and clipped.found.norm == math.inf:
            self._scaler.update(True)

    def _step_once(self) -> None:
        with self._in_step():
            super()._step_once()
        self._clipped = None

    def _finish(self, *, publishes: bool) -> None:
        if (elastic := self._runtime.elastic) is not None and not self._applied_steps:
            elastic.member.tell(first_norm=self.grad_norm if self.step_applied else None)
        with self._interruptions.risking(Damage.GRADIENTS, sends=True):
            publishes = self._runtime.end_update(applied=publishes)
        super()._finish(publishes=publishes)

    def _conclude(self) -> None:
        super()._conclude()
        self._follow_skips()

    def _follow_skips(self) -> None:
        """Bring the schedulers to the step at which this node has joined the job."""
        if (elastic := self._runtime.elastic) is None or not elastic.skipped_steps:
            return
        count, elastic.skipped_steps = elastic.skipped_steps, 0
        for tied in self._schedulers * count:
            tied.follow(applied=True)
        if not self._schedulers and any("initial_lr" in group for group in self.param_groups):
            _warn_for_node(
                self._runtime.groups.topology,
                f"the scheduler is now {count} steps behind the job, because it is not tied; call "
                f"optimizer.tie_scheduler(scheduler) in the place of scheduler.step()",
            )

    def _in_step(self) -> AbstractContextManager[object]:
        return leaving.in_step() if self._runtime.groups.everyone is None else nullcontext()

    def weight_norm(self) -> float:
        """As `zpp_optim.MixedPrecisionOptimizer.weight_norm`."""
        self._runtime.wait_for_forwards()
        self._runtime.refresh_masters()
        return super().weight_norm()

    # The inherited `state_dict` and `load_state_dict` would appear to work, but would lose the
    # nodes' copy of the weights.
    def state_dict(self) -> NoReturn:
        """As `Optimizer.state_dict`, but raises NotImplementedError. Use `zpp_train.save`."""
        raise NotImplementedError("save a prepared optimizer with zpp_train.save")

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        """As `Optimizer.load_state_dict`, but raises NotImplementedError. Use `zpp_train.load`."""
        raise NotImplementedError("load a prepared optimizer with zpp_train.load")

    def _set_own_state(self, state: dict[str, Any]) -> None:
        self._discard_gradients()
        super().load_state_dict(state)
        self._runtime.set_applied_steps(state["applied_steps"])


def _warn_for_node(topology: Topology, message: str) -> None:
    if topology.local_rank == 0:
        logging.getLogger("zpp").warning("on node %d, %s", topology.node, message)


def checked_pair(model: object, optimizer: object) -> PreparedOptimizer:
    if not isinstance(optimizer, PreparedOptimizer) or optimizer._runtime.model is not uncompiled(
        model
    ):
        raise TypeError("model and optimizer must be the pair that prepare() returned, unwrapped")
    return optimizer
