"""Time the quantizer against a plain copy, on one thread and a tensor well beyond the cache."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch

from zpp_quant import quantize


def median_seconds(call: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        started = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    once()
    return statistics.median(once() for _ in range(7))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    x = torch.randn(1 << 26, dtype=torch.float32, device=device)
    out = torch.zeros_like(x)

    def speed(call: Callable[[], object]) -> str:
        return f"{x.nbytes / median_seconds(call, device) / 1e9:14.1f}"

    print(f"GB/s of fp32 values on {device}\n{'copy':<14}{speed(lambda: out.copy_(x))}")
    print(f"{'':<14}{'quantize':>14}{'dequantize':>14}{'add_to':>14}")
    for format in ("int8", "int4"):
        for rotate in (False, True):
            q = quantize(x, format, rotate=rotate)
            calls = (
                functools.partial(quantize, x, format, rotate=rotate, out=q),
                functools.partial(q.dequantize, out=out),
                functools.partial(q.add_to, out),
            )
            print(f"{format + ', rotated' * rotate:<14}{''.join(map(speed, calls))}")


if __name__ == "__main__":
    main()
