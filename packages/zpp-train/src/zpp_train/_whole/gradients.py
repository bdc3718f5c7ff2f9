"""Where a rank's gradients wait: in bundles in stages 1 and 2, and in `.grad` in stage 0."""

from collections.abc import Mapping

from torch import Tensor

from zpp_optim._guards import mark, take
from zpp_train._base.fingerprints import Fingerprints
from zpp_train._base.torch_internals import edit_stamp
from zpp_train._guards.placeholders import are_all_reset
from zpp_train._layouts.layout import Layout
from zpp_train._parameters.bundles import Bundle
from zpp_train._parameters.replicas import Replicas


class TakenGradients:
    """Each backward is a round, after which a rank keeps only its shard of the node's mean."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas

    def wants_round(self, *, is_last: bool) -> bool:
        return True

    def arrived(self, index: int) -> None:
        pass

    def begin_round(self) -> None:
        """Set every placeholder: even a rank with no gradient now gets a shard of the mean."""
        self._replicas.placeholders.stand_for(self._replicas.parameters.values())

    def fill(self, bundle: Bundle) -> None:
        """Nothing to do, since the bundle has taken each gradient as it came."""

    def were_reset(self) -> bool:
        return are_all_reset(self._replicas.placeholders)

    def has_unsent(self) -> bool:
        return any(bundle.has_gradients for bundle in self._replicas.bundles)

    def clear(self) -> None:
        pass


class KeptGradients:
    """The step applies the mean over all ranks of whatever `.grad` holds when it is called.

    The last backward already sends copies of the gradients. If a `.grad` changes after that, all
    are sent again. `is_final` means that `.grad` needs no averaging or unscaling, so the user may
    clip it directly.
    """

    def __init__(self, replicas: Replicas, layout: Layout, *, is_final: bool) -> None:
        self._replicas, self._exchange, self._is_final = replicas, layout.exchange, is_final
        self._stamps: dict[int, object] = {}
        self._fingerprints: list[Fingerprints[int]] = []

    def wants_round(self, *, is_last: bool) -> bool:
        return is_last

    def arrived(self, index: int) -> None:
        if not self._is_final:
            mark(self._replicas.parameters[index].grad)

    def begin_round(self) -> None:
        """Discard what an earlier round has sent, since `.grad` still includes those gradients."""
        if self._fingerprints:
            self._exchange.clear()
        self.clear()

    def fill(self, bundle: Bundle) -> None:
        indices = self._replicas.bundles[bundle]
        gradients = self._gradients({at: self._replicas.parameters[at] for at in indices})
        for position, index in enumerate(indices):
            if index in gradients:
                bundle.add(position, gradients[index])
        self._stamps.update((index, edit_stamp(g)) for index, g in gradients.items())
        self._fingerprints.append(Fingerprints(gradients))

    def were_reset(self) -> bool:
        """Always False: in stage 0, resetting `.grad` discards the gradient itself."""
        return False

    def has_unsent(self) -> bool:
        gradients = self._gradients(self._replicas.parameters)
        stamps = {index: edit_stamp(gradient) for index, gradient in gradients.items()}
        return stamps != self._stamps or any(each.changed() for each in self._fingerprints)

    def clear(self) -> None:
        self._stamps.clear()
        self._fingerprints.clear()

    def _gradients(self, parameters: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Plain and contiguous views of `.grad`."""
        found = {}
        for index, parameter in parameters.items():
            if (gradient := take(parameter)) is not None:
                parameter.grad = gradient = gradient.to_dense().contiguous()
                found[index] = gradient.detach()
                self.arrived(index)
        return found
