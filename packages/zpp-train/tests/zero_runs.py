"""The jobs that DeepSpeed ran to write zero-checkpoints/, and that zpp goes on with.

tools/write_deepspeed_checkpoints.py runs them with the real DeepSpeed.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FOLDER = Path(__file__).with_name("zero-checkpoints")
SAMPLES, TOKENS, WIDTH = 12, 11, 6
STEPS_BEFORE, STEPS_AFTER = 5, 4
# Of fp16's loss. In step 6 the scale doubles, and DeepSpeed unscales by the new one.
FACTORS = {1: math.inf, 2: math.inf, 6: 0, 7: math.inf}
WARM_UP = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 3, "total_num_steps": 12}}
WARM_UP["params"] |= {"warmup_min_lr": 0.005, "warmup_max_lr": 0.03}


class Net(nn.Module):
    """Its sizes divide by no number of ranks."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.frozen = nn.Linear(WIDTH, 5).requires_grad_(False)
        self.twice = nn.ModuleList([nn.Linear(5, 5)] * 2)
        self.up = nn.Linear(5, WIDTH)
        self.head = nn.Linear(WIDTH, TOKENS)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(5))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        self.calls += 1
        x = self.frozen(self.embedding(tokens))
        for layer in self.twice:
            x = layer(x + self.shift.to(x.dtype)).tanh()
        logits = self.head(self.up(x)).float()
        return nn.functional.cross_entropy(logits, (tokens + 1) % TOKENS)


@dataclass(frozen=True)
class Run:
    """With no `optimizer`, the config has Adam, which is DeepSpeed's own FusedAdam."""

    ranks: int
    zero: dict
    precision: str = "fp32"
    optimizer: str | None = "AdamW"
    has_torch_scheduler: bool = False
    excludes_frozen: bool = False
    more: dict = field(default_factory=dict)

    def arguments(self, model):
        """Those of `initialize`."""
        config = {"train_batch_size": SAMPLES, "zero_optimization": self.zero} | self.more
        config["zero_allow_untested_optimizer"] = True
        config["bf16"] = {"enabled": self.precision == "bf16"}
        config["fp16"] = {"enabled": self.precision == "fp16", "initial_scale_power": 8}
        config["fp16"]["loss_scale_window"] = 3
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.dim() > 1], "weight_decay": 0.1},
            *([] if self.has_torch_scheduler else [{"params": []}]),  # DeepSpeed fails with both.
            {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0},
        ]
        arguments = {"model": model, "config": config}
        if self.optimizer is None:
            config["optimizer"] = {"type": "Adam", "params": {"lr": 0.03, "eps": 1e-4}}
            arguments["model_parameters"] = groups
        else:
            own = {"momentum": 0.9} if self.optimizer == "SGD" else {"eps": 1e-4}
            arguments["optimizer"] = getattr(torch.optim, self.optimizer)(groups, lr=0.03, **own)
        if self.has_torch_scheduler:
            arguments["lr_scheduler"] = torch.optim.lr_scheduler.LambdaLR(
                arguments["optimizer"], lambda step: 0.9**step
            )
        else:
            config["scheduler"] = WARM_UP
        return arguments


RUNS = {
    "stage-1": Run(3, {"stage": 1}, optimizer="SGD", excludes_frozen=True),
    "stage-2": Run(
        2, {"stage": 2, "round_robin_gradients": True, "parameter_alignment": True}, optimizer=None
    ),
    "stage-3": Run(3, {"stage": 3, "sub_group_size": 20}, has_torch_scheduler=True),
    "stage-1-bf16": Run(2, {"stage": 1}, "bf16", more={"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage-2-fp16": Run(2, {"stage": 2, "elastic_checkpoint": True}, "fp16"),
    "stage-3-bf16": Run(2, {"stage": 3}, "bf16"),
}


def train(engine, steps):
    """For each step, the mean loss over all ranks, and then the rate and the loss scale."""
    history, rank, ranks = [], dist.get_rank(), dist.get_world_size()
    for step in steps:
        tokens = torch.randint(TOKENS, (SAMPLES,), generator=torch.Generator().manual_seed(step))
        loss = engine(tokens.chunk(ranks)[rank].to(engine.device))
        engine.backward(loss * (FACTORS.get(step, 1) if engine.fp16_enabled() else 1))
        engine.step()
        dist.all_reduce(total := loss.detach().clone())
        scale = engine.optimizer.loss_scale if engine.fp16_enabled() else 1
        history.append([total.item() / ranks, engine.get_lr()[0], float(scale)])
    return history
