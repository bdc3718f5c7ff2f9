"""Check zpp against the real DeepSpeed, on two nodes of two CPU ranks. Exits with 1 on a miss.

(a) DeepSpeed's ZeRO 1 and 2 give the same losses and norms with `patch_fp16_optimizer` as without.
(b) zpp's exact stages follow DeepSpeed's fp32 losses and gradient norms.
"""

import logging
import math
import sys
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import zpp_optim
import zpp_train
from zpp_optim import _patch
from zpp_train._cli.train.gpt import CONTEXT, GPT

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
import ranks

STEPS, MICRO_BATCHES, MAX_NORM, VOCABULARY = 20, 2, 1.0, 50
OVERFLOW_STEP = 7
# For each step, this rank's losses and then the global norm.
History = list[list[float]]


def build() -> tuple[GPT, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = GPT(width=64, layers=2)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return model, torch.optim.AdamW(groups, lr=3e-3)


def batches(step: int) -> torch.Tensor:
    """Runs that count upwards, so that there is something to learn."""
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    starts = torch.randint(VOCABULARY, (MICRO_BATCHES, 4, 1), generator=generator)
    return (starts + torch.arange(CONTEXT + 1)) % VOCABULARY


def with_deepspeed(stage: int, precision: str = "fp32", *, patched: bool = False) -> History:
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("error", ".*so zpp leaves")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to build.
    # It refuses fp16 on CPUs that only emulate it, though all that we compare here works.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": MAX_NORM,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 200_000},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 10, "hysteresis": 1},
    }
    model, adamw = build()
    engine = deepspeed.initialize(model=model, optimizer=adamw, config=config)[0]
    if patched:
        zpp_optim.patch_fp16_optimizer(engine.optimizer)
    history = []
    with mock.patch.object(_patch, "sum_of_squares", wraps=_patch.sum_of_squares) as ours:
        for step in range(STEPS):
            losses = []
            overflows = precision == "fp16" and (step, dist.get_rank()) == (OVERFLOW_STEP, 1)
            for batch in batches(step):
                engine.backward((loss := engine(batch)) * (math.inf if overflows else 1))
                engine.step()
                losses.append(loss.item())
            norm = float(engine.get_global_grad_norm()) if engine.was_step_applied() else -1
            history.append([*losses, norm])
    assert (ours.call_count >= STEPS) == patched
    assert engine.skipped_steps == (precision == "fp16")
    return history


def with_zpp(layout: str, stage: int) -> History:
    model, adamw = build()
    if layout == "replicated":
        optimizer = zpp_optim.MixedPrecisionOptimizer(adamw, stage=stage, max_grad_norm=MAX_NORM)
    else:
        exact = {"precision": "fp32", "weights": "exact", "gradients": "exact"}
        config = zpp_train.Config(layout=layout, stage=stage, max_grad_norm=MAX_NORM, **exact)
        _, optimizer = zpp_train.prepare(model, adamw, config)
    history = []
    for step in range(STEPS):
        losses = []
        for batch in batches(step):
            optimizer.backward((loss := model(batch)) / MICRO_BATCHES)
            losses.append(loss.item())
        optimizer.step()
        history.append([*losses, optimizer.grad_norm])
    return history


def run(function: Any, *args: object, **kwargs: object) -> torch.Tensor:
    return torch.tensor(ranks.run(2, 2, function, *args, **kwargs), dtype=torch.float64)


def compare(name: str, actual: torch.Tensor, expected: torch.Tensor, limit: float) -> bool:
    errors = (actual / expected - 1).abs()
    is_close = bool((errors <= limit).all())
    print(
        f"{name:<42} losses {errors[..., :-1].max():.1e}  norms {errors[..., -1].max():.1e}  "
        f"limit {limit:.0e}  {'ok' if is_close else 'MISSED'}",
        flush=True,
    )
    return is_close


def main() -> int:
    print(f"The largest relative difference over {STEPS} steps and all ranks:")
    theirs, results = {stage: run(with_deepspeed, stage) for stage in (1, 2, 3)}, []
    for stage in (1, 2):
        patched = run(with_deepspeed, stage, patched=True)
        results.append(compare(f"(a) patched ZeRO {stage}, fp32", patched, theirs[stage], 1e-5))
    pair = [run(with_deepspeed, 2, "fp16", patched=patched) for patched in (True, False)]
    results.append(compare("(a) patched ZeRO 2, fp16 with an overflow", *pair, 1e-3))
    for layout, stages in (("node", (2, 3)), ("world", (2, 3)), ("replicated", (1, 2))):
        for stage in stages:
            ours = run(with_zpp, layout, stage)
            results.append(compare(f"(b) {layout}, stage {stage}", ours, theirs[stage], 1e-4))
    losses, norms = theirs[2][..., 0].mean(0), theirs[2][0, :, -1]
    clipped = int((norms > MAX_NORM).sum())
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}; {clipped} steps were clipped.")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
