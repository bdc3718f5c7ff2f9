"""One step: reduce, measure, clip, update, publish."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from zpp_optim._agreement import optimizer_agreement
from zpp_optim._arguments import check_count, check_flag, check_positive
from zpp_optim._checks import check_parameters, check_unused, describe, has_fp16, parameters_of
from zpp_optim._inner import InnerOptimizer
from zpp_optim._interruptions import Damage, Interruptions, Refusal
from zpp_optim._local import LocalTransport
from zpp_optim._measure import Measurement, measure
from zpp_optim._parallel import ModelParallel, sharding_group
from zpp_optim._reach import check_elementwise
from zpp_optim._running import running
from zpp_optim._saved import FORMAT, check_saved, describe_layout
from zpp_optim._scalers import DynamicLossScaler, LossScaler, StaticLossScaler
from zpp_optim._schedule import TiedScheduler
from zpp_optim._sharded import ShardedTransport
from zpp_optim._skips import SkippedSteps, warn
from zpp_optim._torch_internals import foreach_copy, holds_hooks, passes_through_fp16
from zpp_optim._transport import Streaming, Transport

_OwnTransport = LocalTransport | ShardedTransport


class MixedPrecisionOptimizer(Optimizer):
    """Runs `optimizer` on fp32 masters. The two share their groups, whose "params" are the masters.

    Args:
        optimizer: a torch optimizer that has taken no step.
        max_grad_norm: the global norm to which gradients are clipped.
        loss_scaler: by default `DynamicLossScaler()` if a parameter is fp16, or else a scale of 1.
        stage: 0 keeps whole masters, alone or under DDP. 1 averages gradients over `group` and
            shards the masters and the optimizer's state. 2 also shards gradients, during backward.
        group: the data-parallel ranks of stages 1 and 2. By default `mpu`'s, or else all ranks.
        tensor_group: the ranks that hold other parts of the same layers.
        pipeline_group: the ranks that hold the model's other layers.
        mpu: a Megatron-style object that knows these groups.
        count_zero_gradients: whether each step finds `zero_gradient_count`, in one more pass.
        bucket_elements: how much is sent, converted or updated at a time.
        transport: moves gradients and weights, in the place of `stage` and the groups.

    Raises:
        TypeError: an argument or a parameter is of the wrong kind, or `optimizer` must be sharded
            and is not elementwise.
        ValueError: a setting is invalid or differs between ranks, or `optimizer` has taken a step
            or is wrapped already.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        max_grad_norm: float | None = None,
        loss_scaler: LossScaler | None = None,
        stage: int = 0,
        group: dist.ProcessGroup | None = None,
        tensor_group: dist.ProcessGroup | None = None,
        pipeline_group: dist.ProcessGroup | None = None,
        mpu: Any = None,
        count_zero_gradients: bool = False,
        bucket_elements: int = 1 << 23,
        transport: Transport | None = None,
    ) -> None:
        self._group = sharding_group(stage, group, mpu)
        self._parallel = ModelParallel.of(mpu, tensor_group, pipeline_group)
        self._parallel.check_sharding(self._group)
        model_groups = self._parallel.groups
        self._interruptions = Interruptions([self._group, *model_groups])
        with optimizer_agreement(optimizer, self._group, model_groups) as (facts, everywhere):
            check_unused(optimizer)
            self._parameters = parameters_of(optimizer.param_groups)
            if max_grad_norm is not None:
                max_grad_norm = check_positive("max_grad_norm", max_grad_norm, finite=False)
            self._max_grad_norm = max_grad_norm
            self._counts_zeros = check_flag("count_zero_gradients", count_zero_gradients)
            self._bucket_elements = check_count("bucket_elements", bucket_elements)
            self._scaler = _choose_scaler(loss_scaler, self._parameters)
            self._transport = self._choose_transport(transport, stage)
            if stage or transport is not None:
                self._check_shardable(optimizer)
            facts.update(describe(optimizer.param_groups), optimizer=type(optimizer).__name__)
            facts.update(stage=stage, bucket_elements=bucket_elements)
            everywhere.update(loss_scaler=self._scaler, max_grad_norm=max_grad_norm)
            everywhere.update(count_zero_gradients=self._counts_zeros)
        if isinstance(self._transport, _OwnTransport):
            self._transport.add(self._parameters)
        # Keep the shapes now: the owner of a custom transport may replace the parameters later.
        self._shapes = [parameter.shape for parameter in self._parameters]
        self._stream = transport if isinstance(transport, Streaming) else None
        self._inner = InnerOptimizer(optimizer, self)
        self._inner.move_onto(self._transport.masters)
        self._needs_scaler = loss_scaler is None and not has_fp16(self._parameters)
        self._looks_for_fp16 = self._needs_scaler
        self._cleared_at = running.scaled_backwards
        self._schedulers: list[TiedScheduler] = []
        self._scale_in_use: float | None = None
        self._last: Measurement | None = None
        self._applied_steps, self._skipped = 0, SkippedSteps()
        self._is_just_loaded = False
        # Optimizer.__init__ would build groups of its own; this sets up the rest of the base class.
        self.__setstate__(self._shared_with_inner())

    def _check_shardable(self, optimizer: Optimizer) -> None:
        check_elementwise(optimizer)

    def _choose_transport(self, given: Transport | None, stage: int) -> Transport:
        model_groups = self._parallel.groups
        if given is not None:
            if stage or model_groups:
                raise ValueError("a transport does its own sharding, so give no stage and no group")
            if (count := len(given.masters)) != len(self._parameters):
                raise ValueError(
                    f"the transport has {count} masters for {len(self._parameters)} parameters"
                )
            # A custom transport may send to any rank.
            self._interruptions = Interruptions([dist.group.WORLD])
            return given
        check_parameters(self._parameters, sharded=stage > 0)
        scale = self._scaler.scale if isinstance(self._scaler, StaticLossScaler) else None
        if self._group is None:
            return LocalTransport(model_groups, scale)
        return ShardedTransport(
            self._group, model_groups, stage, self._bucket_elements, scale, self._interruptions
        )

    @property
    def max_grad_norm(self) -> float | None:
        """The global norm to which gradients are clipped, or None."""
        return self._max_grad_norm

    @property
    def grad_norm(self) -> float | None:
        """The last step's global norm, unscaled and before clipping; inf after an overflow."""
        return None if self._last is None else self._last.norm

    @property
    def step_applied(self) -> bool:
        """Whether the last step updated the weights."""
        return self._last is not None and self._last.is_usable

    @property
    def loss_scale(self) -> float:
        """What `backward` multiplies the loss by. It stays the same until the step."""
        return self._scale_in_use or self._scaler.scale

    @property
    def zero_gradient_count(self) -> int | None:
        """How many elements of the last step's gradients were zero, over all ranks.

        Reading it raises a RuntimeError unless `count_zero_gradients` is set.
        """
        if not self._counts_zeros:
            raise RuntimeError("zeros are not counted; set count_zero_gradients=True")
        return None if self._last is None else self._last.zeros

    @torch.no_grad()
    def weight_norm(self) -> float:
        """Measure the weights. Every rank must call this.

        Returns:
            The global 2-norm of the masters.

        Raises:
            RuntimeError: an earlier step was interrupted, and has not been made good.
        """
        self._interruptions.check(Damage.GRADIENTS)
        self._adopt_edits()
        masters = self._transport.masters
        squares = self._parallel.sum_of_squares(masters, self._parameters, masters[0].device)
        return math.sqrt(self._transport.sum(squares.view(1)).item())

    def tie_scheduler(self, scheduler: Any) -> None:
        """Step `scheduler` after each applied step, and not after a skipped one.

        Args:
            scheduler: a learning-rate scheduler, whose `step` you then no longer call.

        Raises:
            TypeError: it is a `ReduceLROnPlateau`, which needs a metric.
            ValueError: it is not a scheduler of this optimizer.
        """
        if all(tied.scheduler is not scheduler for tied in self._schedulers):
            self._schedulers.append(TiedScheduler(scheduler, self))

    def backward(
        self, loss: Tensor, *, retain_graph: bool = False, scaled_gradient: Tensor | None = None
    ) -> None:
        """Add the gradients of `loss`, times the loss scale, to this step's.

        Args:
            loss: the loss, or a pipeline stage's output.
            retain_graph: as in `torch.Tensor.backward`.
            scaled_gradient: what the next pipeline stage sent back for that output.

        Raises:
            TypeError: `loss` is not a tensor.
            RuntimeError: an earlier step was interrupted, and has not been made good.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss is a {type(loss).__name__}; it must be a tensor")
        self._interruptions.check()
        self._scale_in_use = scale = self.loss_scale
        if scaled_gradient is None and scale != 1:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
        if self._looks_for_fp16 and passes_through_fp16(loss):
            warn(
                "backward runs partly in fp16 with no loss scale, so small gradients vanish; "
                "give loss_scaler=DynamicLossScaler(), or StaticLossScaler(1) if that is intended"
            )
        self._looks_for_fp16 = False
        with running.backward(scale):
            self._transport.backward(loss, scaled_gradient, retain_graph)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, unless a gradient is not finite. Either way, clear the gradients.

        Args:
            closure: a function that computes the loss, calls `backward` and returns the loss.

        Returns:
            The closure's loss, or None without a closure.

        Raises:
            RuntimeError: gradients came without the loss scale or overflow at the smallest one, a
                tied scheduler was stepped by hand, or an earlier step was interrupted.
        """
        self._interruptions.check()
        for tied in self._schedulers:
            tied.check()
            if self._is_just_loaded and tied.is_at_start:
                warn("the optimizer was loaded, but its scheduler starts anew; load that too")
        self._is_just_loaded = False
        is_local = isinstance(self._transport, LocalTransport)
        evaluates = closure is not None and is_local and self._inner.takes_closure()
        with torch.enable_grad():
            loss = None if closure is None or evaluates else closure()
        self._adopt_edits()
        # A local step without peers only reads `.grad` until it updates, so it can be retried.
        # Other transports consume the gradients, and peers would not repeat their collectives.
        can_repeat = is_local and not self._interruptions.has_peers
        try:
            with self._interruptions.risking(Damage.NONE if can_repeat else Damage.GRADIENTS):
                if closure is not None and evaluates:
                    loss = self._step_with(closure)
                else:
                    self._step_once()
        except BaseException:
            self._last = None
            raise
        self._conclude()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As `torch.optim.Optimizer.zero_grad`, but `set_to_none=False` raises a ValueError."""
        if not set_to_none:
            raise ValueError("set_to_none=False is not supported; call zero_grad() without it")
        self._interruptions.check(Damage.GRADIENTS)
        self._discard_gradients()
        self._interruptions.mend()

    def _discard_gradients(self) -> None:
        self._transport.clear()
        self._scale_in_use, self._cleared_at = None, running.scaled_backwards

    @torch.no_grad()
    def _step_once(self) -> None:
        """See Note [Interrupted steps]."""
        gradients, factor = self._measure()
        if self.step_applied:
            limit = self._bucket_elements
            self._inner.step(gradients, factor, limit, self._stream, self._interruptions)
        self._finish(publishes=self.step_applied)

    def _finish(self, *, publishes: bool) -> None:
        with self._interruptions.risking(Damage.GRADIENTS, sends=True):
            if publishes:
                self._transport.publish()
            self._transport.clear()
            self._applied_steps += self.step_applied

    @torch.no_grad()
    def _step_with(self, closure: Callable[[], Any]) -> Any:
        """The optimizer evaluates the closure itself, each time at the masters that it has then."""
        losses = []

        @torch.no_grad()
        def hand_over() -> None:
            gradients, factor = self._measure()
            if self.grad_norm == math.inf:
                raise _Overflow
            self._inner.set_gradients(gradients, factor)

        def evaluate() -> Any:
            with torch.no_grad():
                self._transport.publish()
            with torch.enable_grad():
                losses.append(closure())
            hand_over()
            return losses[-1]

        try:
            loss = self._inner.step_with(hand_over, evaluate)
            self._interruptions.at_stake = Damage.WEIGHTS
        except _Overflow:
            loss = losses[0] if losses else None
        finally:
            with self._interruptions.risking(Damage.WEIGHTS, sends=True):
                self._transport.publish()
        self._finish(publishes=False)
        return loss

    def _measure(self) -> tuple[Sequence[Tensor | None], float]:
        """The gradients, and the one factor that both unscales and clips them."""
        gradients, self._last = self._reduce()
        # The same small constant as torch.nn.utils.clip_grad_norm_.
        clip = min(1.0, self._norm_limit() / (self._last.norm + 1e-6))
        return gradients, clip / self.loss_scale

    def _norm_limit(self) -> float:
        return self._max_grad_norm or math.inf

    def _reduce(self) -> tuple[Sequence[Tensor | None], Measurement]:
        is_misscaled = self._may_be_misscaled() and self._transport.has_plain_gradients()
        with self._interruptions.risking(Damage.NONE, sends=True):
            gradients, scale = self._transport.reduce(), self.loss_scale
        found = measure(
            gradients,
            self._parameters,
            self._transport,
            self._parallel,
            self._interruptions,
            scale=scale,
            is_misscaled=is_misscaled,
            count_zeros=self._counts_zeros,
        )
        if found.is_misscaled:
            self.zero_grad()
            raise Refusal(
                "gradients came without this optimizer's loss scale, and have been discarded. "
                "In the place of a plain loss.backward(), call optimizer.backward(loss). "
                "Optimizers that share a loss need equal StaticLossScalers"
            )
        return gradients, found

    def _conclude(self) -> None:
        assert self._last is not None
        scale, overflow = self.loss_scale, self._last.norm == math.inf
        self._scale_in_use, self._cleared_at = None, running.scaled_backwards
        for tied in self._schedulers:
            tied.follow(applied=self.step_applied)
        if self._last.has_gradients:
            self._scaler.update(overflow)
        self._skipped.note(self._last, (scale, self.loss_scale) if self._is_scaled else None)

    @property
    def _is_scaled(self) -> bool:
        return self._scaler != StaticLossScaler(1)

    def _may_be_misscaled(self) -> bool:
        """Without a loss scale, only another optimizer's scaled backward can misscale gradients."""
        return self._is_scaled or running.scaled_backwards != self._cleared_at

    @torch.no_grad()
    def _adopt_edits(self) -> None:
        if isinstance(self._transport, _OwnTransport):
            self._transport.adopt_edits()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more parameters. Every rank of a sharded optimizer must call this.

        Args:
            param_group: the parameters and their options, as in torch.

        Raises:
            TypeError: a parameter is of the wrong kind or dtype.
            ValueError: a parameter is there already, or is the first in fp16 and no `loss_scaler`
                was given, or the ranks' groups differ.
            NotImplementedError: the optimizer was given a `transport`, as `zpp_train.prepare` does.
        """
        if not isinstance(self._transport, _OwnTransport):
            raise NotImplementedError("add all parameter groups before the model is sharded")
        self._interruptions.check(Damage.GRADIENTS)
        count = len(self.param_groups)
        try:
            with optimizer_agreement(self, self._group) as (facts, _):
                self._inner.original("add_param_group", param_group)
                new = parameters_of(self.param_groups[count:])
                self._check_new(new)
                facts.update(describe(self.param_groups[count:], first=count))
        except Exception:
            del self.param_groups[count:]
            raise
        self._transport.add(new)
        self._inner.move_onto(self._transport.masters[len(self._parameters) :])
        self._parameters = [*self._parameters, *new]
        self._shapes += [parameter.shape for parameter in new]

    def _check_new(self, new: list[Tensor]) -> None:
        everything = [*self._parameters, *new]
        check_parameters(everything, sharded=self._group is not None)
        if len(set(everything)) < len(everything):
            raise ValueError("the new group has a parameter that the optimizer has already")
        if self._needs_scaler and has_fp16(new):
            raise ValueError("the new group has the first fp16 parameter; wrap with a loss_scaler")

    def state_dict(self) -> dict[str, Any]:
        """Collect what this rank must save.

        Returns:
            This rank's masters, state and loss scale. As in torch, the tensors are not copies.

        Raises:
            RuntimeError: an earlier step was interrupted, and has not been made good.
        """
        self._interruptions.check(Damage.GRADIENTS)
        return self._own_state()

    @torch.no_grad()
    def _own_state(self) -> dict[str, Any]:
        self._adopt_edits()
        state: dict[str, Any] = self._inner.original("state_dict")
        return state | {
            "zpp_format": FORMAT,
            "layout": self._describe_layout(),
            "masters": [master.detach() for master in self._transport.masters],
            "loss_scaler": self._scaler.state_dict(),
            "applied_steps": self._applied_steps,
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state and the trained weights, and clear the gradients. All ranks call this.

        Args:
            state_dict: what `state_dict` returned on this rank.

        Raises:
            ValueError: the state is damaged or is of another optimizer or sharding, or the ranks'
                states are of different steps.
        """
        self._interruptions.check(Damage.WEIGHTS)
        masters = list(self._transport.masters)
        with optimizer_agreement(self, self._group, self._parallel.groups) as (_, facts):
            self._adopt_edits()
            check_saved(state_dict, self._describe_layout(), masters, self._scaler)
            facts["the saved count of applied steps"] = state_dict["applied_steps"]
            facts["the saved loss scaler"] = state_dict["loss_scaler"]
        self._inner.load(state_dict)
        vars(self).update(self._shared_with_inner())
        foreach_copy(masters, list(state_dict["masters"]))
        self._scaler.load_state_dict(state_dict["loss_scaler"])
        self._applied_steps, self._last = state_dict["applied_steps"], None
        self._is_just_loaded = self._applied_steps > 0
        self._transport.publish()
        self._discard_gradients()
        self._interruptions.mend()

    def _describe_layout(self) -> dict[str, Any]:
        ranges = self._transport.ranges() if isinstance(self._transport, _OwnTransport) else None
        return describe_layout(self._inner.optimizer, self._shapes, self._group, ranges)

    def _shared_with_inner(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in vars(self._inner.optimizer).items()
            if key in ("defaults", "state", "param_groups")
            or (holds_hooks(key) and "state_dict" in key)
        }

    def __getstate__(self) -> NoReturn:
        raise TypeError("a copy would lose its link to the model; use state_dict()")


class _Overflow(Exception):
    """Raised from the closure when a gradient overflows, to abort the inner optimizer's step."""


def _choose_scaler(given: LossScaler | None, parameters: Sequence[Tensor]) -> LossScaler:
    if given is None:
        return DynamicLossScaler() if has_fp16(parameters) else StaticLossScaler()
    if not isinstance(given, LossScaler):
        raise TypeError(
            f"loss_scaler is {given!r}; it must be a DynamicLossScaler or a StaticLossScaler"
        )
    return given
