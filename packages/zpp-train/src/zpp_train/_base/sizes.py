"""The sizes of the parts in which tensors are read and sent."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """Tests make these small, so that their small tensors span several parts.

    Attributes:
        bucket_elements: of a bucket that crosses between nodes, or None for `Partition`'s choice.
        piece_elements: how much of a tensor is read, or broadcast, at a time while loading.
    """

    bucket_elements: int | None = None
    piece_elements: int = 1 << 20
