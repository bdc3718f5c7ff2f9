"""A small GPT over bytes, for the demo and the benchmark."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64
_VOCABULARY = 256
_HEAD_SIZE = 32


class GPT(nn.Module):
    """Called on windows of `CONTEXT + 1` bytes, it returns the loss of predicting each next one."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = _LayerNorm(width)
        self.head = _Linear(width, _VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        for parameter in self.blocks.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
        # Smaller embeddings leave a short run on a plateau, whose end is a matter of luck.
        nn.init.normal_(self.tokens.weight, std=0.1)
        nn.init.normal_(self.positions.weight, std=0.1)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1]) + self.positions.weight
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x)).float()
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = _LayerNorm(width)
        self.qkv = _Linear(width, 3 * width, bias=False)
        self.projection = _Linear(width, width, bias=False)
        self.mlp_norm = _LayerNorm(width)
        self.up = _Linear(width, 4 * width, bias=False)
        self.down = _Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, _HEAD_SIZE))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        return result


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(_widened(x), _widened(self.weight))


class _LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = _widened(self.weight), _widened(self.bias)
        return functional.layer_norm(_widened(x), self.normalized_shape, weight, bias)


def _widened(tensor: Tensor) -> Tensor:
    """Compute in fp32 on CPUs, many of which multiply bf16 matrices 5 to 50 times slower."""
    return tensor.to(torch.float32) if tensor.is_cpu else tensor
