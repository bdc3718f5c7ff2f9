"""Trained parameters that every rank holds whole. Each rank has the masters of some of its rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from zpp_train._base.hooks import weakly
from zpp_train._guards.placeholders import Placeholders
from zpp_train._layouts.layout import Layout
from zpp_train._parameters.bundles import Bundle


class Replicas:
    """The whole `parameters`, by master index. `after_gradient` is called with that index.

    With `takes_gradients`, a gradient moves from `.grad` to its bundle as soon as it is there.
    Bundles follow the exchange's buckets, so each bundle that the node has averaged fills a bucket.

    Attributes:
        bundles: each with the master indices of its parameters.
    """

    def __init__(
        self,
        parameters: Mapping[int, Tensor],
        layout: Layout,
        before_gradient: Callable[[], None],
        after_gradient: Callable[[int], None] = lambda _: None,
        *,
        takes_gradients: bool,
    ) -> None:
        self.parameters, self._exchange = parameters, layout.exchange
        self._before_gradient, self._after_gradient = before_gradient, after_gradient
        self._takes_gradients = takes_gradients
        buckets = layout.partition.buckets
        first = {at: n for n in reversed(range(len(buckets))) for at in buckets[n].tensors}
        members = defaultdict[tuple[int, torch.dtype], list[int]](list)
        for index in sorted(parameters, key=lambda at: (first.get(at, len(buckets)), at)):
            members[first.get(index, len(buckets)), parameters[index].dtype].append(index)
        if parameters:
            layout.sharers.connect_pairs()
        link, shapes = layout.link_of_wholes(), layout.partition.shapes
        self.bundles = {
            Bundle([shapes[at] for at in indices], indices, dtype, link, layout): indices
            for (_, dtype), indices in members.items()
        }
        self._places = {
            index: (bundle, position)
            for bundle, indices in self.bundles.items()
            for position, index in enumerate(indices)
        }
        self.placeholders = Placeholders(parameters.values() if takes_gradients else ())
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(weakly(self._arrived, index))
            for index, parameter in parameters.items()
        ]

    def has_gradients(self) -> bool:
        return bool(self.placeholders) or any(p.grad is not None for p in self.parameters.values())

    def take_assigned(self) -> None:
        """Take the gradients that were put in `.grad` by hand, for which no hook has run."""
        for index, parameter in self.parameters.items() if self._takes_gradients else ():
            if parameter.grad is not None and parameter not in self.placeholders:
                parameter.grad = parameter.grad.clone()  # The user's tensor stays as it is.
                self._arrived(index, parameter)

    def spread(self) -> None:
        """Bring each rank's updated rows to the rest of the node."""
        self._exchange.receive(self.parameters)
        for bundle, indices in self.bundles.items():
            bundle.spread([self.parameters[index] for index in indices])
        # As after any optimizer's step, a graph that has saved the old weights must now raise.
        torch.autograd.graph.increment_version(list(self.parameters.values()))

    def clear(self) -> None:
        self.placeholders.withdraw()
        for bundle in self.bundles:
            bundle.clear()
        for parameter in self.parameters.values():
            parameter.grad = None

    def remove_hooks(self) -> None:
        self.placeholders.remove_hooks()
        for hook in self._hooks:
            hook.remove()

    def _arrived(self, index: int, parameter: Tensor) -> None:
        if parameter.grad is None:  # An autograd function returned None as its gradient.
            return
        self._before_gradient()
        if self._takes_gradients:
            bundle, position = self._places[index]
            bundle.add(position, parameter.grad)
            self.placeholders.leave_in(parameter)
        self._after_gradient(index)
