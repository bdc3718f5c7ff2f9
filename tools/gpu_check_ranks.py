"""The checks of gpu_check.py, and one rank that runs them: `FOLDER IS_SMALL NAME...`."""

import contextlib
import faulthandler
import gc
import io
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import bench_kernels
from zpp_quant import _backends
from zpp_quant._balanced import Balanced, unbiased
from zpp_quant._formats import FORMATS
from zpp_quant._pieces import Pieces
from zpp_train import Config
from zpp_train._cli.doctor import training
from zpp_train._cli.doctor.back_ends import join_and_try
from zpp_train._cli.doctor.model import Network
from zpp_train._cli.doctor.training import MICRO_BATCHES, Outcome, Run
from zpp_train._cli.plan import costs, shapes
from zpp_train._cli.plan.command import USABLE_SHARE
from zpp_train._job import joining
from zpp_train._job.agreement import from_all_ranks

PLANTED_ERROR = "the check has planted this error"
_EXACT = {"weights": "exact", "gradients": "exact"}
_OFFLOAD = {"offload_optimizer": True}


@dataclass(frozen=True)
class Setting:
    """`folder` is shared by the ranks."""

    folder: Path
    is_small: bool


@dataclass(frozen=True)
class Check:
    """Every rank calls `run`, or with `is_alone` one process does. It needs these `modules`."""

    name: str
    run: Callable[[Setting], Outcome]
    seconds: float = 60
    is_alone: bool = False
    modules: tuple[str, ...] = ()


def kernel_bytes(setting: Setting) -> Outcome:
    is_fast, line = _backends.describe(torch.device("cuda"), FORMATS)
    if not is_fast:
        return Outcome(False, line)
    rows = 8 if setting.is_small else 1024
    found, expected = (dict(_kernel_results(device, rows)) for device in ("cuda", "cpu"))
    if wrong := [name for name in expected if not torch.equal(found[name], expected[name])]:
        return Outcome(False, "\n".join(("these differ from the CPU's bytes:", *wrong[:20])))
    return Outcome(True, f"{len(found)} results in {len(FORMATS)} formats have the CPU's bytes")


def _kernel_results(device: str, rows: int) -> Iterator[tuple[str, Tensor]]:
    """Whole blocks go to the lean kernels, and odd rows to the general ones."""
    generator = torch.Generator().manual_seed(0)
    for columns in (1024, 1001):
        values = torch.randn(rows, columns, generator=generator) ** 3
        values *= torch.logspace(-7, 1, rows)[:, None]
        values[1] = 0
        results = {}
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            for case, encode in bench_kernels.CASES.items():
                quantized = encode(values.to(dtype).to(device))
                results[f"{case}, codes of {dtype}"] = quantized.codes
                results[f"{case}, scales of {dtype}"] = quantized.scales
                results[f"{case}, decoded to {dtype}"] = quantized.dequantize()
        for format in ("int8", "int4", "rot2"):
            wire = Balanced(unbiased(format), Pieces([(0, values.numel(), columns, 0)]))
            flat = torch.nn.functional.pad(values.view(-1), (0, -values.numel() % 4096)).to(device)
            message = flat.new_zeros(wire.message_bytes(len(flat)), dtype=torch.uint8)
            wire.write(message, flat)
            wire.read(message, flat, add=True)
            results |= {f"{format}, balanced message": message, f"{format}, balanced sum": flat}
        for name, result in results.items():
            yield f"{name}, {columns} columns", result.cpu().view(torch.uint8)


def kernel_speed(setting: Setting) -> Outcome:
    is_fast, line = _backends.describe(torch.device("cuda"), FORMATS)
    if not is_fast:
        return Outcome(False, line)
    rows, rounds = (4, 2) if setting.is_small else (32768, 11)
    x = torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16)
    with contextlib.redirect_stdout(io.StringIO()) as tables:
        bench_kernels.against_a_copy(x, rounds)
        bench_kernels.balanced_against_a_copy(x[: rows // 4], rounds)
        bench_kernels.host_time(x.device, calls=10 * rounds)
    return Outcome(True, f"on {x.nbytes / 1e6:.3g} MB of bf16\n{tables.getvalue()}")


def back_ends(_: Setting) -> Outcome:
    names = " and ".join(join_and_try(40)[1])
    gpus = len(set(from_all_ranks(torch.cuda.current_device())))
    return Outcome(True, f"{dist.get_world_size()} ranks on {gpus} GPU(s) meet through {names}")


def _training(name: str, **settings: Any) -> Check:
    return Check(name, lambda _: training.against_one_process(Config(**settings)))


def _resuming(name: str, **settings: Any) -> Check:
    def run(setting: Setting) -> Outcome:
        return training.after_resuming(Config(**settings), setting.folder)

    return Check(f"resume, {name}", run, modules=("numpy", "safetensors"))


def _memory(name: str, **settings: Any) -> Check:
    return Check(f"memory, {name}", lambda setting: peak_memory(setting, settings))


def peak_memory(setting: Setting, settings: dict[str, Any]) -> Outcome:
    """The peak must be as close to `zpp plan`'s figure as the room that the plan leaves free."""
    Run(Network(), Config(**settings)).train(1)  # cuBLAS then has its workspaces.
    model = Network(384 if setting.is_small else 768, layers=24)
    own = [tuple(p.shape) for name, p in model.named_parameters() if not name.startswith("blocks")]
    block = [tuple(p.shape) for p in model.blocks[0].parameters()]
    topology = joining.find_topology(None, joining.seats())
    outline = shapes.Model.of_layers(own, block, len(model.blocks))
    job = costs.Job(outline, topology, "bf16", MICRO_BATCHES, 1, 1, "nccl")
    planned = costs.zpp(job, settings).memory_bytes
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    Run(model, Config(**settings), tokens=1).train(2)  # The plan has no activations.
    peak = max(from_all_ranks(torch.cuda.max_memory_allocated() - before))
    reserved = max(from_all_ranks(torch.cuda.max_memory_reserved() - before))
    text = f"the peak is {peak / planned:.2f} times the plan's {planned / 1e6:,.0f} MB"
    is_close = USABLE_SHARE <= peak / planned <= 1 / USABLE_SHARE
    return Outcome(is_close, f"{text}, and torch reserved {reserved / planned:.2f} times")


def one_rank_fails(_: Setting) -> Outcome:
    run = Run(Network(), Config())
    run.train(1)
    if dist.get_rank() == dist.get_world_size() - 1:
        raise RuntimeError(PLANTED_ERROR)
    run.train(1)
    return Outcome(False, "a step has ended without one of the ranks")


BACK_ENDS, FAILING = Check("back ends", back_ends), Check("one rank's error", one_rank_fails)
_IN_ORDER = (
    Check("kernel bytes", kernel_bytes, seconds=120, is_alone=True),
    Check("kernel speed", kernel_speed, is_alone=True),
    BACK_ENDS,
    _training("node, exact", precision="fp32", **_EXACT),
    _training("world, exact", layout="world", precision="fp32", **_EXACT),
    *(_training(f"stage {n}, exact", stage=n, precision="fp32", **_EXACT) for n in range(3)),
    _training("node, default"),
    _training("world, default", layout="world"),
    _training("world, no hpZ", layout="world", hpz=False),
    _training("stage 2, default", stage=2),
    _training("fp16", precision="fp16", **_EXACT),
    _training("tf32", precision="tf32", **_EXACT),
    _training("offload, node, default", **_OFFLOAD),
    _training(
        "offload, world, exact",
        layout="world",
        precision="fp32",
        offload_parameters=True,
        **_OFFLOAD,
        **_EXACT,
    ),
    _training("frozen LoRA, node", frozen="int8"),
    _training("frozen LoRA, world", layout="world", frozen="int8"),
    _resuming("node"),
    _resuming("world", layout="world"),
    _resuming("offload", stage=2, **_OFFLOAD),
    _memory("node"),
    _memory("world", layout="world"),
    _memory("offload", **_OFFLOAD),
    FAILING,
)
CHECKS = {check.name: check for check in _IN_ORDER}


def _follow_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _run_rank(folder: str, is_small: str, *names: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    threading.Thread(target=_follow_launcher, daemon=True).start()
    setting = Setting(Path(folder), json.loads(is_small))
    for number, name in enumerate(names):
        torch.backends.cuda.matmul.allow_tf32 = False  # `prepare` sets it for the whole process.
        outcome = CHECKS[name].run(setting)
        if os.environ["RANK"] == "0":
            (partial := setting.folder / "partial").write_text(json.dumps(outcome))
            partial.rename(setting.folder / f"outcome-{number}")
        gc.collect()  # The next `prepare` then closes this check's communicators.


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
