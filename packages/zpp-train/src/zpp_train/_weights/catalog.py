"""Every parameter of a prepared model by name, and the parts of it that this rank holds."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zpp_quant import FrozenLayer
from zpp_train._base.slots import find_slots
from zpp_train._base.torch_internals import frozen_layout, local
from zpp_train._fsdp.sharding import ShardedModel


@dataclass(frozen=True)
class Entry:
    """Places are counted in the whole parameter, flattened.

    Attributes:
        aliases: the other names of a tied parameter.
        shard: a flat view of this rank's weights, which begin at `start`.
        master: this rank's `ranges` end to end, or None unless the parameter is trained.
        position: the master's place among the optimizer's parameters.
        codes: if these are the codes of a frozen weight, how to decode them.
    """

    name: str
    aliases: list[str]
    parameter: Tensor
    shard: Tensor
    start: int
    master: Tensor | None
    ranges: list[tuple[int, int]]
    position: int | None
    codes: dict[str, Any] | None

    @property
    def is_replica(self) -> bool:
        return not isinstance(self.parameter, DTensor)


def catalog(model: ShardedModel) -> list[Entry]:
    """Call it while no unit is gathered."""
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.root.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.Parameter):
            names.setdefault(tensor, []).append(name)
    for name, parameter in model.root.named_parameters():
        names.setdefault(parameter, [name])  # A hook may have left it out of the state dict.
    codes: dict[Tensor, dict[str, Any]] = {
        layer.weight_codes: frozen_layout(layer) | {"scales": names[layer.weight_scales][0]}
        for layer in model.root.modules()
        if isinstance(layer, FrozenLayer)
    }
    slots, topology = find_slots(model.root.modules()), model.groups.topology
    positions = {tensor: position for position, tensor in enumerate(model.tensors)}
    entries = []
    for parameter in model.root.parameters():
        (name, *aliases), shard, start = names[parameter], local(parameter).detach(), 0
        if isinstance(parameter, DTensor):
            rows = -(-len(parameter) // topology.ranks_per_node) * topology.local_rank
            start = min(rows, len(parameter)) * parameter.shape[1:].numel()
        tensor = model.index_by_slot.get(slots[parameter][0]) if parameter.requires_grad else None
        trained: tuple[Any, Any, Any] = None, [], None
        if tensor is not None:
            trained = (
                model.exchange.masters[tensor],
                model.exchange.ranges(tensor),
                positions[tensor],
            )
        flat = shard.view(-1)
        entries.append(Entry(name, aliases, parameter, flat, start, *trained, codes.get(parameter)))
    return entries
