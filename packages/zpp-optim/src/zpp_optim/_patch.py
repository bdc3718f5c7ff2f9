"""Fused overflow checks and norms for the optimizers of DeepSpeed and of legacy Megatron-LM."""

import inspect
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_optim._fused import multiply, sum_of_squares
from zpp_optim._parallel import ModelParallel, is_split, sum_over

T = TypeVar("T")
# DeepSpeed 0.18 and earlier lack these parameters of `get_grad_norm_direct`.
_NEWER_PARAMETERS = ", process_group=None, expert_parallel_group=None"


def patch_fp16_optimizer(
    optimizer: T, *, tensor_group: dist.ProcessGroup | None = None, mpu: Any = None
) -> T:
    """Fuse the overflow checks and norms of an optimizer that takes its gradients one by one.

    An unknown class, or one whose signatures differ, is left as it is, with a warning. A method
    that a subclass overrides is kept.

    Args:
        optimizer: the `engine.optimizer` of DeepSpeed's ZeRO 1 or 2, or Megatron-LM's
            `FP16_Optimizer`.
        tensor_group: for Megatron-LM, the ranks that hold other parts of the same tensors.
        mpu: for Megatron-LM, an object that knows that group. By default it is Megatron-LM's own.

    Returns:
        `optimizer`, changed in place.

    Raises:
        ValueError: both `tensor_group` and `mpu` are given, or either with DeepSpeed's optimizer.
        TypeError: `tensor_group` or `mpu` does not give a process group that has this rank.
    """
    name = type(optimizer).__name__
    patch: _DeepSpeed | _Megatron
    if base := _base(optimizer, "DeepSpeedZeroOptimizer"):
        if tensor_group is not None or mpu is not None:
            raise ValueError("DeepSpeed's optimizer knows its groups; give no tensor_group or mpu")
        patch = _DeepSpeed(optimizer)
    elif base := _base(optimizer, "FP16_Optimizer"):
        patch = _Megatron(optimizer, tensor_group, mpu)
    else:
        known = "the engine.optimizer of DeepSpeed's ZeRO 1 or 2 nor Megatron-LM's FP16_Optimizer"
        _warn(f"{name} is neither {known}", "it")
        return optimizer
    if problem := _mismatch(optimizer, patch) or patch.connect():
        _warn(f"{name} {problem}", "it")
        return optimizer
    for method in patch.METHODS:
        current = getattr(optimizer, method)
        if getattr(current, "__func__", None) is getattr(base, method, None):
            setattr(optimizer, method, getattr(patch, method))
        elif not isinstance(getattr(current, "__self__", None), type(patch)):
            _warn(f"{name} has its own {method}", "that method")
    return optimizer


class _DeepSpeed:
    """Replacements for DeepSpeed's methods, with the same result types and -1 for a bad norm."""

    METHODS = (
        *("has_overflow_serial", "has_overflow_partitioned_grads_serial"),
        "get_grad_norm_direct",
    )
    ATTRIBUTES = (
        *("averaged_gradients", "bit16_groups"),
        *("dp_process_group", "model_parallel_group", "model_parallel_rank"),
    )

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def connect(self) -> str | None:
        # Not `optimizer.device`, which is the host under offload.
        self._device = _device(p for group in self._optimizer.bit16_groups for p in group)
        return None

    def has_overflow_serial(self, params: Iterable[Tensor]) -> Tensor:
        return self._has_overflow(parameter.grad for parameter in params)

    def has_overflow_partitioned_grads_serial(self) -> Tensor:
        groups = range(len(self._optimizer.bit16_groups))
        return self._has_overflow(g for i in groups for g in self._optimizer.averaged_gradients[i])

    @torch.no_grad()
    def _has_overflow(self, gradients: Iterable[Tensor | None]) -> Tensor:
        squares = sum_of_squares((g for g in gradients if g is not None), self._device)
        return ~squares.isfinite().view(1)

    @torch.no_grad()
    def get_grad_norm_direct(
        self,
        gradients: Sequence[Tensor | None],
        params: Sequence[Tensor],
        norm_type: float = 2,
        process_group: Any = None,
        expert_parallel_group: Any = None,
    ) -> Any:
        optimizer = self._optimizer
        if float(norm_type) != 2 or expert_parallel_group is not None:
            groups = process_group, expert_parallel_group
            arguments = gradients, params, norm_type, *(groups if groups != (None, None) else ())
            return type(optimizer).get_grad_norm_direct(optimizer, *arguments)
        unpadded = (g for g in gradients if not getattr(g, "_zero_padding", False))
        counted = [
            gradient
            for gradient, parameter in zip(unpadded, params, strict=False)
            if gradient is not None
            and not getattr(parameter, "ds_pipe_replicated", False)
            and (optimizer.model_parallel_rank == 0 or is_split(parameter))
        ]
        squares = sum_of_squares(counted, self._device)
        dist.all_reduce(squares, group=process_group or optimizer.dp_process_group)
        if optimizer.model_parallel_group is not None:
            dist.all_reduce(squares, group=optimizer.model_parallel_group)
        return squares.sqrt().float().nan_to_num(nan=-1, posinf=-1)


class _Megatron:
    METHODS = ("_check_overflow", "clip_master_grads")
    ATTRIBUTES = ("optimizer", "overflow", "fp16_groups", "fp32_from_fp32_groups")

    def __init__(self, optimizer: Any, tensor_group: object, mpu: Any) -> None:
        self._optimizer = optimizer
        if tensor_group is None and mpu is None:
            mpu = _own_mpu(optimizer)
        self._knows_groups = tensor_group is not None or mpu is not None
        self._parallel = ModelParallel.of(mpu, tensor_group, None)

    def connect(self) -> str | None:
        self._device = _device(self._masters())
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if has_peers and not self._knows_groups and any(map(is_split, self._masters())):
            return "has model-parallel parameters, and neither tensor_group nor mpu was given"
        return None

    @torch.no_grad()
    def _check_overflow(self) -> None:
        groups = (*self._optimizer.fp16_groups, *self._optimizer.fp32_from_fp32_groups)
        gradients = [p.grad for group in groups for p in group if p.grad is not None]
        squares = sum_over(self._parallel.groups, sum_of_squares(gradients, self._device))
        self._optimizer.overflow = not math.isfinite(squares)

    @torch.no_grad()
    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Any:
        optimizer = self._optimizer
        if float(norm_type) != 2:
            return type(optimizer).clip_master_grads(optimizer, max_norm, norm_type)
        if optimizer.overflow:
            return -1
        grads = {master: master.grad for master in self._masters() if master.grad is not None}
        squares = self._parallel.sum_of_squares(list(grads.values()), grads, self._device)
        norm = math.sqrt(sum_over(self._parallel.groups, squares))
        multiply(grads.values(), min(1.0, float(max_norm) / (norm + 1e-6)))
        return norm

    def _masters(self) -> list[Tensor]:
        return [p for group in self._optimizer.optimizer.param_groups for p in group["params"]]


def _base(optimizer: object, name: str) -> type | None:
    """Find a base class by name, so that neither library is imported and forks match too."""
    return next((c for c in reversed(type(optimizer).__mro__) if c.__name__ == name), None)


def _mismatch(optimizer: object, patch: _DeepSpeed | _Megatron) -> str | None:
    for name in (*patch.METHODS, *patch.ATTRIBUTES):
        if not hasattr(optimizer, name):
            return f"has no {name}"
    for method in patch.METHODS:
        found, expected = (_signature(getattr(owner, method)) for owner in (optimizer, patch))
        if found not in (expected, expected.removesuffix(_NEWER_PARAMETERS)):
            return f"has {method}({found}), where zpp knows {method}({expected})"
    return None


def _signature(method: Callable[..., Any]) -> str:
    parameters = inspect.signature(method).parameters.values()
    return ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)


def _own_mpu(optimizer: Any) -> Any:
    """The global `mpu` that Megatron-LM's own methods use, found in the modules that import it."""
    for kind in (*type(optimizer).__mro__, type(getattr(optimizer, "loss_scaler", None))):
        mpu = getattr(sys.modules.get(kind.__module__), "mpu", None)
        if mpu is not None and getattr(mpu, "model_parallel_is_initialized", lambda: True)():
            return mpu
    return None


def _device(parameters: Iterable[Tensor]) -> torch.device:
    return next((parameter.device for parameter in parameters), torch.device("cpu"))


def _warn(problem: str, what: str) -> None:
    warnings.warn(f"{problem}, so zpp leaves {what} unchanged", stacklevel=3)
