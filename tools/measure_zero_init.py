"""A rank's peak resident memory with and without `zero.Init`, on CPU ranks. Linux only.

Each figure is the largest over the ranks, as a share of the model's size, and includes the pages
of mapped files. It exits with 1 unless `zero.Init` adds under a quarter of it to a rank's shard.
"""

import argparse
import contextlib
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import zpp_train

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
import ranks

CONFIG = {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}}
transformers.logging.disable_progress_bar()
AUTO = transformers.AutoModelForCausalLM


def status_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: str, is_loaded: bool, has_init: bool) -> list[float]:
    """Only the last norm is trained, since on CPUs the optimizer's state would hide the rest."""
    config = transformers.AutoConfig.from_pretrained(folder)
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    before, start = status_bytes("VmRSS"), time.monotonic()
    with zpp_train.zero.Init() if has_init else contextlib.nullcontext():
        model = AUTO.from_pretrained(folder) if is_loaded else AUTO.from_config(config)
    built, seconds = status_bytes("VmHWM") - before, time.monotonic() - start
    size = sum(parameter.nbytes for parameter in model.requires_grad_(False).parameters())
    model.model.norm.requires_grad_(True)
    zpp_train.initialize(model=model, config=CONFIG)
    return [built / size, (status_bytes("VmHWM") - before) / size, seconds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="of 3M parameters (default: 24)")
    parser.add_argument("--ranks", type=int, default=4, help="(default: 4)")
    arguments, has_missed = parser.parse_args(), False
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": arguments.layers}
    model = AUTO.from_config(transformers.LlamaConfig(vocab_size=4096, **sizes))
    print(f"{sum(p.nbytes for p in model.parameters()) / 1e6:.0f} MB on {arguments.ranks} ranks")
    print(f"{'':<32}{'building':>10}{'initialize':>12}{'seconds to build':>18}")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        del model
        for is_loaded, has_init in ((False, False), (False, True), (True, False), (True, True)):
            found = ranks.run(1, arguments.ranks, measure, folder, is_loaded, has_init)
            built, whole, seconds = torch.tensor(found).amax(0).tolist()
            name = ("from_pretrained" if is_loaded else "from_config") + has_init * ", zero.Init"
            print(f"{name:<32}{built:>10.2f}{whole:>12.2f}{seconds:>18.1f}", flush=True)
            has_missed |= has_init and not whole < 0.25 + 1 / arguments.ranks
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
