"""Time the quantizer on one thread and a bf16 tensor well beyond the cache, as Markdown tables."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kernel_peers import PEERS
from zpp_quant import quantize
from zpp_quant._formats import FORMATS

CASES = {name: partial(quantize, format=name) for name in FORMATS}
CASES["int4, rotated"] = partial(quantize, format="int4", rotate=True)
CASES["int4, stochastic"] = partial(quantize, format="int4", rounding="stochastic", seed=1)


def seconds(calls: Sequence[Callable[[], object]], x: Tensor, rounds: int) -> list[list[float]]:
    """The times of each call. They take turns, so that a busy host slows them alike."""
    # One launch is too short to time from the host.
    repeats, finish = (20, torch.cuda.synchronize) if x.is_cuda else (1, lambda: None)

    def once(call: Callable[[], object]) -> float:
        finish()
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        finish()
        return (time.perf_counter() - started) / repeats

    for call in calls:
        call()
    return list(
        map(list, zip(*([once(call) for call in calls] for _ in range(rounds)), strict=True))
    )


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def against_a_copy(x: Tensor, rounds: int) -> None:
    out, quantized = torch.zeros_like(x), {name: encode(x) for name, encode in CASES.items()}
    calls: list[Callable[[], object]] = []
    for name, q in quantized.items():
        calls += (
            partial(out.copy_, x),
            partial(CASES[name], x, out=q),
            partial(q.dequantize, out=out),
        )
    times, copies = iter(seconds(calls, x, rounds)), []
    what = "bytes read and written" if x.is_cuda else "values"
    print(f"\nWith out=: {what} per second against out.copy_(x); median and quartiles\n")
    print_row("", "`quantize`", "`dequantize`")
    print("|---|---|---|")
    for name, q in quantized.items():
        copy, *ours = next(times), next(times), next(times)
        share = (x.nbytes + q.nbytes) / (2 * x.nbytes) if x.is_cuda else 1
        ratios = ([share * a / b for a, b in zip(copy, each, strict=True)] for each in ours)
        print_row(name, *(spread(each, "×") for each in ratios))
        copies += [x.nbytes / each / 1e9 for each in copy]
    print(f"\nThe copy: {spread(copies, ' GB/s')}")


def spread(samples: Sequence[float], unit: str) -> str:
    low, middle, high = statistics.quantiles(samples, n=4)
    return f"{middle:.2f}{unit} ({low:.2f} to {high:.2f})"


def against_peers(x: Tensor, rounds: int) -> None:
    print("\nAllocating the output: GB/s of values, quantize / dequantize\n")
    print_row("", "zpp-quant", *PEERS)
    print("|---" * (len(PEERS) + 2) + "|")
    for name, case in CASES.items():
        if "rounding" in case.keywords:
            continue
        torch.compiler.reset()
        contenders = [[(case, lambda q: q.dequantize())]]
        format, rotate = case.keywords["format"], "rotate" in case.keywords
        contenders += [peer(format, rotate, x) for peer in PEERS.values()]
        calls, limit = [], 2 * error(case(x).dequantize(), x)
        for encode, decode in (variant for variants in contenders for variant in variants):
            q = encode(x)
            # Looser than ours, because some have coarser scales; it shows that they do the work.
            if not error(decode(q), x) < max(limit, 0.06):
                raise RuntimeError(f"a peer's {name} does not decode to its input")
            calls += [partial(encode, x), partial(decode, q)]
        speeds = (x.nbytes / statistics.median(each) / 1e9 for each in seconds(calls, x, rounds))
        cells = []
        for variants in contenders:
            pairs = [(next(speeds), next(speeds)) for _ in variants]
            cells.append(" / ".join(f"{max(way):.2f}" for way in zip(*pairs, strict=True)))
        print_row(name, *cells)


def error(decoded: Tensor, x: Tensor) -> float:
    assert decoded.dtype == x.dtype
    decoded, x = decoded.view(x.shape)[-64:].float(), x[-64:].float()
    return float((decoded - x).norm() / x.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", choices=["copy", "peers"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    x = torch.randn(32768, 4096, device=options.device).bfloat16()
    if options.only != "peers":
        against_a_copy(x, rounds=21)
    if options.only != "copy":
        against_peers(x[:16384], rounds=5)  # Some peers take seconds even for this half.


if __name__ == "__main__":
    main()
