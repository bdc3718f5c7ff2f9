"""A script whose last rank ends early: `python leaving_job.py FOLDER SCENARIO...`.

gloo notices a peer's end and never waits in `destroy_process_group`. Here it is made to behave as
NCCL does. Under torchrun this is one rank. Otherwise it forks two for each scenario, so that torch
is imported once, and writes their logs and statuses to FOLDER.
"""

import atexit
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

from ports import reserved_port
from zpp_train import Config, prepare

PATIENCE_SECONDS = 60


def wait_for_ever(*_):
    threading.Event().wait()


def train(scenario):
    rank, model = int(os.environ["RANK"]), torch.nn.Linear(8, 8)
    sgd = torch.optim.SGD(model.parameters())
    model, optimizer = prepare(model, sgd, Config(precision="fp32", stage=2))
    for step in range(2):
        optimizer.backward(model(torch.ones(8)).sum())
        if step and "done" not in scenario:
            if rank == 1:
                sys.exit(3) if "exit" in scenario else int("a bad batch")
            if "gloo" not in scenario:  # The step's first message never arrives.
                optimizer._runtime.reduce = wait_for_ever
        optimizer.step()
    if rank == 0:
        time.sleep(5)
        print("rank 0 has finished its own work")


def run_rank(scenario):
    if "own" in scenario:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")

    def destroy_process_group():
        wait_for_ever()

    dist.destroy_process_group = destroy_process_group
    if "atexit" in scenario:
        atexit.register(destroy_process_group)
    try:
        train(scenario)
    finally:
        if "finally" in scenario:
            destroy_process_group()


def fork_ranks(folder, scenarios):
    """Returns a scenario in the children, which so end as a script does, and None in the parent."""
    children = {}
    for scenario in scenarios:
        port = reserved_port()
        for rank in range(2):
            if pid := os.fork():
                children[pid] = f"{scenario} {rank}"
                continue
            log = os.open(folder / f"{scenario} {rank}", os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1), os.dup2(log, 2)
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="1")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os.environ["NCCL_HOSTID"] = f"rank{rank}"  # The two may then share a GPU.
            signal.alarm(PATIENCE_SECONDS)
            return scenario
    codes = {
        name: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid, name in children.items()
    }
    (folder / "statuses").write_text(json.dumps(codes))
    return None


if __name__ == "__main__":
    chosen = sys.argv[2] if "RANK" in os.environ else fork_ranks(Path(sys.argv[1]), sys.argv[2:])
    if chosen is not None:
        run_rank(chosen.split("-"))
