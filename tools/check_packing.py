"""Packed samples against separate ones, on tiny models of Hugging Face's causal architectures.

It exits with 1 if a loss or a gradient differs. "Unguarded" is the error that packing would give
if `zpp train` did not try the model first.
"""

import sys
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor

from architecture_models import ARCHITECTURES, WORDS, build, with_values
from zpp_train._cli.train.data import Batch, NextTokenLoss, Window
from zpp_train._cli.train.data.corpus import IGNORED
from zpp_train._cli.train.data.packing import Piece

LENGTHS, CONTEXT, MOST_ERROR = ((13, 7, 3, 1), (9, 9)), 24, 1e-4


def packed_and_separate() -> tuple[Batch, list[Tensor]]:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.zeros(len(LENGTHS), CONTEXT, dtype=torch.int64)
    targets, positions, samples = torch.full_like(inputs, IGNORED), inputs.clone(), []
    for row, lengths in enumerate(LENGTHS):
        at = 0
        for length in lengths:
            sample = torch.randint(WORDS.start, WORDS.stop, (length + 1,), generator=generator)
            inputs[row, at : at + length], targets[row, at : at + length] = sample[:-1], sample[1:]
            positions[row, at:] = torch.arange(CONTEXT - at)
            samples.append(sample)
            at += length
    windows = [Window([Piece(0, length, length) for length in lengths]) for lengths in LENGTHS]
    return Batch(windows, inputs, targets, positions), samples


def flat(loss: Tensor, model: Any) -> Tensor:
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([each.flatten() for each in gradients])


def check(name: str, batch: Batch, samples: list[Tensor]) -> bool:
    model = with_values(name).eval()  # In training, the loss also has the routers' imbalance.
    logits = torch.cat([model(each[None, :-1], use_cache=False).logits[0] for each in samples])
    expected = torch.nn.functional.cross_entropy(logits, torch.cat([s[1:] for s in samples]))
    gradient = flat(expected, model)

    def error(loss: Tensor) -> float:
        of_gradient = (flat(loss, model) - gradient).norm() / gradient.norm()
        return float(torch.maximum(of_gradient, (loss / expected - 1).abs()).detach())

    loss, unguarded = NextTokenLoss(model), NextTokenLoss(model)
    found, packs = error(loss(batch)), loss.can_pack(batch)
    unguarded._keeps_pieces_apart = True
    way = "packed" if packs else f"a row each; unguarded {error(unguarded(batch)):.0e}"
    # Pre-training tries a model as it is initialized, and in bf16.
    is_fooled = not packs and NextTokenLoss(build(name).bfloat16()).can_pack(batch)
    print(f"{name:14} {found:.0e}  {way}{'; THE TRIAL MISSES IT IN BF16' * is_fooled}", flush=True)
    return found <= MOST_ERROR and not is_fooled


def main() -> int:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    names = sys.argv[1:] or [name for name, a in ARCHITECTURES.items() if a.auto == "CausalLM"]
    passed = [check(name, *packed_and_separate()) for name in names]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
