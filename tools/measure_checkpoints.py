"""The checkpoint figures of docs/performance.md. Name some parts, or none for all."""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import zpp_train
from zpp_train._checkpoint.export import export
from zpp_train._checkpoint.format import Checkpoint, newest_in

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "testing"), str(ROOT / "packages" / "zpp-train" / "tests")]
import ranks  # noqa: E402
import test_failures  # noqa: E402
from memory import allocated_bytes, memory_samples, scratch_bytes  # noqa: E402

MODEL, SHARD_BYTES = "distilbert/distilgpt2", 16_000_000
TEXT = "A checkpoint is only as good as the day on which somebody loads it, and trains on."


def time_one_size(folder: Path, layers: int) -> list[float]:
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(layers)))
    adamw = torch.optim.AdamW(model.parameters())
    model, optimizer = zpp_train.prepare(
        model, adamw, init=lambda m: getattr(m, "reset_parameters", int)()
    )
    optimizer.backward(model(torch.ones(1, 512)).float().sum())
    optimizer.step()
    actions = (
        lambda: zpp_train.save(folder, model, optimizer, keep=1),
        lambda: zpp_train.load(folder, model, optimizer),
    )
    figures = []
    for action in actions:
        seconds = []
        for _ in range(5):
            dist.barrier()
            start = time.perf_counter()
            action()
            seconds.append(time.perf_counter() - start)
        figures += [statistics.median(seconds), scratch_bytes(action) / 1e6]
    return figures


def sizes(folder: Path) -> None:
    print("parameters, MB on disk, save s, its MB on a rank, load s, its MB, export's MB")
    for layers in (16, 48, 160):
        by_rank = ranks.run(2, 2, time_one_size, folder / str(layers), layers)
        saved = Checkpoint(newest_in(folder / str(layers)))
        with memory_samples(allocated_bytes) as samples:
            export(saved, folder / f"out{layers}", torch.float32, shard_bytes=SHARD_BYTES)
        size = sum(file["bytes"] for file in saved.body["files"]) / 1e6
        figures = [size, *map(max, zip(*by_rank, strict=True)), (max(samples) - samples[0]) / 1e6]
        print(f"  {layers * 513 * 512:,}", *(f"{figure:.2f}" for figure in figures), sep="  ")


def failures(folder: Path) -> None:
    for failure in ("killed", "stalled", "cut"):
        for layout in ("node", "world"):
            endings = test_failures.endings_after(failure, layout, folder / (failure + layout))
            seconds = max(seconds for *_, seconds in endings)
            print(f"  {failure}, {layout}: all ended within {seconds:.1f} s; {endings[0][1]}")
            assert all(code == 1 and "was waiting for" in line for code, line, _ in endings)
            assert seconds < test_failures.TIMEOUT + 10


def tokens() -> torch.Tensor:
    from transformers import AutoTokenizer

    return torch.tensor(AutoTokenizer.from_pretrained(MODEL)([TEXT]).input_ids)


def fine_tune(folder: Path, lora: bool, weights: str) -> tuple[float, float]:
    import peft
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    if lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    adamw = torch.optim.AdamW(model.parameters(), lr=5e-4 if lora else 1e-5)
    config, batch, losses = zpp_train.Config(precision="fp32", weights=weights), tokens(), []
    model, optimizer = zpp_train.prepare(model.eval(), adamw, config, pretrained=MODEL)
    for _ in range(3):
        optimizer.backward(loss := model(batch, labels=batch).loss)
        optimizer.step()
        losses.append(loss.item())
    zpp_train.save(folder, model, optimizer, include_frozen=not lora, keep=1)
    return losses[0], model(batch, labels=batch).loss.item()


def exports(folder: Path) -> None:
    import peft
    from transformers import AutoModelForCausalLM as Auto

    batch = tokens()
    for lora, weights in itertools.product((False, True), ("exact", "auto")):
        before, after = ranks.run(2, 2, fine_tune, folder / str(lora), lora, weights)[0]
        print(f"  in the job, {lora=}, {weights=}: {before:.6f} to {after:.6f}")
        for merge in (False, True)[: 1 + lora]:
            saved, out = Checkpoint(newest_in(folder / str(lora))), folder / f"{lora}{merge}"
            kind = export(saved, out, torch.float32, merge=merge)
            if kind == "adapter":
                model = peft.PeftModel.from_pretrained(Auto.from_pretrained(MODEL), out)
            else:
                model = Auto.from_pretrained(out)
            loss = model(batch, labels=batch).loss.item()
            print(f"    the exported {kind}: {loss:.6f}")
            assert abs(loss / after - 1) < (1e-5 if weights == "exact" else 1e-2)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sizes, failures, exports)}
    for name in sys.argv[1:] or parts:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
