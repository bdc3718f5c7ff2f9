"""qwZ and qgZ for a model that the user has sharded with FSDP2."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from zpp_comm._agreement import agreed_in_two_hops
from zpp_comm._fsdp_internals import ParameterGroup, Part
from zpp_comm._groups import Groups
from zpp_comm._world import UnitExchange, WorldExchange
from zpp_core import Topology


def register_fsdp_collectives(
    model: nn.Module,
    *,
    weights: str = "int8",
    gradients: str = "int4",
    groups: Groups | None = None,
) -> WorldExchange:
    """Send the gathers and reductions of every `fully_shard` unit in `model` in two hops.

    Every rank calls this, after sharding over all ranks. The nodes are those of `groups`, by
    default torchrun's. `take_traffic()` of the result counts the bytes that leave this node.
    """
    if groups is None:
        on_gpu = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
        groups = Groups(Topology.from_env(), "cuda" if on_gpu else "cpu")

    def prepare() -> tuple[tuple[WorldExchange, list[ParameterGroup]], str]:
        exchange = WorldExchange(groups, weights=weights, gradients=gradients)
        units = _find_units(model, groups)
        shapes = hashlib.sha256(repr([unit.shapes for unit in units]).encode()).hexdigest()[:8]
        call = f"with {weights=} and {gradients=} on {len(units)} units (checksum {shapes})"
        return (exchange, units), f"register_fsdp_collectives {call}"

    exchange, units = agreed_in_two_hops(groups, prepare)
    for unit in units:
        unit.track_gradients()
        unit.module.set_custom_all_gather(_AllGather(exchange, unit))
        unit.module.set_custom_reduce_scatter(_ReduceScatter(exchange, unit))
    return exchange


def _find_units(model: nn.Module, groups: Groups) -> list[ParameterGroup]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    units: dict[object, ParameterGroup] = {}
    for path, module in model.named_modules():
        unit = ParameterGroup.of(module) if isinstance(module, FSDPModule) else None
        if unit is None:
            continue
        name = path or "the model"
        if unit.ranks != list(range(groups.topology.world_size)):
            raise ValueError(
                f"{name} is sharded over ranks {unit.ranks}; it must be sharded over all ranks in "
                f"order, on a mesh of one dimension"
            )
        if unit.device.type != groups.device.type:
            raise ValueError(f"{name} is on {unit.device}, but groups is for {groups.device}")
        if unit.has_extensions:
            raise ValueError(f"{name} has weights that define their own all-gather; use plain ones")
        if unit.has_custom_collectives:
            raise ValueError(f"{name} has custom collectives already; register only one set")
        units.setdefault(unit.identity, unit)
    if not units:
        raise ValueError("the model has no sharded parameters; call fully_shard on it first")
    return list(units.values())


class _Collective:
    """The interface that FSDP2 asks of a custom collective."""

    def __init__(self, exchange: WorldExchange, unit: ParameterGroup) -> None:
        self._exchange, self._unit = exchange, unit
        self._latest: tuple[list[Part], UnitExchange] | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def _exchange_for(self, parts: list[Part]) -> UnitExchange:
        if self._latest is None or self._latest[0] != parts:
            stand_ins = [
                torch.empty(
                    shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point
                )
                for shape, dtype in parts
            ]
            self._latest = parts, self._exchange.unit(stand_ins)
        return self._latest[1]


class _AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        if group.size() == dist.get_world_size():
            self._exchange_for(self._unit.weights()).gather(output_tensor, input_tensor)
        else:
            # After reshard_after_forward=N. These are parts of what the first gather decoded.
            rows = output_tensor.view(torch.uint8).view(group.size(), -1)
            dist.all_gather(list(rows), input_tensor.view(torch.uint8), group=group)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, op: object, **_: Any) -> None:
        if op == dist.ReduceOp.AVG:
            factor = None
        else:
            factor = 1.0 if op == dist.ReduceOp.SUM else 1 / self._unit.divide_factor
        exchange = self._exchange_for(self._unit.gradients(input_tensor.dtype))
        exchange.reduce(output_tensor, input_tensor, factor)
