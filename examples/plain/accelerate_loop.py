"""Trains a small network to tell three spirals apart. Start it with torchrun."""

import argparse
import math

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--mixed-precision", choices=["no", "bf16", "fp16"], default="no")
parser.add_argument("--output", help="a folder for the trained weights")
args = parser.parse_args()


def spirals(count):
    labels, radii = torch.randint(3, (count,)), torch.rand(count)
    angles = 2 * math.pi * labels / 3 + 4 * radii + 0.2 * torch.randn(count)
    return TensorDataset(radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1), labels)


accelerator = Accelerator(
    cpu=not torch.cuda.is_available(),
    mixed_precision=args.mixed_precision,
    gradient_accumulation_steps=2,
)
set_seed(0)
training = DataLoader(spirals(600), batch_size=32, shuffle=True)
held_out = DataLoader(spirals(150), batch_size=32)

model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(training))
model, optimizer, training, held_out, scheduler = accelerator.prepare(
    model, optimizer, training, held_out, scheduler
)

for epoch in range(args.epochs):
    model.train()
    for points, labels in training:
        with accelerator.accumulate(model):
            loss = F.cross_entropy(model(points), labels)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    model.eval()
    losses = []
    for points, labels in held_out:
        with torch.no_grad():
            each = F.cross_entropy(model(points), labels, reduction="none")
        losses.append(accelerator.gather_for_metrics(each))
    accelerator.print(f"epoch {epoch}: loss {loss:.6f}, held out {torch.cat(losses).mean():.6f}")

if args.output:
    accelerator.save_model(model, args.output)
accelerator.end_training()
