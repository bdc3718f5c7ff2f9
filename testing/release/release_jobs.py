"""The jobs whose files are pinned. Those files belong to these models, so never change them.

Each `write_*` function is run once, by a release, and returns what its tests expect.
"""

import hashlib
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import zpp_optim
import zpp_quant
import zpp_train

PINNED = Path(__file__).with_name("pinned")
RELEASES = sorted(PINNED.glob("*/"))

# The nodes, the ranks in each, and the settings of the job that saves.
CHECKPOINTS = {
    "node": (2, 2, {}),
    "stage-2": (1, 2, {"stage": 2, "precision": "fp32"}),
    "world": (2, 1, {"layout": "world"}),
}
EXACT = {"precision": "fp32", "weights": "exact", "gradients": "exact"}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
FROZEN_FORMATS = ("int8", "nf4")


def pattern(shape, seed):
    """Values from -1 to 1 that no random generator, and so no version of torch, can change."""
    count = torch.Size(shape).numel()
    return ((torch.arange(1, count + 1) ** 2 * (37 + 2 * seed) % 251 - 125) / 128).view(shape)


def filled(model, seed):
    with torch.no_grad():
        for at, parameter in enumerate(model.parameters()):
            parameter.copy_(pattern(parameter.shape, seed + at) / 3)
    return model


def digests(tensors):
    """A short text for each tensor, which changes with its dtype, its shape or any bit."""
    found = {}
    for name, tensor in tensors.items():
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        data += f"{tensor.dtype} {list(tensor.shape)}".encode()
        found[name] = hashlib.sha256(data).hexdigest()[:10]
    return found


class Model(nn.Module):
    """The tied matrix is just large enough to travel quantized, and its rows shard unevenly."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(33, 32), nn.Linear(32, 33)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 32).requires_grad_(False), nn.Tanh(), norm(32))
            for norm in (nn.BatchNorm1d, nn.LayerNorm)
        )
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + block(x)
        logits = self.head(x).float() * self.temperature
        return nn.functional.cross_entropy(logits, tokens.roll(1))


def batch(number):
    return (torch.arange(24) ** 2 + torch.arange(24) * number + number) % 33


def prepared(settings, seed=50, lr=0.5):
    """By default with other weights and another rate than those that were saved."""
    model = filled(Model(), seed)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.dim() == 2]},
        {"params": [parameter for parameter in trained if parameter.dim() < 2], "weight_decay": 0},
    ]
    config = zpp_train.Config(frozen="int8", **settings)
    return zpp_train.prepare(model, torch.optim.AdamW(groups, lr=lr), config)


def job_state(model, optimizer):
    """This rank's. It draws from the random generators."""
    return {
        "masters": digests(zpp_train.full_state_dict(model, optimizer)),
        "weights": digests(zpp_train.full_state_dict(model)),
        "buffers": digests(dict(model.blocks[0][2].named_buffers())),
        "rates": [group["lr"] for group in optimizer.param_groups],
        "loss_scale": optimizer.loss_scale,
        "random": [random.random(), float(np.random.rand()), torch.rand(()).item()],
    }


def trained_state(model, optimizer):
    """Every third element of each trained parameter, to keep the record small."""
    state = zpp_train.full_state_dict(model, optimizer)
    names = sorted(name for name, each in Model().named_parameters() if each.requires_grad)
    return torch.cat([state[name].flatten()[::3] for name in names]) if state else None


def own_extra():
    return {"rank": dist.get_rank(), "data": {"files": ["a", "b"], "at": (3, 0.5), "seen": {7}}}


def seed_generators():
    """With small numbers, since these states are most of a rank's file."""
    words = [(at + dist.get_rank()) % 256 for at in range(624)]
    random.setstate((3, (*words, 0), None))
    np.random.set_state(("MT19937", words, 5))
    torch.manual_seed(dist.get_rank())


def write_checkpoint(folder, settings):
    seed_generators()
    model, optimizer = prepared(settings, seed=0, lr=0.01)
    for step in range(3):
        optimizer.backward(model(batch(4 * step + dist.get_rank())))
        optimizer.step()
    zpp_train.save(folder, model, optimizer, extra=own_extra())
    return job_state(model, optimizer)


def step_from_checkpoint(folder, settings):
    """The state before and after. All ranks take one batch, so their number does not matter."""
    model, optimizer = prepared(EXACT | settings)
    zpp_train.load(folder, model, optimizer)
    loaded = digests(zpp_train.full_state_dict(model, optimizer))
    optimizer.backward(model(batch(20)))
    optimizer.step()
    return loaded, trained_state(model, optimizer)


def new_engine(stage, precision, seed=50):
    schedule = {"warmup_max_lr": 0.02, "warmup_num_steps": 2, "total_num_steps": 10}
    config = {
        "train_micro_batch_size_per_gpu": 24,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.02, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        "zero_optimization": {"stage": stage},
    }
    return zpp_train.initialize(model=filled(Model(), seed), config=config | precision)[0]


def engine_step(engine, number, factor=1.0):
    for micro_batch in range(2):
        engine.backward(engine(batch(number + micro_batch)) * factor)
        engine.step()


def engine_progress(engine):
    counters = ("global_steps", "skipped_steps", "micro_steps", "global_samples")
    return {name: getattr(engine, name) for name in counters} | {"rates": engine.get_lr()}


def write_engine(folder):
    seed_generators()
    engine = new_engine(2, FP16, seed=0)
    for step, factor in enumerate((1.0, torch.inf, 1.0, 1.0)):
        engine_step(engine, 2 * step, factor)
    engine.save_checkpoint(folder, client_state=own_extra())
    return job_state(engine.module, engine.optimizer) | engine_progress(engine)


def step_from_engine(folder, stage):
    engine = new_engine(stage, {})
    engine.load_checkpoint(folder)
    engine_step(engine, 20)
    return engine_progress(engine), trained_state(engine.module, engine.optimizer)


def wrapped(stage, seed=50, lr=0.5):
    weights = nn.ParameterList([torch.zeros(3, 5).half(), torch.zeros(7), torch.zeros(())])
    first, *others = filled(weights, seed)
    adamw = torch.optim.AdamW([{"params": [first]}, {"params": others, "lr": 2 * lr}], lr=lr)
    scaler = zpp_optim.DynamicLossScaler(initial_scale=64, window=3)
    options = {"stage": stage, "loss_scaler": scaler, "bucket_elements": 8}
    return weights, zpp_optim.MixedPrecisionOptimizer(adamw, **options)


def wrapped_step(weights, optimizer, number):
    optimizer.backward(sum((weight * pattern(weight.shape, number)).sum() for weight in weights))
    optimizer.step()


def wrapped_states(weights, optimizer):
    """Now and after one more step, which ends the scaler's window. The norm shows the masters."""

    def state():
        values = torch.cat([weight.detach().float().flatten() for weight in weights])
        return [*values.tolist(), optimizer.weight_norm(), optimizer.loss_scale]

    before = state()
    wrapped_step(weights, optimizer, 20)
    return before + state()


def write_optimizer(folder, stage):
    weights, optimizer = wrapped(stage, seed=0, lr=0.01)
    for step in range(3):
        wrapped_step(weights, optimizer, 2 * step + dist.get_rank())
    torch.save(optimizer.state_dict(), folder / f"optimizer-{stage}-{dist.get_rank()}.pt")
    return wrapped_states(weights, optimizer)


def frozen_layers(format, seed=50):
    layers = nn.Sequential(nn.Embedding(26, 40), nn.Linear(40, 26))
    layers[1].weight = layers[0].weight
    zpp_quant.quantize_frozen(filled(layers, seed).requires_grad_(False), format, block_size=32)
    return layers


def dense_state(layers):
    zpp_quant.dequantize_frozen(layers)
    return digests(layers.state_dict())


def write_frozen(folder, format):
    layers = frozen_layers(format, seed=0)
    torch.save(layers.state_dict(), folder / f"frozen-{format}.pt")
    return dense_state(layers)


def quantized_state(tensor):
    settings = {name: getattr(tensor, name) for name in ("format", "block_size", "rotate", "seed")}
    return settings | digests({"values": tensor.dequantize()})


def write_quantized(folder):
    values = pattern((2, 3, 70), 0).bfloat16()
    tensor = zpp_quant.quantize(values, "int4", 64, rotate=True, seed=2**63 + 5)
    (folder / "quantized.bin").write_bytes(tensor.pack().numpy().tobytes())
    torch.save(tensor, folder / "quantized.pt")
    return quantized_state(tensor)
