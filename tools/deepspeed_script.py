"""A DeepSpeed training script. `switch_from_deepspeed.py` runs it as it is, and with one change."""

import argparse
import json
from pathlib import Path

import deepspeed
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(16, 64), nn.Linear(64, 4)
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.stem(x.to(self.stem.weight.dtype))
        for block in self.blocks:
            x = x + block(x).tanh()
        return nn.functional.cross_entropy(self.head(x).float(), labels)


parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--own-optimizer", action="store_true")
args = parser.parse_args()
deepspeed.init_distributed()

torch.manual_seed(0)
model, inputs = Net(), torch.randn(8192, 16)
data = torch.utils.data.TensorDataset(inputs, inputs[:, :4].argmax(1))
optimizer = torch.optim.AdamW(model.parameters()) if args.own_optimizer else None
engine, optimizer, loader, scheduler = deepspeed.initialize(
    args, model, optimizer, model_parameters=model.parameters(), training_data=data
)

history = []
engine.train()
for x, labels in loader:
    loss = engine(x.to(engine.device), labels.to(engine.device))
    engine.backward(loss)
    is_boundary, rate = engine.is_gradient_accumulation_boundary(), engine.get_lr()[0]
    engine.step()
    norm = float(engine.get_global_grad_norm() or 0) if is_boundary else 0.0
    history.append([rate, loss.item(), norm, engine.global_steps - engine.skipped_steps])
    if engine.global_steps == args.steps:
        break
(args.output / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(history))
