"""Gradients on their way from a GPU to the host, which goes on launching work meanwhile."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _Download(NamedTuple):
    key: int
    values: Tensor
    arrival: torch.Event
    use: Callable[[Tensor], None]


class Downloads:
    """Asynchronous copies to the host. Their `use` callbacks run in the order of the starts."""

    def __init__(self) -> None:
        self._queue: deque[_Download] = deque()
        self._keys: set[int] = set()

    def start(self, key: int, values: Tensor, use: Callable[[Tensor], None]) -> None:
        """One download of each `key` is under way at a time, which bounds the pinned memory."""
        while self._queue and self._queue[0].arrival.query():
            self._use_oldest()
        if key in self._keys:
            self.finish()
        pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        pinned.copy_(values, non_blocking=True)
        arrival = torch.accelerator.current_stream(values.device).record_event()
        self._queue.append(_Download(key, pinned, arrival, use))
        self._keys.add(key)

    def finish(self) -> None:
        # Newest first: once a stream's newest copy is done, its older ones need no wait.
        for download in reversed(self._queue):
            download.arrival.synchronize()
        while self._queue:
            self._use_oldest()

    def clear(self) -> None:
        self._queue.clear()
        self._keys.clear()

    def _use_oldest(self) -> None:
        key, values, _, use = self._queue.popleft()
        self._keys.remove(key)
        use(values)
