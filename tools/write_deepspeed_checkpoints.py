"""Write the checkpoints that test `zpp import`, with the real DeepSpeed on CPU ranks.

Beside each goes expected.pt: DeepSpeed's own fp32 weights and moments, and how it trained on.
"""

import argparse
import collections
import logging
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "testing"), str(ROOT / "packages/zpp-train/tests")]
import ranks  # noqa: E402
from zero_runs import FOLDER, RUNS, STEPS_AFTER, STEPS_BEFORE, Net, train  # noqa: E402


def values_of(engine: Any) -> dict[str, dict[str, torch.Tensor]]:
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if engine.zero_optimization_stage() < 3:  # Its accessors know only the first group's state.
        engine.optimizer._relink_hp_params_optimizer_state()
    trained = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
    is_sgd = "momentum" in engine.optimizer.param_groups[0]
    found = {"masters": {name: safe_get_full_fp32_param(p) for name, p in trained.items()}}
    for key in ("momentum_buffer",) if is_sgd else ("exp_avg", "exp_avg_sq"):
        found[key] = {name: safe_get_full_optimizer_state(p, key) for name, p in trained.items()}
    return {k: {name: t.detach().clone() for name, t in each.items()} for k, each in found.items()}


def job(name: str, folder: Path) -> dict[str, Any]:
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to build.
    # It refuses fp16 on CPUs that only emulate it.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    torch.manual_seed(0)
    engine = deepspeed.initialize(**RUNS[name].arguments(Net()))[0]
    train(engine, range(STEPS_BEFORE))
    own = {"epoch": 3, "seen": collections.defaultdict(int, a=1), "args": argparse.Namespace(a=1)}
    excludes = RUNS[name].excludes_frozen
    engine.save_checkpoint(folder, client_state=own, exclude_frozen_parameters=excludes)
    dist.barrier()
    expected = {"saved": values_of(engine)}
    expected["history"] = train(engine, range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER))
    return expected | {"masters": values_of(engine)["masters"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS), help="(default: all)")
    with ranks.reused():
        for name in parser.parse_args().names:
            with tempfile.TemporaryDirectory() as temporary:
                folder = Path(temporary)
                expected = ranks.run(1, RUNS[name].ranks, job, name, folder, patience=None)[0]
                torch.save(expected, folder / "expected.pt")
                shutil.rmtree(FOLDER / name, ignore_errors=True)
                # DeepSpeed adds scripts of its own.
                shutil.copytree(folder, FOLDER / name, ignore=shutil.ignore_patterns("*.py"))
            print(name, expected["history"], flush=True)


if __name__ == "__main__":
    main()
