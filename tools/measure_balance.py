"""`zpp train` with local steps on two nodes, one half as fast, with and without `--balance`.

A node sleeps in proportion to its batch, as a host that waits for its GPU does. The sleep is most
of a step, so that the ranks hardly compete for this host's cores.
"""

import contextlib
import dataclasses
import io
import re
import sys
import time
from pathlib import Path

import torch.distributed as dist

from zpp_train._cli.main import parse
from zpp_train._cli.train import command, task

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
import ranks

SECONDS_A_WINDOW = 0.02
OPTIONS = "train --precision=fp32 --steps=160 --local-steps=16"


def train(options: str) -> tuple[float, str]:
    """The windows a second of the whole job, and the output."""
    starts, windows = [], []

    def demo(arguments):
        real = task.demo(arguments)

        def loss(batch):
            if real.model.training:
                starts.append(time.perf_counter())
                windows.append(len(batch))
                time.sleep(SECONDS_A_WINDOW * len(batch) * (1 + dist.get_rank()))
            return real.loss(batch)

        return dataclasses.replace(real, loss=loss)

    ranks.patch(command, "demo", demo)
    arguments = parse(f"{OPTIONS} {options}".split())
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        assert arguments.run_rank(arguments) == 0, output.getvalue()
    return sum(windows[:-1]) / (starts[-1] - starts[0]), output.getvalue()


def main() -> None:
    for options in ("--batch-size=9", "--batch-size=9 --balance", "--batch-size=12,6"):
        speeds, (output, _) = zip(*ranks.run(2, 1, train, options, backend="gloo"), strict=True)
        found = re.findall(r"After step .*|Held-out loss: [\d.]+", output)
        print(f"{options}: {sum(speeds):.1f} windows/s", *found, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
