"""A sharded unit's gradients, from its gathered parameters to its reduction.

A unit's reduction starts when a gradient arrives for another unit that is not nested in it, or when
backward ends. This moment does not depend on which of its parameters a rank has used, so ranks that
run the same units ask for the same reductions.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zpp_optim._guards import absent_gradient
from zpp_train._base.slots import Slot
from zpp_train._base.torch_internals import after_backward, local
from zpp_train._fsdp.unit import Member, Unit
from zpp_train._guards.placeholders import Placeholders
from zpp_train._layouts.layout import Layout
from zpp_train._parameters.bundles import Bundle


class UnitGradients:
    """Collects each unit's gradients in a bundle, and calls `reduce` to have all ranks reduce it.

    A *direct* gradient is one that autograd has put on a shard, and not on a gathered parameter.

    Attributes:
        indices: for each unit, the master indices of its trained parameters.
    """

    def __init__(
        self,
        units: Sequence[Unit],
        index_by_slot: Mapping[Slot, int],
        dtype: torch.dtype,
        layout: Layout,
        reduce: Callable[[Unit], None],
    ) -> None:
        self._exchange, self._reduce = layout.exchange, reduce
        self._trainable = {u: [m for m in u.members if m.shard.requires_grad] for u in units}
        self._positions = {m: at for own in self._trainable.values() for at, m in enumerate(own)}
        self._index = {member: index_by_slot.get(member.slot) for member in self._positions}
        self.indices = {u: [self._index[m] for m in own] for u, own in self._trainable.items()}
        self.bundles = {
            unit: Bundle(
                [member.shard.shape for member in own],
                self.indices[unit],
                dtype,
                layout.link([member.shard for member in unit.members]),
                layout,
            )
            for unit, own in self._trainable.items()
        }
        self._inside = {unit: set(unit.module.modules()) for unit in units}
        self.placeholders = Placeholders(member.shard for member in self._positions)
        self._open: list[Unit] = []
        self._held: set[Unit] = set()
        self._shown: list[tuple[Tensor, Tensor]] = []

    def take(self, unit: Unit, member: Member, gradient: Tensor) -> None:
        for other in self._open[::-1]:
            if unit.module not in self._inside[other]:
                self._close(other)
        if unit not in self._open:
            self._open.append(unit)
            self._held.add(unit)
            after_backward(functools.partial(self._end_backward, unit))
        self.bundles[unit].add(self._positions[member], gradient)

    def hold(self, unit: Unit) -> None:
        """Mark `unit` as having gradients, even if only other ranks computed them."""
        self._held.add(unit)
        self.placeholders.stand_for(member.shard for member in self._trainable[unit])

    def show(self) -> None:
        """Put placeholders where the user's code finds them, on gathered parameters too."""
        for unit in self._held:
            self.hold(unit)
            for member in self._trainable[unit] if unit.is_gathered else ():
                if (whole := member.current).grad is None and member.shard.grad is not None:
                    whole.grad = absent_gradient(whole)
                    self._shown.append((whole, member.shard))

    def hide(self) -> None:
        """Remove the placeholders of gathered parameters, which FSDP2 would take for gradients."""
        while self._shown:
            whole, shard = self._shown.pop()
            if whole.grad is None:
                shard.grad = None
            whole.grad = None

    def has_any(self) -> bool:
        return bool(self._held or self.placeholders) or self.has_direct()

    def has_direct(self) -> bool:
        return any(True for _ in self._with_direct())

    def close_all(self) -> None:
        """Reduce the units that are still open, as they are after a backward that raised."""
        for unit in self._open[::-1]:
            self._end_backward(unit)

    def deliver_direct(self) -> None:
        """Hand on the gradients that autograd has put on the shards themselves."""
        for member in list(self._with_direct()):
            shard: Any = member.shard
            if (index := self._index[member]) is not None:
                gradient = shard.grad.redistribute(placements=shard.placements)
                self._exchange.add_gradient(index, local(gradient))
            self.placeholders.leave_in(shard)

    def clear(self) -> None:
        self.hide()
        self._open.clear()
        self._held.clear()
        self.placeholders.withdraw()
        for bundle in self.bundles.values():
            bundle.clear()
        for member in self._positions:
            member.shard.grad = None

    def _with_direct(self) -> Iterator[Member]:
        for member in self._positions:
            if member.shard not in self.placeholders and member.shard.grad is not None:
                yield member

    def _close(self, unit: Unit) -> None:
        self._open.remove(unit)
        # The bundle is empty if this rank has already joined a reduction that it did not ask for.
        if self.bundles[unit].has_gradients:
            self._reduce(unit)

    def _end_backward(self, unit: Unit) -> None:
        if unit in self._open:
            self._close(unit)
