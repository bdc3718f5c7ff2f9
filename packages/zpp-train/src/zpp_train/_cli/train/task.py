"""What `zpp train` trains, and on which tokens."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from zpp_train._cli.train.data import Batch, Corpus, byte_corpus
from zpp_train._cli.train.gpt import CONTEXT, GPT
from zpp_train._loading.initialization import Init

_WIDTH = 128
_LAYERS = 2


@dataclass(frozen=True)
class Task:
    """`loss` is a mean over tokens. `base_checksum` tells apart the models that runs start from.

    All ranks call `try_model` before the first step, so that its trial forwards never run inside a
    step on some ranks alone, which would change the order in which gradients are summed.
    """

    name: str
    model: nn.Module
    loss: Callable[[Batch], Tensor]
    corpus: Corpus
    token_name: str
    held_out_windows: int
    pretrained: Path | None = None
    save_tokenizer: Callable[[Path], object] | None = None
    base_checksum: str | None = None
    init: Init | None = None
    try_model: Callable[[Batch], object] = lambda _: None


def demo(arguments: argparse.Namespace) -> Task:
    corpus = byte_corpus(arguments.text, CONTEXT, arguments.seed)
    torch.manual_seed(arguments.seed)
    model = GPT(_WIDTH, _LAYERS)
    return Task(
        "a GPT", model, lambda batch: model(batch.joined()), corpus, "byte", held_out_windows=512
    )
