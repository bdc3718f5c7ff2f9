"""What an exception in the middle of a step leaves behind, and what may be done afterwards.

Note [Interrupted steps]
A step reduces, scales and applies gradients in place, so nothing is undone and nothing is repeated.
Whatever it had at stake when an exception left it counts as lost. `zero_grad` makes good the loss
of the gradients, and only a load that of the weights. Until then, other calls raise.

A rank cannot tell whether its peers were interrupted too, and a message that asked them could pair
with one of the step that they are still in. So it asks through the store, and sends nothing until
all have answered. If it was in the middle of its messages, it never sends one again.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum

import torch.distributed as dist

# Peers that were not interrupted never answer, and they wait for this rank meanwhile.
_PATIENCE_SECONDS = 10.0


class Damage(IntEnum):
    NONE = 0
    GRADIENTS = 1
    WEIGHTS = 2


class Refusal(RuntimeError):
    """Raised before any message, or on all ranks together, so it costs no more than `damage`."""

    def __init__(self, message: str, damage: Damage = Damage.NONE) -> None:
        super().__init__(message)
        self.damage = damage


_ADVICE = {
    Damage.GRADIENTS: (
        "which spoiled this step's gradients, but changed no weight; call optimizer.zero_grad() "
        "on every rank, and go on with a new batch"
    ),
    Damage.WEIGHTS: (
        "so the weights and the optimizer's state may be half updated, and can be neither trained "
        "nor saved; load a checkpoint that has the optimizer's state on every rank, or start again"
    ),
}
_APART = (
    "and the other ranks may be at another point of it, so this rank cannot go on; end the job, "
    "start it again, and resume from the last checkpoint"
)


class Interruptions:
    """See Note [Interrupted steps]. `groups` have the ranks that take each step with this one."""

    def __init__(self, groups: Iterable[dist.ProcessGroup | None]) -> None:
        self._groups = [group for group in groups if group is not None and group.size() > 1]
        self.damage = self.at_stake = Damage.NONE
        self._cause = ""
        self._is_apart = self._was_sending = False
        self._numbers: dict[dist.ProcessGroup, int] = {}

    @property
    def has_peers(self) -> bool:
        return bool(self._groups)

    @contextmanager
    def risking(self, at_stake: Damage, *, sends: bool = False) -> Iterator[None]:
        """An exception from the body costs `at_stake`, which the body may raise as it goes on."""
        outer, self.at_stake = self.at_stake, max(at_stake, self.at_stake)
        try:
            yield
        except BaseException as error:
            is_refusal = isinstance(error, Refusal)
            damage = error.damage if isinstance(error, Refusal) else self.at_stake
            if damage and not self.damage:
                self._cause = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
            self.damage = max(self.damage, damage)
            if damage and not is_refusal and self.has_peers:
                self._is_apart = True
                self._was_sending |= sends
            raise
        finally:
            self.at_stake = outer

    def check(self, tolerated: Damage = Damage.NONE) -> None:
        """Raise unless this rank may send messages, and has no more damage than is `tolerated`."""
        if self._is_apart and not self._was_sending and self.damage <= tolerated:
            self._rejoin()
        if self._was_sending or (self._is_apart and self.damage <= tolerated):
            raise Refusal(f"a step was interrupted ({self._cause}), {_APART}")
        if self.damage > tolerated:
            raise Refusal(f"a step was interrupted ({self._cause}), {_ADVICE[self.damage]}")

    def mend(self) -> None:
        """The damage that `check` has just tolerated is made good."""
        self.damage = Damage.NONE

    def _rejoin(self) -> None:
        """If all peers were interrupted between the same messages, take on the worst damage."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for group in self._groups:
            store = group.get_group_store()
            if group not in self._numbers:
                self._numbers[group] = store.add(f"zpp/interruptions/{group.rank()}", 1)
            keys = [f"zpp/damage/{self._numbers[group]}/{rank}" for rank in range(group.size())]
            store.set(keys[group.rank()], str(int(self.damage)))
            while not store.check(keys):
                if time.monotonic() > deadline:
                    return
                time.sleep(0.01)
            self.damage = max(Damage(int(store.get(key))) for key in keys)
        self._is_apart = False
        self._numbers.clear()
