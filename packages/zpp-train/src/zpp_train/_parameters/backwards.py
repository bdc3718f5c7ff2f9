"""Every backward of the process, whoever starts it.

`loss.backward()` and `torch.autograd.grad` must do all that `optimizer.backward` does. torch has no
hook for the start of a backward, and none that sees its graph. So the first `prepare` wraps the one
function through which they all pass.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from zpp_train._base import torch_internals
from zpp_train._guards.placeholders import REPLACED, Retired


@dataclass
class Backward:
    """One run of autograd.

    Attributes:
        roots: the tensors, or gradient edges, at which it starts.
        inputs: autograd's `inputs` argument, which is empty for all leaves. A `Follower` may
            replace it.
        accumulates: whether gradients go to `.grad`, or else are returned.
        is_nested: whether it runs inside another, as reentrant checkpointing does.
        has_met: whether this rank has waited for the others at its end.
    """

    roots: Sequence[Any]
    inputs: tuple[Any, ...]
    accumulates: bool
    creates_graph: bool
    is_nested: bool
    has_met: bool = False

    @functools.cached_property
    def graph(self) -> dict[Any, list[Any]]:
        """The children of each node."""
        graph: dict[Any, list[Any]] = {}
        pending = self.first_nodes
        while pending:
            if (node := pending.pop()) not in graph:
                graph[node] = [child for child, _ in node.next_functions if child is not None]
                # A node with a Python wrapper frees its children by recursion in C++, which
                # overflows the stack on a long graph. If Python holds the children, it frees them
                # iteratively.
                node.metadata["zpp_children"] = graph[node]
                pending.extend(graph[node])
        return graph

    @property
    def first_nodes(self) -> list[Any]:
        nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in self.roots)
        return [node for node in nodes if node is not None]

    def leaves(self) -> set[Tensor]:
        return {node.variable for node in self.graph if hasattr(node, "variable")}


class Follower(Protocol):
    @property
    def ends_last(self) -> bool:
        """Whether this follower waits for the other ranks when a backward ends.

        Such followers exit last, so that the other models have sent their gradients by then.
        """

    def following(self, backward: Backward) -> AbstractContextManager[None]: ...


_followers: list["weakref.ref[Follower]"] = []


def follow_backwards(follower: Follower) -> None:
    """Run every backward inside `follower.following`, for as long as `follower` lives."""
    _wrap_autograd()
    _followers[:] = map(weakref.ref, [*followers(), follower])


def followers() -> Iterator[Follower]:
    return (alive for reference in list(_followers) if (alive := reference()) is not None)


@functools.cache
def _wrap_autograd() -> None:
    torch_internals.wrap_autograd(lambda run: torch.compiler.disable(functools.partial(_run, run)))


def _run(
    run: Callable[..., Any],
    roots: Sequence[Any],
    gradients: object,
    retains_graph: bool,
    creates_graph: bool,
    inputs: tuple[Any, ...],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if any(isinstance(each, Retired) for each in inputs):
        raise RuntimeError(REPLACED)
    is_nested = torch_internals.is_in_backward()
    backward = Backward(roots, inputs, kwargs["accumulate_grad"], creates_graph, is_nested)
    with ExitStack() as stack:
        present = () if torch_internals.is_tracing() else followers()
        for follower in sorted(present, key=lambda each: not each.ends_last):
            stack.enter_context(follower.following(backward))
        return run(roots, gradients, retains_graph, creates_graph, backward.inputs, *args, **kwargs)
