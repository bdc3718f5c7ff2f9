"""Every parameter of a prepared model by name, and the parts of it that this rank holds."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zpp_comm import NodeExchange
from zpp_core import Topology
from zpp_quant._frozen import held_weights
from zpp_quant._frozen_storage import scale_values
from zpp_train._base.torch_internals import local
from zpp_train._hf import base_traits
from zpp_train._loading.shards import Share
from zpp_train._parameters.plan import Plan


@dataclass(frozen=True)
class Entry:
    """One parameter and this rank's parts of it. Offsets count in the flattened whole parameter.

    Attributes:
        aliases: the other names of a tied parameter.
        shard: a flat view of this rank's weights, which begin at `start`.
        turn: the range of `shard`, counted from its start, for which this rank is responsible. All
            ranks' turns together cover each element once.
        master: this rank's `ranges` end to end, or None unless the parameter is trained.
        held: what this rank's optimizer has in the parameter's place: the master, or if the
            optimizer needs the tensor whole, the whole on its keeper and an empty tensor elsewhere.
        index: the master index.
        position: the master's place among the optimizer's parameters.
        codes: if these are the codes of a frozen weight, how to decode them.
    """

    name: str
    aliases: list[str]
    parameter: Tensor
    shard: Tensor
    start: int
    turn: tuple[int, int]
    master: Tensor | None
    ranges: list[tuple[int, int]]
    held: Tensor | None
    index: int | None
    position: int | None
    codes: dict[str, Any] | None

    @property
    def held_ranges(self) -> list[tuple[int, int]]:
        """The ranges for which this rank has the optimizer's state."""
        if self.held is self.master:
            return self.ranges
        return [(0, self.held.numel())] if self.held is not None and self.held.numel() else []


def catalog(
    plan: Plan, topology: Topology, share: Share, exchange: NodeExchange, held: Sequence[Tensor]
) -> list[Entry]:
    """Call it while no unit is gathered."""
    names: dict[Tensor, list[str]] = {}
    for name, tensor in plan.model.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.Parameter):
            names.setdefault(tensor, []).append(name)
    for name, parameter in plan.model.named_parameters():
        names.setdefault(parameter, [name])  # A hook may have left it out of the state dict.
    codes: dict[Tensor, dict[str, Any]] = {
        each.parts[0]: each.choice.storage.facts() | {"scales": names[each.parts[1]][0]}
        for each in held_weights(plan.model)
    }
    indices = {parameter: index for index, parameter in plan.trained().items()}
    positions = {index: position for position, index in enumerate(plan.master_indices)}
    entries = []
    for parameter in plan.model.parameters():
        (name, *aliases), shard = names[parameter], local(parameter).detach().view(-1)
        start, parts = 0, 1
        if isinstance(parameter, DTensor):
            start, parts = share.rows(parameter).start * parameter.shape[1:].numel(), share.count
        is_in_segments = isinstance(parameter, DTensor) and parts < topology.world_size
        if is_in_segments and topology.unequal:  # Each node takes a range of the whole.
            ranks, total = topology.ranks_of(topology.node), parameter.numel()
            ends = (total * rank // topology.world_size for rank in (ranks.start, ranks.stop))
            low, high = (min(max(end - start, 0), len(shard)) for end in ends)
        else:  # The ranks that hold the same shard each take a range of it.
            turn, turns = topology.rank // parts, topology.world_size // parts
            low, high = len(shard) * turn // turns, len(shard) * (turn + 1) // turns
        weights = shard, start, (low, high)
        trained: tuple[Any, Any, Any, Any, Any] = None, [], None, None, None
        if (index := indices.get(parameter)) is not None:
            master, ranges = exchange.masters[index], exchange.ranges(index)
            trained = master, ranges, held[index], index, positions[index]
        entries.append(Entry(name, aliases, parameter, *weights, *trained, codes.get(parameter)))
    return entries


def own_traits(entries: Sequence[Entry], names: Set[str]) -> base_traits.Traits:
    """This rank's part of the `base_traits`, such as checksums, of the parameters in `names`."""
    scales, parts = {entry.codes["scales"] for entry in entries if entry.codes}, {}
    for entry in (entry for entry in entries if entry.name in names):
        low, high = entry.turn
        values = scale_values(entry.shard) if entry.name in scales else entry.shard
        total = entry.parameter.numel()
        parts[entry.name] = base_traits.traits_of(values[low:high], entry.start + low, total)
    return parts
