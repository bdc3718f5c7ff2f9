"""The first backward looks for fp16 in the whole graph, which must stay safe to free."""

import subprocess
import sys

# The thread has a small stack of its own, so that the limit of the shell does not matter.
SCRIPT = """
import threading
import torch
from zpp_optim import MixedPrecisionOptimizer

def train():
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = MixedPrecisionOptimizer(torch.optim.SGD([weight], 0.1))
    loss = weight
    for _ in range(20_000):
        loss = loss * 1.0
    optimizer.backward(loss.sum())
    del loss
    optimizer.step()
    print(round(weight.item(), 3))

threading.stack_size(1 << 20)
threading.Thread(target=train).start()
"""


def test_a_long_graph_is_freed_without_overflowing_the_stack():
    child = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (child.returncode, child.stdout.strip()) == (0, "0.9"), child.stderr
