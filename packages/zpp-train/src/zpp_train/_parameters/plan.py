"""What becomes of each parameter of a model, and the loading of its values."""

from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor, nn

from zpp_quant._frozen import held_weights
from zpp_train._base.config import DTYPES, Config
from zpp_train._base.slots import find_slots, like, put
from zpp_train._base.torch_internals import own_tensors
from zpp_train._hf.buffers import narrowed_buffers
from zpp_train._job.groups import ModelGroups
from zpp_train._layouts.layout import Layout
from zpp_train._loading.loader import WeightLoader
from zpp_train._loading.meta_parameters import Coded, frozen_choices
from zpp_train._loading.shards import Shards, Share


class Plan:
    """Decides how each parameter is held, without changing the model.

    A *master index* is a trained parameter's place in the exchange.

    Attributes:
        units: the modules that are gathered as one in stage 3, and the model last.
        shapes: for each master index, the shape by which the parameter is shared out.
        whole: the true shape of each parameter that its optimizer needs whole, by master index.
        master_indices: the master index of each of the optimizer's parameters, or None if it is
            frozen.
        index_by_slot: the master index for each (module, name) that held a trained parameter.
    """

    def __init__(
        self,
        model: nn.Module,
        units: Mapping[nn.Module, Sequence[Tensor]],
        optimized: Sequence[Tensor],
        whole: Set[Tensor],
        config: Config,
    ) -> None:
        self.model, self.units, self.config = model, list(units), config
        self.dtype = DTYPES[config.precision]
        self._special = _find_special(model)
        trained = {parameter for parameter in optimized if parameter.requires_grad}
        # Buckets fill in the order of backward: the last block first, and the model's own last.
        *blocks, rest = units.values()
        order = [p for own in (*reversed(blocks), rest) for p in reversed(own) if p in trained]
        self._index = {parameter: index for index, parameter in enumerate(order)}
        self.shapes = [(p.numel(),) if p in self._special else tuple(p.shape) for p in order]
        self.whole = {at: p.shape for p, at in self._index.items() if p in whole}
        self.master_indices = [self._index.get(parameter) for parameter in optimized]
        slots = find_slots(model.modules())
        self.index_by_slot = {slot: at for p, at in self._index.items() for slot in slots[p]}

    def trained(self) -> dict[int, Tensor]:
        """The parameters that have masters, while no unit is gathered."""
        return {at: own_tensors(m)[name] for (m, name), at in self.index_by_slot.items()}

    def load(
        self, loader: WeightLoader, groups: ModelGroups, layout: Layout, share: Share
    ) -> dict[Tensor, Tensor | Coded]:
        """Fill the masters, buffers and special parameters. Return `share` of all the others."""

        def track(parameter: Tensor, kept: Tensor, values: Tensor) -> None:
            if (index := self._index.get(parameter)) is not None:
                is_whole = kept.numel() == parameter.numel()
                mine = layout.partition.shards[index] if is_whole else slice(None)
                layout.exchange.track(index, kept.view(-1)[mine], values.view(-1)[mine])

        ordinary = {p for p in self.model.parameters() if p not in self._special}
        choices = frozen_choices(self.model, self.config)
        home = torch.device("cpu") if self.config.offload_parameters else groups.device
        shards = Shards(ordinary, choices, share, self.dtype, home, track)
        loader.load(shards, groups, share.count)
        slots, narrowed = find_slots(self.model.modules()), narrowed_buffers(self.model, self.dtype)
        for original, values in shards.wholes.items():
            if original in self._special and values.is_floating_point():
                values = values.float()
            elif original in narrowed:
                values = values.to(self.dtype)
            track(original, values, values)
            if original.is_meta:
                put(slots[original], like(original, values))
            else:
                original.grad, original.data = None, values
        return shards.padded


def _find_special(model: nn.Module) -> set[Tensor]:
    """The few parameters that are whole in every stage, and in fp32 unless they are integers.

    FSDP2 rejects scalars. Batch norm needs weights with the dtype of its fp32 running statistics,
    so its buffers are in the result too.
    """
    found: set[Tensor] = {
        p for p in model.parameters() if p.dim() == 0 or p.numel() == 0 or not p.is_floating_point()
    }
    found -= {part for held in held_weights(model) for part in held.parts}
    for module in model.modules():
        if isinstance(getattr(module, "running_mean", None), Tensor):
            found.update(module.parameters(recurse=False), module.buffers(recurse=False))
    return found
