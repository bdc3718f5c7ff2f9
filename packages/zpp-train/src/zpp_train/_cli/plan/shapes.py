"""The shapes of a model's tensors, unit by unit, and sketches of them that need no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Shapes = list[tuple[int, ...]]
# A config with one of these has layer norms, and such models have no gate in their MLP.
_LAYER_NORM_KEYS = {"layer_norm_eps", "layer_norm_epsilon", "n_embd", "ffn_dim", "rotary_pct"}


@dataclass(frozen=True)
class Unit:
    """`frozen` tensors are dense. `codes` are the parts of quantized ones, in rows and bytes."""

    trained: Shapes
    frozen: Shapes = field(default_factory=list)
    codes: Shapes = field(default_factory=list)

    def whole_bytes(self, element_bytes: int) -> int:
        return (count(self.trained) + count(self.frozen)) * element_bytes + count(self.codes)


@dataclass(frozen=True)
class Model:
    """`own` has what lies in no block. `idle_parameters` are the experts that a token skips."""

    own: Unit
    blocks: Sequence[Unit]
    parameters: int
    idle_parameters: int = 0

    @classmethod
    def of_layers(cls, own: Shapes, block: Shapes, layers: int, idle: int = 0) -> "Model":
        """A model whose blocks are alike, and whose tensors are all trained."""
        return cls(Unit(own), [Unit(block)] * layers, count(own) + count(block) * layers, idle)

    @property
    def units(self) -> list[Unit]:
        return [self.own, *self.blocks]

    @property
    def shapes(self) -> Shapes:
        """Of the trained tensors."""
        return [shape for unit in self.units for shape in unit.trained]

    @property
    def frozen_shapes(self) -> Shapes:
        return [shape for unit in self.units for shape in unit.frozen]

    @property
    def code_shapes(self) -> Shapes:
        return [shape for unit in self.units for shape in unit.codes]

    @property
    def trained_parameters(self) -> int:
        return count(self.shapes)

    @property
    def gathered_parameters(self) -> int:
        """The trained parameters of the root unit and the largest block."""
        return count(self.own.trained) + max((count(b.trained) for b in self.blocks), default=0)


def of_count(parameters: int) -> Model:
    """A sketch of a transformer: 12 × width² parameters a block, and a width of 128 × layers."""
    width = 2 ** max(6, round(math.log2(parameters * 128 / 12) / 3))
    block: Shapes = [(3 * width, width), (width, width), (4 * width, width), (4 * width, width)]
    layers, rest = divmod(parameters, count(block))
    rows, rest = divmod(rest, width)
    return Model.of_layers([(rows, width), (rest,)], block, layers)


def of_sizes(config: Mapping[str, Any], path: Path) -> Model:
    """An ordinary transformer with the sizes in a config.json, without biases and positions."""

    def size(*names: str, default: int | None = None) -> int:
        value: Any = next((config[name] for name in names if config.get(name) is not None), default)
        if type(value) is not int or not 0 < value < 2**31:
            raise ValueError(
                f"{names[0]} in {path} is {value!r}; it must be a whole number of at least 1"
            )
        return value

    width, heads = size("hidden_size", "n_embd"), size("num_attention_heads", "n_head")
    head = size("head_dim", default=width // heads)
    keys = size("num_key_value_heads", default=heads) * head
    inner = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
    matrices = 3 if _LAYER_NORM_KEYS.isdisjoint(config) else 2
    mlp: Shapes = [(size(*inner, default=4 * width), width)] * matrices
    experts = size("num_local_experts", "num_experts", default=1)
    idle = (experts - size("num_experts_per_tok", default=1)) * count(mlp)
    if experts > 1:
        mlp = [(experts, *shape) for shape in mlp] + [(experts, width)]
    attention: Shapes = [(heads * head, width), (keys, width), (keys, width), (width, heads * head)]
    # transformers 4 saves this key only where it is false.
    embeddings = 1 if config.get("tie_word_embeddings", True) else 2
    own: Shapes = [*[(size("vocab_size"), width)] * embeddings, (width,)]
    layers = size("num_hidden_layers", "n_layer")
    return Model.of_layers(own, [*attention, *mlp, (width,), (width,)], layers, idle * layers)


def count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
