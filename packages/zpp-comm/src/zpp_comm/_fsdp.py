"""qwZ and qgZ for a model that the user has sharded with FSDP2."""

import hashlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from zpp_comm._agreement import agreed_in_two_hops
from zpp_comm._fsdp_collective import CustomCollective
from zpp_comm._fsdp_internals import ParameterGroup, Part
from zpp_comm._fsdp_trial import blaming_torch, check_buffer_layout
from zpp_comm._groups import Groups
from zpp_comm._world import UnitExchange, WorldExchange
from zpp_core import Topology
from zpp_core._topology import launched_sizes


def register_fsdp_collectives(
    model: nn.Module,
    *,
    weights: str = "int8",
    gradients: str = "int4",
    groups: Groups | None = None,
) -> WorldExchange:
    """Send the gathers and reductions of every `fully_shard` unit in `model` in two hops.

    Args:
        model: a model that is sharded over all ranks, which all call this.
        weights: the format in which weights are sent, or "exact".
        gradients: the format in which gradients are sent, or "exact".
        groups: says which ranks share a node. By default the nodes are torchrun's.

    Returns:
        The exchange, whose `take_traffic()` counts the bytes that leave this node.

    Raises:
        TypeError: `model` is not a module.
        ValueError: a format is unknown, the ranks' calls differ, or the model is not sharded over
            all ranks on the groups' device, or has custom collectives already.
        RuntimeError: this torch's FSDP2 lays out its buffers in an unknown way.
    """
    if groups is None:
        on_gpu = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
        groups = Groups(_launched_topology(), "cuda" if on_gpu else "cpu")

    def prepare() -> tuple[tuple[WorldExchange, list[ParameterGroup]], str]:
        exchange = WorldExchange(groups, weights=weights, gradients=gradients)
        with blaming_torch(AttributeError):
            units = _find_units(model, groups)
        check_buffer_layout(units[0].mesh)
        shapes = hashlib.sha256(repr([unit.shapes for unit in units]).encode()).hexdigest()[:8]
        call = f"with {weights=} and {gradients=} on {len(units)} units (checksum {shapes})"
        return (exchange, units), f"register_fsdp_collectives {call}"

    exchange, units = agreed_in_two_hops(groups, prepare)
    for unit in units:
        unit.track_gradients()
        collectives = _UnitCollectives(exchange, unit)
        unit.module.set_custom_all_gather(CustomCollective(collectives.gather))
        unit.module.set_custom_reduce_scatter(CustomCollective(collectives.reduce))
    return exchange


def _launched_topology() -> Topology:
    """Find torchrun's nodes. That takes a gather, as each rank knows only its own node's size."""
    by_rank: list[Any] = [None] * dist.get_world_size()
    if len(by_rank) == 1:
        return Topology(1, 1)
    dist.all_gather_object(by_rank, os.environ.get("LOCAL_WORLD_SIZE"))
    return Topology.of(launched_sizes(by_rank, "or pass groups="), dist.get_rank())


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
        if (device := unit.mesh.device_type) != groups.device.type:
            raise ValueError(f"{name} is on {device}, but groups is for {groups.device}")
        if unit.has_extensions:
            raise ValueError(f"{name} has weights that define their own all-gather; use plain ones")
        if unit.has_custom_collectives:
            raise ValueError(f"{name} has custom collectives already; register only one set")
        units.setdefault(unit.identity, unit)
    if not units:
        raise ValueError("the model has no sharded parameters; call fully_shard on it first")
    return list(units.values())


class _UnitCollectives:
    """One unit's gather and reduction."""

    def __init__(self, exchange: WorldExchange, unit: ParameterGroup) -> None:
        self._exchange, self._unit, self._ranks = exchange, unit, unit.mesh.size()
        self._latest: dict[str, tuple[list[Part], UnitExchange]] = {}

    def gather(self, whole: Tensor, shards: Tensor, group: dist.ProcessGroup, _: object) -> None:
        if group.size() == self._ranks:
            self._exchange_for("weights", self._unit.weights()).gather(whole, shards)
        else:
            # A gather in a subgroup, after reshard_after_forward=N. Its inputs are slices of
            # weights that the first gather has decoded, so they are sent exact.
            rows = whole.view(torch.uint8).view(group.size(), -1)
            dist.all_gather(list(rows), shards.view(torch.uint8), group=group)

    def reduce(self, shards: Tensor, whole: Tensor, _: dist.ProcessGroup, op: object) -> None:
        if op == dist.ReduceOp.AVG:
            factor = None
        else:
            factor = 1.0 if op == dist.ReduceOp.SUM else 1 / self._unit.divide_factor
        exchange = self._exchange_for("gradients", self._unit.gradients(whole.dtype))
        exchange.reduce(shards, whole, factor)

    def _exchange_for(self, kind: str, parts: list[Part]) -> UnitExchange:
        if kind not in self._latest or self._latest[kind][0] != parts:
            meta_parameters = [
                torch.empty(
                    shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point
                )
                for shape, dtype in parts
            ]
            self._latest[kind] = parts, self._exchange.unit(meta_parameters)
        return self._latest[kind][1]
