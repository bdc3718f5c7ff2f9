"""Asking every rank where it is, through the store, which no collective blocks.

Roll call number n is the key `zpp/roll/n`, to which each rank appends one line. To ask, a rank
answers first. A rank that comes late, as after torchrun's restart, answers the old ones in turn.
"""

import json
import math
import time
from typing import Any

from zpp_train._job.notices import has_server
from zpp_train._job.whereabouts import Whereabouts, own_whereabouts


class RollCall:
    def __init__(self, store: Any, rank: int) -> None:
        # Use a separate connection: each serves one call at a time, and a call may block for long.
        self._store, self._rank = store.clone() if has_server(store) else store, rank
        self._answered, self._answered_at = 0, -math.inf

    def answer(self) -> None:
        while self._store.check([_key(self._answered + 1)]):
            self._answer_next()

    def ask(self, unless_within_seconds: float) -> int:
        """Return the number of a new roll call, or of a recent one: many ranks ask at once."""
        self.answer()
        if time.monotonic() - self._answered_at > unless_within_seconds:
            self._answer_next()
        return self._answered

    def answers(self, number: int) -> dict[int, Whereabouts]:
        lines = self._store.get(_key(number)).splitlines()
        return {rank: Whereabouts(*each) for rank, each in map(json.loads, lines)}

    def _answer_next(self) -> None:
        line = json.dumps((self._rank, own_whereabouts()))
        self._store.append(_key(self._answered + 1), f"{line}\n")
        self._answered, self._answered_at = self._answered + 1, time.monotonic()


def _key(number: int) -> str:
    return f"zpp/roll/{number}"
