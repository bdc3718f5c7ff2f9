"""The shapes of a transformer's tensors, without the seconds that importing transformers takes."""

import importlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zpp_train._base.files import read_json_object

Shapes = list[tuple[int, ...]]
_GATED = "llama mistral mixtral qwen2 qwen3 qwen3_moe phi3 olmo2 granite smollm3 gemma gemma2"
# For each known model_type, the matrices of its MLP.
_MLP_MATRICES = dict.fromkeys(f"{_GATED} gemma3_text".split(), 3)
_MLP_MATRICES |= dict.fromkeys(("gpt2", "gpt_neox", "gptj", "opt", "phi"), 2)
_TIED_BY_DEFAULT = ("gpt2", "opt", "gemma", "gemma2", "gemma3_text", "smollm3")
_LEARNED_POSITIONS = ("gpt2", "opt")
_MAX_LAYERS = 10_000


@dataclass(frozen=True)
class Model:
    """`idle_parameters` are those of the experts that a token does not use."""

    own: Shapes
    block: Shapes
    layers: int
    idle_parameters: int = 0

    @property
    def shapes(self) -> Shapes:
        return self.own + self.block * self.layers

    @property
    def parameters(self) -> int:
        return _count(self.own) + _count(self.block) * self.layers

    @property
    def active_parameters(self) -> int:
        return self.parameters - self.idle_parameters

    @property
    def units(self) -> int:
        return self.layers + 1

    @property
    def gathered_parameters(self) -> int:
        return _count(self.own) + _count(self.block)


def of_count(parameters: int) -> Model:
    """Blocks of twelve square matrices, with a width of about 128 for each layer."""
    width = 2 ** max(6, round(math.log2(parameters * 128 / 12) / 3))
    block: Shapes = [(3 * width, width), (width, width), (4 * width, width), (4 * width, width)]
    layers, rest = divmod(parameters, _count(block))
    rows, rest = divmod(rest, width)
    return Model([(rows, width), (rest,)], block if layers else [], layers)


def of_hugging_face(source: str) -> Model:
    """From a config.json, its folder, or a name on the Hub. Biases are left out."""
    path = _config_file(source)
    config = read_json_object(path)
    if not isinstance(kind := config.get("model_type"), str) or kind not in _MLP_MATRICES:
        raise ValueError(
            f"{path} has the model_type {kind!r}; give --parameters for any but "
            f"{', '.join(sorted(_MLP_MATRICES))}"
        )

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
    mlp: Shapes = [(size(*inner, default=4 * width), width)] * _MLP_MATRICES[kind]
    experts = size("num_local_experts", "num_experts", default=1)
    idle = (experts - size("num_experts_per_tok", default=1)) * _count(mlp)
    if experts > 1:
        mlp = [(experts, *shape) for shape in mlp] + [(experts, width)]
    attention: Shapes = [(heads * head, width), (keys, width), (keys, width), (width, heads * head)]
    is_tied = config.get("tie_word_embeddings", kind in _TIED_BY_DEFAULT)
    own: Shapes = [(size("vocab_size"), width)] * (1 if is_tied else 2)
    if kind in _LEARNED_POSITIONS:
        own.append((size("max_position_embeddings", "n_positions"), width))
    if (layers := size("num_hidden_layers", "n_layer")) > _MAX_LAYERS:
        raise ValueError(f"{path} has {layers} layers; the limit is {_MAX_LAYERS}")
    return Model([*own, (width,)], [*attention, *mlp, (width,), (width,)], layers, idle * layers)


def _config_file(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists() or path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        return path / "config.json" if path.is_dir() else path
    try:
        return Path(
            importlib.import_module("huggingface_hub").hf_hub_download(source, "config.json")
        )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{source} is no file or folder, and its config.json could not be fetched from the "
            f"Hub: {reason}"
        ) from None


def _count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
