"""Run one script under DeepSpeed and, with only its import changed, under zpp. Exits 1 on a miss.

Files given as arguments are ds_configs, on each of which the script is tried under zpp instead.
"""

import json
import logging
import math
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
import ranks

SCRIPT = Path(__file__).with_name("deepspeed_script.py").read_text("utf-8")
SWITCHED = SCRIPT.replace("import deepspeed\n", "import zpp_train as deepspeed\n")
CLIPPING = 0.5
WARM_UP = {"warmup_num_steps": 6, "total_num_steps": 20}
# Each scheduler, with a ZeRO stage and its params.
CASES = {
    "WarmupLR": (0, {"warmup_num_steps": 6, "warmup_max_lr": 0.01}),
    "WarmupDecayLR": (1, WARM_UP | {"warmup_max_lr": 0.01, "warmup_type": "linear"}),
    "WarmupCosineLR": (2, WARM_UP),
    "OneCycle": (3, {"cycle_min_lr": 0.001, "cycle_max_lr": 0.01, "cycle_first_step_size": 8}),
}


def on_each_rank(script: str, argv: list[str]) -> None:
    if script == SCRIPT:
        import deepspeed

        multiprocessing.current_process().daemon = False  # Its loader starts workers.
        multiprocessing.set_start_method("fork", force=True)  # which end with their rank
        logging.getLogger("DeepSpeed").setLevel(logging.CRITICAL)
        warnings.simplefilter("ignore")
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to build.
    sys.argv = ["script", *argv]
    exec(script, {"__name__": "script"})


def run(script: str, config: Path, *options: str) -> torch.Tensor:
    """For each rank and micro-batch: the rate, the loss, the norm and the applied steps."""
    with tempfile.TemporaryDirectory() as folder:
        argv = ["--deepspeed_config", str(config), "--output", folder, *options]
        ranks.run(2, 2, on_each_rank, script, argv)
        files = sorted(Path(folder).iterdir())
        return torch.tensor([json.loads(file.read_text()) for file in files], dtype=torch.float64)


def compare(scheduler: str, stage: int, params: dict[str, object], file: Path) -> bool:
    adam = {"lr": 0.01, "weight_decay": 0.01, "torch_adam": True}  # Its own must be compiled.
    config = {
        "train_batch_size": 96,
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": CLIPPING,
        "optimizer": {"type": "Adam", "params": adam},
        "scheduler": {"type": scheduler, "params": params},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 20_000},
    }
    file.write_text(json.dumps(config))
    theirs, ours = run(SCRIPT, file), run(SWITCHED, file)
    rates, losses = (ours - theirs).abs().amax((0, 1))[:2].tolist()
    is_close = rates < 1e-15 and losses < 1e-4
    print(
        f"{scheduler:<16} stage {stage}  rates {rates:.1e}  losses {losses:.1e}  "
        f"loss {ours[:, 0, 1].mean():.2f} to {ours[:, -1, 1].mean():.2f}  "
        f"{int((ours[0, :, 2] > CLIPPING).sum())} steps clipped  {'ok' if is_close else 'MISSED'}",
        flush=True,
    )
    return is_close


def try_file(file: Path) -> bool:
    options = [] if '"optimizer"' in file.read_text("utf-8") else ["--own-optimizer"]
    try:
        history = run(SWITCHED, file, *options)
    except AssertionError as error:
        if "zpp lacks" not in str(error):
            raise
        print(f"{file.name}: refused: {str(error).rpartition(file.name)[2].lstrip(':').strip()}")
        return True
    first, last = (part[..., 1].mean().item() for part in history.tensor_split(4, dim=1)[::3])
    print(f"{file.name}: loss {first:.2f} to {last:.2f} in {history[0, -1, 3]:.0f} applied steps")
    return math.isfinite(last) and last < first


def main() -> int:
    if sys.argv[1:]:
        results = [try_file(Path(name).absolute()) for name in sys.argv[1:]]
        return not all(results)
    print("The largest absolute difference over 24 steps of 3 micro-batches, on 2 nodes of 2:")
    with tempfile.TemporaryDirectory() as folder:
        results = [compare(name, *case, Path(folder, "ds.json")) for name, case in CASES.items()]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
