"""The tensors that the optimizer updates: flat ranges of masters, or whole ones on their keepers.

The exchange's masters are always the true values. Where a node has several ranks, a keeper's whole
is a copy, which is gathered for each step and scattered after it.
"""

from collections.abc import Iterable, Sequence

from torch import Tensor

from zpp_train._layouts.layout import Layout
from zpp_train._parameters.plan import Plan


class Masters:
    """All ranks that share the shards call the methods together.

    Attributes:
        held: by master index, what this rank's optimizer updates. It may be empty.
        are_copies: whether the keepers' whole tensors are copies, which need `send_back`.
    """

    def __init__(self, plan: Plan, layout: Layout) -> None:
        self._keepers, self._true, self._whole = layout.keepers, layout.exchange.masters, plan.whole
        self.are_copies = bool(plan.whole) and layout.partition.topology.ranks_per_node > 1
        self.held = list(self._true)
        for index, shape in plan.whole.items():
            master = self._true[index]
            if index not in self._keepers.sizes:
                self.held[index] = master.new_empty(0)
            else:
                self.held[index] = (
                    master.new_zeros(shape) if self.are_copies else master.view(shape)
                )
        self._flat = {index: self.held[index].view(-1) for index in self._keepers.sizes}
        self._stepping: list[int] = []
        if self.are_copies:
            layout.sharers.connect_pairs()

    def bring(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Update `held`, and turn the true masters' `gradients` into those of `held`."""
        shards = {at: g for at, g in enumerate(gradients) if at in self._whole and g is not None}
        wholes = {at: shard for at, shard in shards.items() if at in self._flat}
        if self.are_copies:
            self._stepping = list(shards)
            self.refresh(shards)
            wholes = {at: shard.new_empty(len(self._flat[at])) for at, shard in wholes.items()}
            self._keepers.gather(shards, wholes)
        found = {at: wholes.get(at, g[:0]).view(self.held[at].shape) for at, g in shards.items()}
        return [found.get(at, gradient) for at, gradient in enumerate(gradients)]

    def refresh(self, indices: Iterable[int]) -> None:
        if self.are_copies:
            self._keepers.gather({at: self._true[at] for at in indices}, self._flat)

    def send_back(self) -> None:
        """After the update, scatter the keepers' whole tensors back to the true masters."""
        self._keepers.scatter({at: self._true[at] for at in self._stepping}, self._flat)
