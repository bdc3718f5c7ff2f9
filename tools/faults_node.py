"""One rank of `faults.py`: a small GPT with local steps. It writes a line of JSON for each step."""

import argparse
import hashlib
import json
import logging
import os
import signal
import time

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR

import convergence_tasks as tasks
import zpp_train
from local_steps_runs import rate

WINDOWS, LOCAL_STEPS = 4, 32  # of each rank in a step


def train(options: argparse.Namespace) -> None:
    torch.manual_seed(options.seed)
    task = tasks.gpt(64)
    config = zpp_train.Config(
        precision="fp32",
        stage=2,
        max_grad_norm=1.0,
        local_steps=LOCAL_STEPS,
        coordinator=options.coordinator,
        ranks_per_node=options.sizes and tuple(options.sizes),
        drift_check_steps=7,
    )
    inner = torch.optim.AdamW(task.model.parameters(), 6e-3, betas=(0.9, 0.95), fused=True)
    model, optimizer = zpp_train.prepare(task.model, inner, config)
    optimizer.tie_scheduler(LambdaLR(optimizer, lambda step: rate(step, options.steps)))
    torch.seed()
    hangs = []  # Between these two signals, the loop is stuck as on a dead disk.
    signal.signal(signal.SIGUSR1, lambda *_: hangs.append(True))
    signal.signal(signal.SIGUSR2, lambda *_: hangs.clear())
    outer = optimizer._prepared.outer
    while optimizer.steps < options.steps:
        while hangs:
            time.sleep(0.1)
        started = time.monotonic()
        batch = task.training[torch.randint(len(task.training), (WINDOWS,))]
        optimizer.backward(model(batch))
        time.sleep(max(0, started + options.pace - time.monotonic()))
        optimizer.step()
        if options.coordinator and dist.get_rank() == 0:
            status = outer.member._presence.status
            windows = WINDOWS * dist.get_world_size()
            say(steps=optimizer.steps, windows=windows, group=status.group, anchor=status.anchor)
    optimizer.synchronize()
    weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    with torch.no_grad():
        say(loss=float(model.eval()(task.held_out)), weights=hashlib.sha256(weights).hexdigest())


def say(**facts: object) -> None:
    if dist.get_rank() == 0:
        os.write(1, json.dumps({"time": time.time(), **facts}).encode() + b"\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--pace", type=float, default=0)
    parser.add_argument("--coordinator")
    parser.add_argument("--sizes", type=int, nargs="+")
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("zpp.nodes").setLevel(logging.INFO)
    train(parser.parse_args())
