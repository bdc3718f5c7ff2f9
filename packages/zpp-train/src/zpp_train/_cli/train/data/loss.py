"""The loss of a Hugging Face model on packed windows, whose pieces must not see each other.

transformers keeps attention inside a piece if `position_ids` start again with each. But some
architectures ignore `position_ids`, and a recurrence or a convolution runs across the pieces
regardless. Which models leak depends on the version of transformers, so the model itself is tried.
If it fails, each piece gets a row of its own, which gives the same loss in more time.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from zpp_train._cli.train.data.corpus import IGNORED, Batch

_PROBE_TOKENS = 16
# As a fraction of the largest logit. Mixtures of experts round differently when other tokens
# change.
_PROBE_TOLERANCE = 1e-5


class NextTokenLoss:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._keeps_pieces_apart: bool | None = None

    def __call__(self, batch: Batch) -> Tensor:
        """The mean over the tokens that carry loss."""
        if all(len(window.pieces) == 1 for window in batch.windows):
            total = self._sum(batch.inputs, batch.targets)
        elif self.can_pack(batch):
            total = self._sum(batch.inputs, batch.targets, position_ids=batch.positions)
        else:
            total = torch.stack([self._sum(*rows) for rows in _unpacked(batch)]).sum()
        return total / batch.counted

    def can_pack(self, batch: Batch) -> bool:
        """The first call tries the model, on the device of `batch` and within its width."""
        if self._keeps_pieces_apart is None:
            self._keeps_pieces_apart = self._takes_positions and self._passes_probe(batch)
        return self._keeps_pieces_apart

    def _logits(self, inputs: Tensor, **positions: Tensor) -> Tensor:
        logits: Tensor = self._model(input_ids=inputs, use_cache=False, **positions).logits
        return logits.float()

    def _sum(self, inputs: Tensor, targets: Tensor, **positions: Tensor) -> Tensor:
        output = self._model(input_ids=inputs, use_cache=False, **positions)
        logits = output.logits.float().flatten(0, 1)
        total = functional.cross_entropy(logits, targets.flatten(), reduction="sum")
        # A mixture of experts has this if its config says output_router_logits.
        if self._model.training and (imbalance := getattr(output, "aux_loss", None)) is not None:
            total = total + self._imbalance_weight * imbalance * (targets != IGNORED).sum()
        return total

    @cached_property
    def _imbalance_weight(self) -> float:
        holders = self._model, self._model.config.get_text_config()
        names = "router_aux_loss_coef", "aux_loss_coef"
        return float(next(getattr(h, n) for h in holders for n in names if hasattr(h, n)))

    @cached_property
    def _takes_positions(self) -> bool:
        model = self._model
        base = model.get_base_model() if hasattr(model, "peft_config") else model
        return "position_ids" in inspect.signature(base.forward).parameters

    @torch.no_grad()
    def _passes_probe(self, batch: Batch) -> bool:
        """Whether positions count from 0, and keep a second piece from depending on the first.

        As a control, it must depend on the first without positions. Otherwise these weights could
        hide a leak that appears as they train.
        """
        half = min(_PROBE_TOKENS, batch.inputs.shape[1]) // 2
        counting = torch.arange(2 * half, device=batch.inputs.device)[None]
        vocabulary = self._model.config.get_text_config().vocab_size
        inputs = (counting + _PROBE_TOKENS) % vocabulary
        changed = (inputs + _PROBE_TOKENS * (counting < half) + (counting < half)) % vocabulary
        was_training = self._model.training
        self._model.eval()
        try:
            plain, counted = self._logits(inputs), self._logits(inputs, position_ids=counting)
            is_telling = not _is_close(plain[:, half:], self._logits(changed)[:, half:])
            first, second = (
                self._logits(each, position_ids=counting % half)[:, half:]
                for each in (inputs, changed)
            )
        finally:
            self._model.train(was_training)
        return is_telling and _is_close(plain, counted) and _is_close(first, second)


def _is_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= _PROBE_TOLERANCE * first.abs().max())


def _unpacked(batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs and targets, with a row for each piece. Padding at most doubles a row."""
    groups: defaultdict[int, list[tuple[int, slice]]] = defaultdict(list)
    for row, window in enumerate(batch.windows):
        at = 0
        for piece in window.pieces:
            groups[(piece.length - 1).bit_length()].append((row, slice(at, at + piece.length)))
            at += piece.length
    for places in groups.values():
        inputs, targets = ([each[at] for at in places] for each in (batch.inputs, batch.targets))
        yield (
            pad_sequence(inputs, batch_first=True),
            pad_sequence(targets, batch_first=True, padding_value=IGNORED),
        )
