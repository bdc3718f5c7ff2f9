"""The model that the checks train. Its kernels give the same result each time, also on a GPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_VOCABULARY, _ALPHABET = 256, 16
_ADAPTER_RANK = 16


class Network(nn.Module):
    """Called on rows of tokens, it returns the loss of predicting each from the one before.

    With `adapters`, all else is frozen, as in LoRA. The weights depend on the arguments alone.
    """

    def __init__(self, width: int = 64, layers: int = 2, *, adapters: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(_VOCABULARY, width)
        self.blocks = nn.ModuleList(_Block(width, adapters) for _ in range(layers))
        self.head = nn.Linear(width, _VOCABULARY)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not adapters or "adapter" in name)

    def forward(self, rows: Tensor) -> Tensor:
        x = self.tokens(rows[:, :-1])
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(x).float().flatten(0, 1), rows[:, 1:].flatten())


class _Block(nn.Module):
    def __init__(self, width: int, has_adapter: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.adapter = _adapter(width, 4 * width) if has_adapter else None

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        hidden = self.up(normed) if self.adapter is None else self.up(normed) + self.adapter(normed)
        result: Tensor = x + self.down(functional.gelu(hidden))
        return result


def _adapter(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, _ADAPTER_RANK, bias=False), nn.Linear(_ADAPTER_RANK, outputs, bias=False)
    )


def rows_of(rank: int, count: int, tokens: int) -> Tensor:
    """Each rank has tokens of its own, so that a gradient which gets lost shows in the result."""
    generator = torch.Generator().manual_seed(rank)
    letters = torch.randint(_ALPHABET, (count, tokens + 1), generator=generator)
    return (letters + rank * _ALPHABET) % _VOCABULARY
