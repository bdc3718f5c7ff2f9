"""The messages and the time of one rank's host, on faked jobs of 2, 8 and 64 nodes of 8 ranks."""

import functools
import statistics
import sys
import time
import timeit
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
from faked_block import Block, NodeStep, PostedMessages, faked_job

REPEATS = 11
JOBS = {
    "a block of world": functools.partial(Block, hpz=True),
    "a block of world without hpZ": functools.partial(Block, hpz=False),
    "a step of node": NodeStep,
}


def main() -> None:
    torch.set_num_threads(1)
    for nodes in (2, 8, 64):
        with faked_job(nodes):
            for name, build in JOBS.items():
                started = time.perf_counter()
                work = build().everything
                set_up = time.perf_counter() - started
                work()
                with PostedMessages() as posted:
                    work()
                seconds = statistics.median(timeit.repeat(work, number=1, repeat=REPEATS))
                figures = f"{posted.counts.total()} messages, {1e3 * seconds:.1f} ms"
                print(f"{nodes} nodes, {name}: {figures}, after {set_up:.2f} s to set up")


if __name__ == "__main__":
    main()
