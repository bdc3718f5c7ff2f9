"""What an exception in the middle of a step leaves behind, and what may be done afterwards.

Note [Interrupted steps]
A step reduces, scales and applies gradients in place, so nothing is undone and nothing is repeated.
After an exception, whatever the step was changing counts as damaged. `zero_grad` repairs damaged
gradients, and only a load repairs damaged weights. Until then, other calls raise.

A rank cannot tell whether its peers were interrupted too, and a message that asked them could pair
with one of the step that they are still in. So it asks through the store, and sends nothing until
all have answered. If it was in the middle of its messages, it never sends one again.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum

import torch.distributed as dist

# How long to wait for the peers' answers. It is short, because peers that were not interrupted
# never answer, and are blocked on this rank meanwhile.
_PATIENCE_SECONDS = 10.0


class Damage(IntEnum):
    NONE = 0
    GRADIENTS = 1
    WEIGHTS = 2


class Refusal(RuntimeError):
    """An error raised before any message, or on all ranks together, so the ranks stay in step.

    `damage` is all that it spoils.
    """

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
        """Record `at_stake` as damage if the body raises. The body may increase `self.at_stake`.

        `sends` says that the body communicates, so that an exception may leave messages unpaired.
        """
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
        """Clear the damage, once the caller has repaired it."""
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
