"""Trying on a tiny model whether the installed FSDP2 fills its buffers as this package predicts.

A wrong prediction of the right size would raise nothing later: it would round parameters together,
or decode them as another dtype. The trial's collectives only look at their buffers, and send
nothing. Each element of a weight, and of its gradient, holds the size of that parameter's shard.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from zpp_comm._fsdp_collective import CustomCollective
from zpp_comm._fsdp_internals import ParameterGroup, Part


@contextmanager
def blaming_torch(kind: type[Exception]) -> Iterator[None]:
    """An error of this kind in the body means that FSDP2's internals have changed."""
    try:
        yield
    except kind as error:
        raise RuntimeError(
            f"FSDP2 in torch {torch.__version__} is not built as zpp-comm expects ({error}); "
            f"use a torch from 2.11 to 2.16, or a newer zpp-comm"
        ) from error


def check_buffer_layout(mesh: DeviceMesh) -> None:
    """Raise a RuntimeError unless `ParameterGroup` is right about the buffers of this FSDP2."""
    if mesh.size() == 1:
        return  # FSDP2 calls no collective on one rank.
    policies = MixedPrecisionPolicy(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    with blaming_torch(Exception), torch.inference_mode(False), torch.enable_grad():
        for policy in policies:
            _try_with(policy, mesh)


class _Model(nn.Module):
    """A model with one parameter of each kind that some version of FSDP2 packs differently."""

    def __init__(self, ranks: int, device: str) -> None:
        super().__init__()
        self._ranks = ranks

        def parameter(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
            size = math.prod(shape) // ranks
            return nn.Parameter(torch.full(shape, size, dtype=dtype, device=device))

        self.used_early = parameter(ranks, 2)
        self.frozen = parameter(ranks, 4, dtype=torch.bfloat16).requires_grad_(False)
        self.narrow_gradient = parameter(ranks, 3)
        self.narrow_gradient.grad_dtype = torch.bfloat16
        self.unused = parameter(ranks, 5)
        self.by_columns = parameter(3, 2 * ranks)

    def forward(self, is_early: bool) -> Tensor:
        # Older FSDP2s refuse a parameter that is used only in the later of two backwards.
        used = [self.narrow_gradient, self.by_columns]
        loss = torch.stack([self._loss_of(parameter) for parameter in used]).sum() / 2
        return loss + self._loss_of(self.used_early) if is_early else loss

    def _loss_of(self, parameter: Tensor) -> Tensor:
        return parameter.float().sum() * (parameter.numel() // self._ranks)


def _try_with(policy: MixedPrecisionPolicy, mesh: DeviceMesh) -> None:
    ranks = mesh.size()
    model: Any = _Model(ranks, mesh.device_type)
    by_columns = model.by_columns
    fully_shard(
        model,
        mesh=mesh,
        mp_policy=policy,
        shard_placement_fn=lambda parameter: Shard(int(parameter is by_columns)),
    )
    unit = ParameterGroup.of(model)
    if unit is None or unit.has_custom_collectives:
        raise ValueError("a new unit does not have FSDP2's own collectives")
    is_as_predicted: dict[str, bool] = {}

    def gather(whole: Tensor, row: Tensor, *_: object) -> None:
        is_as_predicted["weights"] = _holds(row, unit.weights(), ranks)
        whole.zero_()

    def reduce(row: Tensor, whole: Tensor, *_: object) -> None:
        parts = unit.gradients(whole.dtype)
        is_as_predicted["gradients"] = _holds(whole.chunk(ranks)[0], parts, ranks)
        row.zero_()

    unit.track_gradients()
    model.set_custom_all_gather(CustomCollective(gather))
    model.set_custom_reduce_scatter(CustomCollective(reduce))
    model.set_gradient_divide_factor(ranks)
    if not unit.has_custom_collectives or unit.divide_factor != ranks:
        raise ValueError("a unit keeps its settings elsewhere")
    for is_early in (True, False):
        model.set_requires_gradient_sync(not is_early)
        model(is_early).backward()
    for name in ("weights", "gradients"):
        if not is_as_predicted.get(name):
            raise ValueError(f"its buffer of {name} has another layout")


def _holds(row: Tensor, parts: Sequence[Part], ranks: int) -> bool:
    sizes = [(math.prod(shape) // ranks, dtype) for shape, dtype in parts]
    shards = [torch.full((size,), size, dtype=dtype, device="cpu") for size, dtype in sizes]
    predicted = [byte for shard in shards for byte in shard.view(torch.uint8).tolist()]
    return row.view(torch.uint8).tolist() == predicted
