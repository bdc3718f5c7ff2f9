"""The scale of the backward that is running, which may reach another optimizer's parameters."""

from collections.abc import Iterator
from contextlib import contextmanager


class _Running:
    """One for the process, because autograd calls hooks on threads of its own."""

    def __init__(self) -> None:
        self.scale = 1.0
        self.scaled_backwards = 0

    @contextmanager
    def backward(self, scale: float) -> Iterator[None]:
        before, self.scale = self.scale, scale
        try:
            yield
        finally:
            self.scale = before
            self.scaled_backwards += scale != 1


running = _Running()
