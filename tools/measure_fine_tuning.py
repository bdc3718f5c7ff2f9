"""LoRA on real models with 2 nodes of 2 CPU ranks: loss, frozen bytes, memory and traffic.

It fails if a figure misses its limit. The training runs need root, to count bytes between nodes.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from zpp_core import Topology
from zpp_train import Config, prepare
from zpp_train._cli.bench import network
from zpp_train._cli.launch import launch
from zpp_train._cli.main import parse
from zpp_train._cli.train.held_out import evaluate
from zpp_train._cli.train.hugging_face import download, fine_tuning

sys.path.insert(0, str(Path(__file__).parent.parent / "testing"))
import ranks
from memory import memory_samples

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
# `frozen`, `frozen_embeddings`, and the most that their bytes may be of bf16's.
FORMATS = [
    (None, None, 1.01),
    ("int8", None, 0.53),
    ("fp8_e4m3", None, 0.53),
    ("nf4", "nf4", 0.28),
    ("nf4", None, 0.53),
]
MEGABYTE = 1e6


def load(folder: Path, config: Config) -> dict[str, float]:
    """One rank's figures. Bytes are for bf16, and the loss for fp32."""
    task = fine_tuning(parse(["train", "--model", str(folder), "--lora"]))
    sizes = [p.numel() for p in task.model.parameters() if not p.requires_grad]
    adamw = torch.optim.AdamW(task.model.parameters())
    dist.barrier()
    with memory_samples() as samples:
        _, optimizer = prepare(task.model, adamw, config, pretrained=folder)
    if config.precision == "fp32":
        return {"loss": evaluate(task, optimizer, 2, Topology.from_env(), torch.device("cpu"))}
    shards = [p.to_local() for p in task.model.parameters() if not p.requires_grad]
    held = sum(shard.untyped_storage().nbytes() for shard in shards)
    return {
        "held": held,
        "of bf16": held / (2 * sum(sizes) / (2 if config.layout == "node" else 4)),
        "growth": max(samples) - samples[0],
        "limit": held + 2 * max(sizes) + 0.1 * 2 * sum(sizes),
    }


def measure_formats(folder: Path) -> Iterator[bool]:
    for frozen, embeddings, most in FORMATS:
        formats = {"frozen": frozen, "frozen_embeddings": embeddings}
        loss = ranks.run(2, 2, load, folder, Config(precision="fp32", **formats))[0]["loss"]
        if frozen is None:
            dense = loss
        print(f"frozen={frozen}, embeddings={embeddings}: loss {loss:.4f}, {loss / dense - 1:+.2%}")
        yield frozen != "int8" or abs(loss / dense - 1) <= 0.01
        for layout in ("node", "world"):
            results = ranks.run(2, 2, load, folder, Config(layout=layout, **formats))
            worst = {name: max(result[name] for result in results) for name in results[0]}
            print(
                f"  {layout}: holds {worst['held'] / MEGABYTE:.1f} MB, {worst['of bf16']:.3f} of "
                f"bf16; grew by {worst['growth'] / MEGABYTE:.1f} MB while loading "
                f"(limit {worst['limit'] / MEGABYTE:.1f})",
                flush=True,
            )
            yield worst["of bf16"] <= most and worst["growth"] <= worst["limit"]


def bytes_of_a_run(folder: Path, steps: int, options: str) -> int:
    """What left the busier node in a whole `zpp train`, by the kernel's count."""
    argv = ["train", "--model", str(folder), "--lora", f"--steps={steps}", *options.split()]
    environ = {"GLOO_SOCKET_IFNAME": network.INTERFACE, "CUDA_VISIBLE_DEVICES": ""}
    with network.emulated_nodes(2) as nodes:
        inside = [("ip", "netns", "exec", node) for node in nodes]
        if launch(argv, Topology(2, 2), environ, inside.__getitem__):
            raise SystemExit("zpp train failed")
        counter = "cat", f"/sys/class/net/{network.INTERFACE}/statistics/tx_bytes"
        return max(int(subprocess.check_output([*prefix, *counter])) for prefix in inside)


def measure_training(folder: Path, steps: int) -> Iterator[bool]:
    model = fine_tuning(parse(["train", "--model", str(folder), "--lora"])).model
    adapter = sum(p.numel() for p in model.parameters() if p.requires_grad)
    bytes_of_a_run(folder, steps, "--weights exact --gradients exact")
    for layout in ("node", "world"):
        # The difference leaves out loading and evaluation.
        short, long = (
            bytes_of_a_run(folder, count, f"--frozen int8 --layout {layout}")
            for count in (1, steps)
        )
        bits = 8 * (long - short) / (steps - 1) / adapter
        print(
            f"{layout}: the kernel counts {bits:.2f} bits per adapter parameter a step", flush=True
        )
        yield layout == "world" or bits < 6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--only", choices=["formats", "training"])
    arguments, results = parser.parse_args(), []
    for name in arguments.models:
        print(f"\n{name}", flush=True)
        folder = download(name)
        if arguments.only != "training":
            results += measure_formats(folder)
        if arguments.only != "formats":
            results += measure_training(folder, arguments.steps)
    print("All figures are within their limits." if all(results) else "A figure missed its limit.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
