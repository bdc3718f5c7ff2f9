"""Gathering a unit when backward enters it by another way than its output.

An auxiliary loss kept in an attribute, or an activation caught by a hook, leads backward to weights
that FSDP2 has freed, and the process crashes. Autograd numbers its nodes in the order of creation,
so the numbers at which each unit began and ended say which unit a node belongs to.
"""

import functools
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from zpp_train._base.torch_internals import is_in_backward, next_node_number, node_number
from zpp_train._fsdp.unit import Unit


class BackwardEntryHooks:
    def __init__(self, units: Sequence[Unit]) -> None:
        self._running: list[Unit] = []
        self.forget()
        for unit in units:
            unit.module.register_forward_pre_hook(functools.partial(self._enter, unit))
            unit.module.register_forward_hook(
                functools.partial(self._leave, unit), always_call=True
            )

    def forget(self) -> None:
        # Nodes from each number on belong to the unit at the same position.
        self._numbers = [-1]
        self._owners: list[Unit | None] = [None]

    def guard(self, loss: Tensor) -> None:
        """Hook every node at which the backward of `loss` steps into a unit."""
        pending: list[tuple[Any, Unit | None]] = [(loss.grad_fn, self._owners[0])]
        seen = set()
        while pending:
            node, came_from = pending.pop()
            if node is None:
                continue
            owner = self._owners[bisect_right(self._numbers, node_number(node)) - 1]
            if owner is not None and owner is not came_from:
                node.register_prehook(owner.enter_backward)
            if node not in seen:
                seen.add(node)
                # A node that Python has seen frees its children by recursion in C++, which a long
                # graph overflows. Python frees a chain that it holds itself without recursing.
                node.metadata["zpp_children"] = children = node.next_functions
                pending.extend((child, owner) for child, _ in children)

    def _enter(self, unit: Unit, *_: object) -> None:
        if not is_in_backward():  # a recomputation, perhaps on a thread with numbers of its own
            self._running.append(unit)
            self._mark()

    def _leave(self, unit: Unit, *_: object) -> None:
        if self._running and self._running[-1] is unit:
            self._running.pop()
            self._mark()

    def _mark(self) -> None:
        number = next_node_number()
        if number == self._numbers[-1]:  # so that evaluation adds nothing
            del self._numbers[-1], self._owners[-1]
        self._numbers.append(number)
        self._owners.append(self._running[-1] if self._running else None)
