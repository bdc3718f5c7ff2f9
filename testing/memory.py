"""Sampling this process's memory, on Linux."""

import ctypes
import gc
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def own_bytes() -> int:
    """Without the pages of mapped files, which all ranks share and the kernel can drop."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0])


@contextmanager
def memory_samples() -> Iterator[list[int]]:
    # Otherwise what was freed earlier would be reused, and hide the growth.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [own_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(own_bytes())

    threading.Thread(target=sample, daemon=True).start()
    yield samples
    done.set()
    samples.append(own_bytes())
