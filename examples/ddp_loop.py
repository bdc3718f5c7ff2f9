"""Trains a small GPT on the bytes of a Python source file. Start it with torchrun."""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from zpp_train import Config, prepare

CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 4, 2
BATCH, ACCUM, PEAK_RATE, WARMUP = 8, 2, 3e-3, 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--eval-every", type=int, default=20)
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, inputs, targets):
        x = self.tokens(inputs) + self.places(torch.arange(CONTEXT, device=inputs.device))
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batch_of(text):
    starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
    rows = text[starts + torch.arange(CONTEXT + 1)].to(device)
    return rows[:, :-1], rows[:, 1:]


def learning_rate(step):
    """A linear warm-up, and then half a cosine."""
    if step < WARMUP:
        return PEAK_RATE * (step + 1) / WARMUP
    return PEAK_RATE * (1 + math.cos(math.pi * (step - WARMUP) / (args.steps - WARMUP))) / 2


@torch.no_grad()
def held_out_loss():
    gpt.eval()
    losses = [gpt(*batch_of(held_out)).item() for _ in range(4)]
    gpt.train()
    return sum(losses) / len(losses)


device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank = dist.get_rank()
torch.manual_seed(rank)

text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
training, held_out = text.tensor_split([len(text) * 9 // 10])

model = gpt = GPT().to(device)
matrices = [p for p in model.parameters() if p.dim() > 1]
vectors = [p for p in model.parameters() if p.dim() == 1]
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
opt = torch.optim.AdamW(groups, betas=(0.9, 0.95))
model, opt = prepare(model, opt, Config(stage=2, precision="fp32", accumulation_steps=ACCUM))

for step in range(args.steps):
    for group in opt.param_groups:
        group["lr"] = learning_rate(step)
    for micro_step in range(ACCUM):
        model.require_backward_grad_sync = micro_step == ACCUM - 1
        loss = model(*batch_of(training))
        (loss / ACCUM).backward()
    norm = opt.clip_grad_norm_(1.0)
    opt.step()
    opt.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.6f}, gradient norm {norm.item():.6f}")
        if (step + 1) % args.eval_every == 0:
            print(f"step {step}: held-out loss {held_out_loss():.6f}")

dist.destroy_process_group()
