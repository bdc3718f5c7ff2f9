"""HOST:PORT, as users write it."""

from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, name: str, text: object) -> "Address":
        """`name` is that of the setting, for the error."""
        with suppress(ValueError):
            parts = urlsplit(f"//{text}")
            if parts.netloc == text and parts.hostname and parts.port and parts.username is None:
                return cls(parts.hostname, parts.port)
        raise ValueError(f"{name} is {text!r}; it must be HOST:PORT, such as 10.0.0.1:29510")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
