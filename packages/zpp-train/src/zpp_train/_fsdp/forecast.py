"""Predicting the collectives of a pass, so that the ranks need not vote on each over the link.

Note [Forecasts]
A *pass* is what the ranks do between two votes at which all of them wait, such as one forward. Most
models ask for the same collectives in every pass, on every rank. So when a vote opens a pass that
has gone the same way several times in a row, the ranks carry out the rest of it without voting.

All ranks have seen the same votes, so they make the same forecast, and each goes through all of it
whatever its own model does. A rank joins a collective that it did not ask for as it would after a
vote, and finishes the forecast before it votes again. So a wrong forecast, a *miss*, costs time and
bytes, but cannot mix up messages or lose a gradient. The next vote tells all ranks of the miss, and
that pass must then repeat twice as often before it is forecast again.

A miss changes which gradients are rounded together. So saving and loading forget the earlier
passes, and a resumed run makes the same forecasts as the run that saved.
"""

from collections import deque
from dataclasses import dataclass

from zpp_train._parameters.votes import Request

_REPEATS_NEEDED = 2


@dataclass
class _Habit:
    """The history of the passes that open with the same request.

    The last `repeats` of them all made exactly `requests`. A forecast needs `needed` repeats.
    """

    requests: list[Request]
    repeats: int = 0
    needed: int = _REPEATS_NEEDED


class Forecast:
    """See Note [Forecasts]. All ranks must call the methods with the same arguments.

    Attributes:
        ahead: the requests that are forecast for this pass, and have not been carried out.
    """

    def __init__(self) -> None:
        self.ahead: deque[Request] = deque()
        self._habits: dict[Request, _Habit] = {}
        self._requests: list[Request] = []
        self._is_regular, self._is_forecast = True, False

    def note_vote(self, unanimous: Request | None) -> None:
        """Record a vote that asked for work, and fill `ahead` if it opens a pass that repeats.

        `unanimous` is the request that all ranks made, or None if their requests differed.
        """
        if unanimous is None or self._is_forecast:
            self._is_regular = False
        elif self._is_regular:
            habit = None if self._requests else self._habits.get(unanimous)
            self._requests.append(unanimous)
            if habit is not None and habit.repeats >= habit.needed and habit.requests[1:]:
                self._is_forecast = True
                self.ahead.extend(habit.requests[1:])

    def note_miss(self) -> None:
        self._is_regular = False

    def end_pass(self) -> None:
        if self._requests:
            habit = self._habits.setdefault(self._requests[0], _Habit([]))
            if not self._is_regular:
                habit.repeats, habit.needed = 0, habit.needed * (1 + self._is_forecast)
            elif self._is_forecast or self._requests == habit.requests:
                habit.repeats += 1
            else:
                habit.requests, habit.repeats = self._requests, 1
        self._requests, self._is_regular, self._is_forecast = [], True, False
