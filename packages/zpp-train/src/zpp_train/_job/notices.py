"""What a rank tells the others as it ends, through the store, which no collective blocks."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import torch.distributed as dist

Kind = Literal["failed", "left", "closing"]


@dataclass(frozen=True)
class Notice:
    """`steps` and `collectives` are how many the rank took part in, if that is known."""

    reason: str
    steps: int | None = None
    collectives: int | None = None


class Board:
    """The job's notices, kept in the store. Only the first of each kind is ever read.

    torchrun's store outlives a restart, so without `has_new_keys` earlier notices are ignored.
    """

    def __init__(self, store: Any, *, has_new_keys: bool) -> None:
        # Use a separate connection: each serves one call at a time, and a call may block for long.
        self._store = store.clone()
        self._first_numbers = {
            kind: 1 + (0 if has_new_keys else self._store.add(f"zpp/{kind}", 0))
            for kind in get_args(Kind)
        }

    def post(self, kind: Kind, notice: Notice) -> bool:
        """Post `notice`, and return whether it is the first of its kind."""
        number: int = self._store.add(f"zpp/{kind}", 1)
        if is_first := number == self._first_numbers[kind]:
            self._store.set(f"zpp/{kind}/{number}", json.dumps(asdict(notice)))
        return bool(is_first)

    def first(self, kind: Kind) -> Notice | None:
        key = f"zpp/{kind}/{self._first_numbers[kind]}"
        return Notice(**json.loads(self._store.get(key))) if self._store.check([key]) else None


def has_server(store: Any) -> bool:
    """Whether it is a `TCPStore`, as under torchrun and with `MASTER_ADDR`."""
    return isinstance(without_prefixes(store), dist.TCPStore)  # type: ignore[attr-defined]


def without_prefixes(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store
