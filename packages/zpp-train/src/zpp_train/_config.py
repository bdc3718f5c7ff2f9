"""The settings of a job."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
WIRE_FORMATS = ("auto", "exact", "int8", "int4")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are the recommended set-up. Every rank must give the same values.

    Attributes:
        layout: "node" shards the model inside each node, and the masters over all ranks.
        precision: the dtype of the weights that the model computes with.
        weights: the wire format of weight differences. "auto" is int4, or exact on one node.
        gradients: the wire format of rotated gradients. "auto" is int4, or exact on one node.
        frozen: the storage format of frozen weights. None keeps them in `precision`.
        accumulation_steps: the number of `optimizer.backward` calls in a step. If given, gradients
            leave the node during the last of them.
        max_grad_norm: the global norm to which gradients are clipped.
        ranks_per_node: overrides torchrun's LOCAL_WORLD_SIZE.
    """

    layout: str = "node"
    precision: str = "bf16"
    weights: str = "auto"
    gradients: str = "auto"
    frozen: str | None = None
    accumulation_steps: int | None = None
    max_grad_norm: float | None = None
    ranks_per_node: int | None = None

    def __post_init__(self) -> None:
        _check_choice("layout", self.layout, ("node",))
        _check_choice("precision", self.precision, tuple(DTYPES))
        _check_choice("weights", self.weights, WIRE_FORMATS)
        _check_choice("gradients", self.gradients, WIRE_FORMATS)
        _check_choice("frozen", self.frozen, (None,))
        _check_count("accumulation_steps", self.accumulation_steps)
        _check_count("ranks_per_node", self.ranks_per_node)
        norm = self.max_grad_norm
        if norm is not None and (
            isinstance(norm, bool) or not isinstance(norm, int | float) or not norm > 0
        ):
            raise ValueError(
                f"max_grad_norm is {norm!r}; it must be a positive number, or None for no clipping"
            )


def wire_format(setting: str, nodes: int) -> str:
    if setting == "auto":
        return "int4" if nodes > 1 else "exact"
    return setting


def _check_choice(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(
            f"{name} is {value!r}; this version supports {', '.join(map(repr, allowed))}"
        )


def _check_count(name: str, value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{name} is {value!r}; it must be a whole number of at least 1, or None")
