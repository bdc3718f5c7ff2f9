"""Time the quantizer on one thread or a GPU, and a tensor well beyond the cache, in Markdown."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kernel_peers import PEERS
from zpp_quant import _backends, quantize
from zpp_quant._balanced import Balanced, unbiased
from zpp_quant._formats import FORMATS
from zpp_quant._pieces import Pieces

CASES = {name: partial(quantize, format=name) for name in FORMATS}
CASES["int4, rotated"] = partial(quantize, format="int4", rotate=True)
CASES["int4, stochastic"] = partial(quantize, format="int4", rounding="stochastic", seed=1)


def seconds_on_host(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def seconds_on_gpu(call: Callable[[], object], repeats: int = 10) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU spins for some milliseconds while the host queues the calls, so only kernels count.
    torch.cuda._sleep(10_000_000)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats


def seconds(calls: Sequence[Callable[[], object]], x: Tensor, rounds: int) -> list[list[float]]:
    """The times of each call. They take turns, so that a busy host slows them alike."""
    once = seconds_on_gpu if x.is_cuda else seconds_on_host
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
        copies += [(2 if x.is_cuda else 1) * x.nbytes / each / 1e9 for each in copy]
    print(f"\nThe copy: {spread(copies, ' GB/s')}")


def balanced_against_a_copy(x: Tensor, rounds: int) -> None:
    """The messages in which training sends fp32 gradients. Writing one reads them four times."""
    values, out = x.float().view(-1), x.new_zeros(x.numel(), dtype=torch.float32)
    pieces = Pieces([(0, x.numel(), x.shape[1], 0)])
    print("\nBalanced messages of fp32 values: their time over that of out.copy_(values)\n")
    print_row("", "write", "read and add")
    print("|---|---|---|")
    for format in ("int8", "int4"):
        wire = Balanced(unbiased(format), pieces)
        message = x.new_empty(wire.message_bytes(len(values)), dtype=torch.uint8)
        calls = partial(wire.write, message, values), partial(wire.read, message, out, add=True)
        copy, *ours = seconds([partial(out.copy_, values), *calls], x, rounds)
        ratios = ([b / a for a, b in zip(copy, each, strict=True)] for each in ours)
        print_row(format, *(spread(each, "×") for each in ratios))


def host_time(device: torch.device, calls: int = 500) -> None:
    """Few and small enough that the GPU's queue never fills."""
    x = torch.ones(1024, device=device)
    copy, ours = partial(x.clone().copy_, x), partial(quantize, x, "int8", out=quantize(x, "int8"))
    microseconds = []
    for call in (ours, copy):
        torch.cuda.synchronize()
        microseconds.append(1e6 * statistics.median(seconds_on_host(call) for _ in range(calls)))
    print("\nThe host's time for a call: {:.0f} µs, and {:.0f} µs for a copy".format(*microseconds))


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
    if options.device.type == "cuda":
        torch.cuda.set_device(options.device.index or 0)  # The events are recorded there.
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    is_fast, kernels = _backends.describe(options.device, FORMATS)
    if not is_fast:
        raise SystemExit(kernels)
    print(kernels)
    x = torch.randn(32768, 4096, device=options.device).bfloat16()
    if options.only != "peers":
        against_a_copy(x, rounds=21)
        balanced_against_a_copy(x[:8192], rounds=11)
        if x.is_cuda:
            host_time(x.device)
    if options.only != "copy":
        against_peers(x[:16384], rounds=5)  # Some peers take seconds even for this half.


if __name__ == "__main__":
    main()
