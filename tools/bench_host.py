"""The host's messages and time for one block of `world` and one micro-batch, on 2×8 faked ranks."""

import statistics
import sys
import timeit
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
from faked_block import Block, PostedMessages, faked_job

CALLS, REPEATS = 50, 21


def main() -> None:
    torch.set_num_threads(1)
    with faked_job():
        for hpz in (True, False):
            block = Block(hpz=hpz)
            for work in (block.collectives, block.everything):
                work()
                with PostedMessages() as posted:
                    work()
                seconds = statistics.median(timeit.repeat(work, number=CALLS, repeat=REPEATS))
                figures = f"{posted.counts.total()} messages, {1e3 * seconds / CALLS:.2f} ms"
                print(f"{hpz=}, {work.__name__}: {figures}")


if __name__ == "__main__":
    main()
