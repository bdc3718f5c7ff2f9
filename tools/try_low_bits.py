"""Ideas for the lowest formats, tried on a simulation of two nodes in one process."""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from zpp_core import travels_exact
from zpp_quant import quantize
from zpp_train._cli.train.command import _rate
from zpp_train._cli.train.gpt import CONTEXT, GPT
from zpp_train._cli.train.text import Corpus, read_text

# The factor that turns an unbiased estimate of a Gaussian into the one with the least error.
SHRINK = {"rot1": 0.6366, "rot2": 0.8825}
MIX_FOUR = torch.tensor([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2


@dataclass(frozen=True)
class Variant:
    format: str = "rot1"
    shrinks_differences: bool = False
    half_scales: bool = False
    wide_rotation: bool = False
    embeddings: str | None = None


VARIANTS = {
    "exact": Variant("exact"),
    "rot1": Variant(),
    "rot1, shrunk differences": Variant(shrinks_differences=True),
    "rot1, bf16 scales": Variant(half_scales=True),
    "rot1, 128-point rotation": Variant(wide_rotation=True),
    "rot1, int4 embeddings": Variant(embeddings="int4"),
}


def rounded(values: Tensor, format: str, variant: Variant, seed: int) -> Tensor:
    if format == "exact":
        return values
    signs = torch.randint(2, (4, 32), generator=torch.Generator().manual_seed(seed)) * 2 - 1
    if variant.wide_rotation:
        values = (MIX_FOUR @ (values.view(-1, 4, 32) * signs)).flatten()
    codes = quantize(values, format, rotate=True, seed=seed)
    if variant.half_scales:
        codes.scales.copy_(codes.scales.bfloat16())
    result = codes.dequantize()
    return (
        (MIX_FOUR @ result.view(-1, 4, 32) * signs).flatten() if variant.wide_rotation else result
    )


def held_out_loss(variant: Variant, text: bytes, seed: int, steps: int) -> float:
    torch.manual_seed(seed)
    model, corpus = GPT(128, 2), Corpus.of_bytes(text, CONTEXT, seed)
    copies = list(model.parameters())
    masters = [copy.detach().flatten().clone() for copy in copies]
    formats = [
        "exact"
        if travels_exact(p.shape)
        else ("blocks" not in n and variant.embeddings) or variant.format
        for n, p in model.named_parameters()
    ]
    adamw = torch.optim.AdamW(masters, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        by_node = [torch.autograd.grad(model(part), copies) for part in corpus.sample(32).chunk(2)]
        for at, (master, format) in enumerate(zip(masters, formats, strict=True)):
            (own, sent), (other, others_own) = (node[at].flatten().chunk(2) for node in by_node)
            crossed = rounded(torch.cat([other, sent]), format, variant, 1000 * step + at)
            master.grad = (torch.cat([own, others_own]) + crossed) / 2
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        adamw.param_groups[0]["lr"] = 2e-3 * _rate(step, steps)
        adamw.step()
        for at, (copy, master, format) in enumerate(zip(copies, masters, formats, strict=True)):
            flat, factor = copy.data.view(-1), SHRINK.get(format, 1)
            difference = rounded(master - flat, format, variant, 1000 * step + 500 + at)
            flat.add_(difference, alpha=factor if variant.shrinks_differences else 1)
    with torch.no_grad():
        return float(model(corpus.held_out(512)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    text, exact = read_text(arguments.text), None
    for name, variant in VARIANTS.items():
        losses = [held_out_loss(variant, text, s, arguments.steps) for s in range(arguments.seeds)]
        exact = exact or losses
        changes = [100 * (loss / base - 1) for loss, base in zip(losses, exact, strict=True)]
        each = ", ".join(f"{change:+.2f}" for change in changes)
        print(f"{name:<28}{statistics.mean(changes):+.2f}%  ({each})", flush=True)


if __name__ == "__main__":
    main()
