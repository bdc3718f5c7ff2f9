"""A job over four-bit weights. Run as a script under release 8f0e0be, it wrote `former-codes/`."""

from pathlib import Path

import torch
from torch import nn

import zpp_quant
import zpp_train

FOLDER = Path(__file__).with_name("former-codes")
EXACT = {"precision": "fp32", "weights": "exact", "gradients": "exact"}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.empty(2, 33, 33))

    def forward(self, x):
        return x @ self.up[0] + (x @ self.up[1]).relu()


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.tokens, self.head = nn.Embedding(35, 33), nn.Linear(33, 35, bias=False)
        self.head.weight = self.tokens.weight
        self.blocks = nn.Sequential(nn.Linear(33, 33), nn.Linear(33, 33))
        self.experts = Experts()
        self.requires_grad_(False)
        self.adapter = nn.Parameter(torch.empty(33))
        for at, p in enumerate(self.parameters(), seed):  # No version of torch changes these.
            p.data = (torch.arange(p.numel()) ** 2 * (37 + 2 * at) % 251 - 125).view_as(p) / 600

    def forward(self):
        x = self.tokens(torch.arange(9, device=self.adapter.device)) * self.adapter
        return self.head(self.experts(self.blocks(x))).square().mean()


def prepared(seed=0, **settings):
    model, config = Model(seed), zpp_train.Config(frozen="nf4", **EXACT, **settings)
    return zpp_train.prepare(model, torch.optim.SGD([model.adapter], 1, momentum=0.9), config)


def step(model, optimizer):
    model().backward()
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    step(*(job := prepared()))
    zpp_train.save(FOLDER / "whole", *job)
    zpp_train.save(FOLDER / "adapter", *job, include_frozen=False)
    zpp_quant.quantize_frozen(plain := Model(), "nf4")
    torch.save(plain.state_dict(), FOLDER / "state.pt")
