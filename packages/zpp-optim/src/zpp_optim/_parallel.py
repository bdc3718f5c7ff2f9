"""Tensor and pipeline parallelism: which ranks hold parts of one model, and what counts once."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_optim._fused import sum_of_squares

_RANK_GETTERS = (
    "get_tensor_model_parallel_rank",
    "get_slice_parallel_rank",
    "get_model_parallel_rank",
)
_SPLIT_MARKS = ("model_parallel", "tensor_model_parallel")
# DeepSpeed and Megatron put these on every copy of a tied weight but the first stage's.
_COPY_MARKS = ("ds_pipe_replicated", "shared")


@dataclass(frozen=True)
class ModelParallel:
    """The groups over which one model is split.

    Summing over each in turn covers the whole model.
    """

    groups: tuple[dist.ProcessGroup, ...] = ()
    tensor_rank: int = 0

    @staticmethod
    def of(mpu: Any, tensor_group: object, pipeline_group: object) -> "ModelParallel":
        if mpu is not None:
            if tensor_group is not None or pipeline_group is not None:
                raise ValueError("give either mpu, or tensor_group and pipeline_group")
            return _from_mpu(mpu)
        given = {"tensor_group": tensor_group, "pipeline_group": pipeline_group}
        groups = {name: check_group(name, g) for name, g in given.items() if g is not None}
        check_crossing(groups)
        rank = groups["tensor_group"].rank() if "tensor_group" in groups else 0
        return ModelParallel(_with_others(groups.values()), rank)

    def check_sharding(self, group: dist.ProcessGroup | None) -> None:
        name = "the data-parallel group (all ranks, unless you give group=)"
        if group is not None:
            for each in self.groups:
                check_crossing({name: group, "a model-parallel group": each})

    def counts(self, parameter: Tensor) -> bool:
        """Whether this rank's part of `parameter` is the one that a norm includes."""
        if any(getattr(parameter, mark, False) for mark in _COPY_MARKS):
            return False
        return self.tensor_rank == 0 or is_split(parameter)

    def sum_of_squares(
        self, tensors: Sequence[Tensor], parameters: Iterable[Tensor], device: torch.device
    ) -> Tensor:
        """This rank's part of the sum.

        A tensor counted on another rank adds 0, or NaN if not finite.
        """
        if not self.groups:
            return sum_of_squares(tensors, device)
        counted, copies = self.separate(tensors, parameters)
        return sum_of_squares(counted, device) + 0 * sum_of_squares(copies, device)

    def separate(
        self, tensors: Sequence[Tensor], parameters: Iterable[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Split `tensors` into those that this rank counts, and copies that another rank counts."""
        counted: list[Tensor] = []
        copies: list[Tensor] = []
        for tensor, parameter in zip(tensors, parameters, strict=True):
            (counted if not self.groups or self.counts(parameter) else copies).append(tensor)
        return counted, copies


def is_split(parameter: Tensor) -> bool:
    return any(getattr(parameter, mark, False) for mark in _SPLIT_MARKS)


def sum_over(groups: Sequence[dist.ProcessGroup], values: Tensor) -> Tensor:
    """All-reduce `values` in place over each group, or just once if together they span the job."""
    if len(groups) > 1 and math.prod(g.size() for g in groups) == dist.get_world_size():
        dist.all_reduce(values)
    else:
        for group in groups:
            dist.all_reduce(values, group=group)
    return values


def sharding_group(stage: object, group: object, mpu: Any) -> dist.ProcessGroup | None:
    if type(stage) is not int or stage not in (0, 1, 2):
        raise ValueError(f"stage is {stage!r}; it must be 0, 1 or 2. Stage 3 is zpp_train.prepare")
    if stage == 0:
        if group is not None:
            raise ValueError("group is given, but stage 0 shards nothing; give stage=1 or stage=2")
        return None
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(f"stage is {stage}; call torch.distributed.init_process_group first")
    if group is None:
        has_group = hasattr(mpu, "get_data_parallel_group")
        group = mpu.get_data_parallel_group() if has_group else dist.group.WORLD
    return check_group("group", group)


def check_group(name: str, group: object) -> dist.ProcessGroup:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} is {group!r}; it must be a process group that has this rank")
    return group


def check_crossing(groups: dict[str, dist.ProcessGroup]) -> None:
    """Raise if two groups share a rank besides this one: its gradients would count twice."""
    first_seen: dict[int, str] = {}
    for name, group in groups.items():
        for rank in set(dist.get_process_group_ranks(group)) - {dist.get_rank()}:
            if first_seen.setdefault(rank, name) != name:
                raise ValueError(
                    f"{first_seen[rank]} and {name} both have ranks {dist.get_rank()} and {rank}; "
                    f"two ranks hold either different parts of the model, or the same part"
                )


def _from_mpu(mpu: Any) -> ModelParallel:
    getter = next((name for name in _RANK_GETTERS if hasattr(mpu, name)), None)
    names = ["get_model_parallel_group"]  # In Megatron and DeepSpeed it spans the pipeline too.
    if not hasattr(mpu, names[0]):
        names = ["get_tensor_model_parallel_group", "get_pipeline_model_parallel_group"]
    if getter is None or not hasattr(mpu, names[0]):
        raise TypeError(
            f"mpu is {mpu!r}; it needs get_model_parallel_group or "
            f"get_tensor_model_parallel_group, and one of {', '.join(_RANK_GETTERS)}"
        )
    groups = [check_group(f"mpu.{n}()", getattr(mpu, n)()) for n in names if hasattr(mpu, n)]
    return ModelParallel(_with_others(groups), getattr(mpu, getter)())


def _with_others(groups: Iterable[dist.ProcessGroup]) -> tuple[dist.ProcessGroup, ...]:
    return tuple(group for group in groups if group.size() > 1)
