"""The model and the micro-batch that the options of `zpp plan` describe."""

import argparse
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from zpp_train._cli.plan.configs import llama_of, read_config
from zpp_train._cli.plan.peak import Moment
from zpp_train._cli.plan.shapes import of_count, of_sizes

if TYPE_CHECKING:
    from zpp_train._cli.plan.meta_model import MetaModel

_TOKENS, _LORA_RANK = 4096, 8


class Workload:
    """A model on the meta device, or where none is needed or can be built, a sketch of one.

    `settings` are the arguments of `Config` that say how its tensors are stored.

    Attributes:
        windows: the count and length of a micro-batch's windows, or None for a sketch.
        notes: what the user should know of how the figures came about.
    """

    def __init__(self, arguments: argparse.Namespace, settings: Mapping[str, Any]) -> None:
        self.tokens: int = arguments.tokens or arguments.context or _TOKENS
        self.lora_rank = (arguments.lora_rank or _LORA_RANK) if arguments.lora else None
        self.windows: tuple[int, int] | None = None
        self.notes: list[str] = []
        self._on_gpu = arguments.backend == "nccl"
        self._meta: MetaModel | None = None
        needs_meta = arguments.lora or arguments.activation_checkpointing or arguments.context
        if arguments.model is not None:
            values, path = read_config(arguments.model)
            try:
                self._meta = self._built(values, arguments.model, settings)
            except ValueError as error:
                if needs_meta:
                    raise
                try:
                    self.model = of_sizes(values, path)
                except ValueError as second:
                    raise ValueError(f"{error}; and {second}. Give --parameters") from None
                self.notes.append(f"The shapes are an ordinary transformer's, since {error}.")
        elif needs_meta:
            self._meta = self._built(llama_of(arguments.parameters), "the model", settings)
        else:
            self.model = of_count(arguments.parameters)
        if self._meta is not None:
            self.model = self._meta.shapes
            self.windows = self._meta.windows(self.tokens, arguments.context)

    def trace(self, *, checkpoints: bool) -> list[Moment] | None:
        if self._meta is None or self.windows is None:
            return None
        try:
            return self._meta.trace(self.windows, checkpoints=checkpoints, on_gpu=self._on_gpu)
        except Exception as error:  # The model's code is not ours, and may need real values.
            reason = str(error).strip().partition("\n")[0]
            self.notes.append(f"The model did not run on the meta device: {reason}")
            return None

    def _built(
        self, values: Mapping[str, Any], name: str, settings: Mapping[str, Any]
    ) -> "MetaModel":
        with importlib.import_module("zpp_train._cli.main").lasting_objects():
            from zpp_train._base.config import Config
            from zpp_train._cli.plan.meta_model import MetaModel

            return MetaModel(values, name, Config(**settings), self.lora_rank)
