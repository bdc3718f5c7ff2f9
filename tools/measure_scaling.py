"""How a step grows with the model, and its bytes with the nodes. Needs root."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from zpp_core import Topology, predict_node_traffic, predict_world_traffic
from zpp_train import Config, prepare
from zpp_train._cli.train.gpt import CONTEXT, GPT

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
import ranks
from memory import allocated_bytes, memory_samples

WIDTH, WARM_UP_STEPS, TIMED_STEPS = 384, 3, 5


def per_parameter(layout: str, layers: int) -> tuple[int, float, float]:
    """The count, and for each the nanoseconds of a step and this rank's most bytes in one."""
    before, model = allocated_bytes(), GPT(WIDTH, layers)
    count = sum(parameter.numel() for parameter in model.parameters())
    config = Config(layout=layout, accumulation_steps=1, max_grad_norm=1.0)
    _, optimizer = prepare(model, torch.optim.AdamW(model.parameters(), 3e-4), config)

    def step() -> float:
        started = time.perf_counter()
        optimizer.backward(model(torch.randint(256, (2, CONTEXT + 1))))
        optimizer.step()
        return time.perf_counter() - started

    seconds = [step() for _ in range(WARM_UP_STEPS + TIMED_STEPS)][WARM_UP_STEPS:]
    with memory_samples(allocated_bytes) as samples:
        step()
    dist.barrier()
    return count, 1e9 * statistics.median(seconds) / count, (max(samples) - before) / count


def sizes() -> None:
    for layout in ("node", "world"):
        for layers in (4, 41):
            results = ranks.run(2, 2, per_parameter, layout, layers, patience=None)
            count, nanoseconds, nbytes = map(max, zip(*results, strict=True))
            print(f"{layout}, {count:,} parameters: {nanoseconds:.1f} ns, {nbytes:.2f} bytes each")


def nodes() -> None:
    shapes = [parameter.shape for parameter in GPT(WIDTH, 4).parameters()]
    predictors = {"zpp, node": predict_node_traffic, "zpp, world": predict_world_traffic}
    for count in (2, 4, 8):
        with tempfile.TemporaryDirectory() as folder:
            options = f"--nodes={count} --ranks-per-node=1 --steps=1 --link-mbit=10000"
            command = [Path(sys.executable).with_name("zpp"), "bench", *options.split()]
            command += "--json", Path(folder, "bench.json"), "--only", "node", "world"
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            report = json.loads(Path(folder, "bench.json").read_text())
        for result in report["results"]:
            if result["mbit"] is None and (predict := predictors.get(result["contender"])):
                sent = statistics.mean(result["sent_bytes"])
                error = sent / predict(shapes, Topology(count, 1)).total_bytes - 1
                bits = 8 * sent / report["parameters"]
                print(f"{result['contender']}, {count} nodes: {bits:.2f} bits, {error:+.1%}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("sizes", "nodes"):
        {"sizes": sizes, "nodes": nodes}[part]()
