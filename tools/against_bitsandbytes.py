"""Four-bit frozen weights against bitsandbytes', as transformers applies them, on real models.

`loss` compares what each costs in loss and in bytes. `step` compares the time and the peak memory
of a LoRA step. It exits with 1 if zpp's nf4 is the worse in a figure, beyond that figure's noise.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch import Tensor
from torch.nn import functional

import zpp_quant
import zpp_train
from zpp_quant import _fitting
from zpp_train._cli.train.data.sources import language_reference
from zpp_train._cli.train.hugging_face import download

sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))
from memory import scratch_bytes, tensor_bytes

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"]
CONTEXT, WINDOWS, ROUNDS, MEGABYTE = 128, 32, 7, 1e6
MLP_OUTPUTS = "mlp.c_proj", "down_proj", "dense_4h_to_h"
STAGES = 0, 3
PEER, OURS = "bitsandbytes", "zpp nf4"


def dense(folder: Path, **options: Any) -> Any:
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **options)


def by_bitsandbytes(folder: Path, *, double: bool = False) -> Any:
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.float32,
        bnb_4bit_use_double_quant=double,
    )
    return dense(folder, quantization_config=config)


def by_zpp(folder: Path, format: str = "nf4", *patches: Any, in_int8: tuple[str, ...] = ()) -> Any:
    model = dense(folder).requires_grad_(False)
    for name, layer in model.named_modules():
        if name.endswith(in_int8):
            zpp_quant.quantize_frozen(layer, "int8")
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        zpp_quant.quantize_frozen(model, format)
    return model


def contenders(folder: Path) -> dict[str, Callable[[], Any]]:
    gain_codes = _fitting.gain_codes
    no_gains = mock.patch.object(_fitting, "gain_codes", lambda energies: gain_codes(0 * energies))
    no_search = mock.patch.object(_fitting, "_TRIED_STEPS", (0,))
    return {
        PEER: lambda: by_bitsandbytes(folder),
        f"{PEER}, double quantization": lambda: by_bitsandbytes(folder, double=True),
        OURS: lambda: by_zpp(folder),
        "zpp int4": lambda: by_zpp(folder, "int4"),
        "zpp nf4, without gains": lambda: by_zpp(folder, "nf4", no_gains),
        "zpp nf4, without the search": lambda: by_zpp(folder, "nf4", no_search),
        "zpp nf4, MLP outputs in int8": lambda: by_zpp(folder, in_int8=MLP_OUTPUTS),
    }


def stored_bytes(model: Any) -> int:
    """With the weights that stay dense in bf16."""
    total = 0
    for parameter in model.parameters():
        total += 2 * parameter.numel() if parameter.is_floating_point() else parameter.nbytes
        if state := getattr(parameter, "quant_state", None):
            total += state.absmax.nbytes + (state.state2.absmax.nbytes if state.nested else 0)
    return total


def windows_of(folder: Path) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor(tokenizer(language_reference(), verbose=False).input_ids)
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT)
    return windows[:: len(windows) // WINDOWS][:WINDOWS]


@torch.no_grad()
def predictions(model: Any, windows: Tensor) -> Iterator[Tensor]:
    for some in windows.split(8):
        yield from model.eval()(some[:, :-1], use_cache=False).logits.log_softmax(-1)


def compare_losses(folder: Path) -> bool:
    windows, model = windows_of(folder), dense(folder)
    expected, whole = list(predictions(model, windows)), stored_bytes(model)
    base = torch.stack([*map(functional.nll_loss, expected, windows[:, 1:])])
    print(f"dense: loss {base.mean():.4f}, {whole / MEGABYTE:.1f} MB")
    added, sizes = {}, {}
    for name, build in contenders(folder).items():
        losses, divergences, model = [], [], build()
        for found, right, window in zip(
            predictions(model, windows), expected, windows, strict=True
        ):
            losses.append(functional.nll_loss(found, window[1:]))
            divergences.append(functional.kl_div(found, right, reduction="sum", log_target=True))
        added[name], sizes[name] = (torch.stack(losses) - base) / base.mean(), stored_bytes(model)
        print(
            f"{name}: loss {added[name].mean():+.2%} ± {standard_error(added[name]):.2%}, "
            f"KL {sum(divergences) / (WINDOWS * CONTEXT):.4f}, {sizes[name] / whole:.3f} of bf16",
            flush=True,
        )
    gap = added[OURS] - added[PEER]
    print(f"{OURS} against {PEER}: {gap.mean():+.2%} ± {standard_error(gap):.2%}")
    return bool(gap.mean() <= 2 * standard_error(gap)) and sizes[OURS] == min(sizes.values())


def standard_error(values: Tensor) -> Tensor:
    return values.std() / len(values) ** 0.5


class Lora:
    """A job of one process: zpp's in that `stage`, or with None plain PEFT over bitsandbytes.

    `held` is the bytes of the tensors that it keeps between steps.
    """

    def __init__(self, folder: Path, stage: int | None) -> None:
        before = tensor_bytes()
        model = by_bitsandbytes(folder, double=True) if stage is None else dense(folder)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        self.model = peft.get_peft_model(model, config)
        self.optimizer: Any = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
        if stage is not None:
            settings = zpp_train.Config(precision="fp32", frozen="nf4", stage=stage)
            self.model, self.optimizer = zpp_train.prepare(self.model, self.optimizer, settings)
        self.step(torch.zeros(1, 2, dtype=torch.int64))
        self.held = tensor_bytes() - before

    def step(self, tokens: Tensor) -> float:
        started = time.perf_counter()
        self.model.train()(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - started


def compare_steps(folder: Path) -> bool:
    jobs, passed = {stage: Lora(folder, stage) for stage in (None, *STAGES)}, True
    for tokens in (windows_of(folder)[:count, :CONTEXT].contiguous() for count in (1, 4)):
        peaks = {
            stage: (job.held + scratch_bytes(functools.partial(job.step, tokens))) / MEGABYTE
            for stage, job in jobs.items()
        }
        rounds = [{stage: job.step(tokens) for stage, job in jobs.items()} for _ in range(ROUNDS)]
        seconds = statistics.median(each[None] for each in rounds)
        print(f"{tokens.numel()} tokens: {PEER} {seconds:.2f} s and {peaks[None]:.0f} MB")
        for stage in STAGES:
            low, ratio, high = statistics.quantiles(each[stage] / each[None] for each in rounds)
            print(
                f"  zpp in stage {stage}: {ratio:.2f}× ({low:.2f} to {high:.2f}) and "
                f"{peaks[stage]:.0f} MB",
                flush=True,
            )
            passed &= low <= 1 and peaks[stage] <= peaks[None]
    return passed


def main() -> int:
    studies = {"loss": compare_losses, "step": compare_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--only", choices=studies)
    arguments, passed = parser.parse_args(), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in arguments.models:
        print(f"\n{name}", flush=True)
        folder = download(name)
        passed += [run(folder) for key, run in studies.items() if arguments.only in (None, key)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
