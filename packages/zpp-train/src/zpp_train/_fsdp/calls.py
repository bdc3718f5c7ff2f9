"""Gathering a unit when backward enters one of its calls, and freeing it when backward has left.

Note [Calls]
A *call* is one forward of one unit. FSDP2 would gather and free from hooks on a unit's inputs and
outputs. But it copies their containers, and misses a loss that leaves by another way, such as an
attribute. So zpp hides inputs and outputs from FSDP2, and finds a call's nodes itself: autograd
numbers nodes in the order of creation, and zpp records the numbers at which each call began and
ended.
"""

import functools
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from zpp_train._base import torch_internals
from zpp_train._base.hooks import never_compiled
from zpp_train._fsdp.unit import Unit
from zpp_train._parameters.backwards import Backward

# Calls are remembered for this many weight updates, to refuse a backward through an old forward.
_REMEMBERED_UPDATES = 16


@dataclass(eq=False)
class _Call:
    """One forward of `unit`. `updates` is how often the weights had changed before that forward."""

    unit: Unit
    updates: int


# The calls that were running when a node was made, the outermost first.
_Stack = tuple[_Call, ...]


class _Timeline:
    """Records which calls were running when each autograd node was made.

    Nodes numbered from `_numbers[i]` up to `_numbers[i + 1]` were made under `_stacks[i]`.
    """

    def __init__(self) -> None:
        self.running: _Stack = ()
        self._numbers: list[int] = []
        self._stacks: list[_Stack] = []

    def __bool__(self) -> bool:
        return any(self._stacks)

    def move_to(self, running: _Stack) -> None:
        self.running, number = running, torch_internals.next_node_number()
        # Each thread numbers its own nodes, so a lower number comes from another thread. That
        # thread may overwrite the record only if it builds a graph.
        if self._numbers and self._numbers[-1] > number and not torch.is_grad_enabled():
            return
        while self._numbers and self._numbers[-1] >= number:
            del self._numbers[-1], self._stacks[-1]
        if running != (self._stacks[-1] if self._stacks else ()):
            self._numbers.append(number)
            self._stacks.append(running)

    def drop_before(self, updates: int) -> None:
        is_kept = (stack and stack[0].updates >= updates for stack in self._stacks)
        first = next((at for at, kept in enumerate(is_kept) if kept), len(self._stacks))
        del self._numbers[:first], self._stacks[:first]

    def ended_calls(self, node: Any) -> _Stack:
        at = bisect_right(self._numbers, torch_internals.node_number(node))
        stack = self._stacks[at - 1] if at else ()
        return tuple(call for call in stack if call not in self.running) if self.running else stack


class Calls:
    """See Note [Calls]. The last of `units` is the model itself."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self._units = units
        self._forward, self._recomputed, self._updates = _Timeline(), _Timeline(), 0
        self._entered = Counter[Unit]()
        self._kept: dict[Unit, None] = {}
        for unit in units:
            unit.module.register_forward_pre_hook(functools.partial(self.begin, unit))
            unit.module.register_forward_hook(functools.partial(self.end, unit), always_call=True)

    def end_step(self) -> None:
        self._forward.running = ()  # Ctrl-C ends a forward without its hooks.
        while self._kept:
            self._kept.popitem()[0].keep_gathered(False)

    def count_update(self) -> None:
        self._updates += 1
        self._forward.drop_before(self._updates - _REMEMBERED_UPDATES)

    @contextmanager
    def following(self, backward: Backward, on_entry: Callable[[], None]) -> Iterator[bool]:
        """Hook the nodes at which `backward` steps into a call, and say whether there are any."""
        timeline = self._recomputed if backward.is_nested else self._forward
        nodes, entries = _split(backward, timeline) if timeline else ({}, {})
        # Keep units gathered under `create_graph`, whose new nodes belong to no call, and inside a
        # running forward, which still needs its weights.
        keeps = backward.creates_graph or bool(self._forward.running)
        with ExitStack() as hooks:
            if backward.creates_graph:
                # On a GPU's autograd thread, the new nodes would be numbered by that thread, and
                # so be taken for those of an earlier call on this one.
                hooks.enter_context(torch.autograd.set_multithreading_enabled(False))

            def enter(calls: Sequence[_Call], _: object) -> None:
                on_entry()
                if calls[0].updates < self._updates:
                    raise RuntimeError(
                        "backward has reached a forward that ran before the last change of the "
                        "weights; run it again after step(), or detach() its result"
                    )
                for call in (*self._forward.running, *calls) if keeps else ():
                    self._kept[call.unit] = None
                    call.unit.keep_gathered(True)
                for call in calls:
                    call.unit.enter_backward()
                    if (own := nodes.pop(call, None)) and call.unit is not self._units[-1]:
                        self._leave_after(call.unit, {n: backward.graph[n] for n in own}, hooks)

            for node, calls in entries.items():
                hooks.enter_context(node.register_prehook(functools.partial(enter, calls)))
            try:
                yield bool(entries)
            finally:
                if not backward.is_nested:
                    self._recomputed = _Timeline()
                    self._entered.clear()

    def gather_kept(self) -> None:
        """Gather the kept units again: a `create_graph` backward's nodes use them with no hook."""
        for unit in self._kept:
            unit.gather()

    def _leave_after(self, unit: Unit, graph: dict[Any, list[Any]], hooks: ExitStack) -> None:
        """Free `unit` when the last nodes of `graph`, and of its other calls, have run."""

        def leave(*_: object) -> None:
            self._entered[unit] -= 1
            if not self._entered[unit]:
                unit.leave_backward()

        running = set(filter(torch_internals.will_run, graph))
        for node in running:
            if running.isdisjoint(graph[node]):
                self._entered[unit] += 1
                hooks.enter_context(node.register_hook(leave))

    @never_compiled
    def begin(self, unit: Unit, *_: object) -> None:
        timeline = self._recomputed if torch_internals.is_in_backward() else self._forward
        timeline.move_to((*timeline.running, _Call(unit, self._updates)))

    @never_compiled
    def end(self, unit: Unit, *_: object) -> None:
        timeline = self._recomputed if torch_internals.is_in_backward() else self._forward
        if timeline.running and timeline.running[-1].unit is unit:
            timeline.move_to(timeline.running[:-1])


def _split(
    backward: Backward, timeline: _Timeline
) -> tuple[dict[_Call, list[Any]], dict[Any, _Stack]]:
    """Return each call's nodes, and the call stack of each node at which backward enters a call."""
    stacks = {node: timeline.ended_calls(node) for node in backward.graph}
    nodes = defaultdict[_Call, list[Any]](list)
    entries = {node: stacks[node] for node in backward.first_nodes if stacks[node]}
    for node, stack in stacks.items():
        for call in stack:
            nodes[call].append(node)
        for child in backward.graph[node]:
            if (inner := stacks[child]) and inner[-1] not in stack:
                entries[child] = inner
    return nodes, entries
