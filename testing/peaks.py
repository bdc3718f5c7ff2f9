"""The peak memory of a whole `zpp train`, beside what `zpp plan` predicts for the same options."""

import contextlib
import functools
import io
import json
import re
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import ranks
import strict
from memory import allocated_bytes, memory_samples
from zpp_train._cli.main import parse
from zpp_train._cli.train import command

_UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}
_ROWS = {"node": "zpp, node", "world": "zpp, world", "local": "zpp, 2 local steps"}
_ROWS["stage 2"] = "zpp, node in stage 2"
_TRAINING = {"world": ["--layout=world"], "local": ["--local-steps=2"]}
_LETTERS = string.ascii_lowercase


@dataclass(frozen=True)
class Case:
    """`options` are those that both commands take. `sizes` has the ranks of each node."""

    model: Path
    options: str
    layout: str = "node"
    sizes: tuple[int, ...] = (2, 2)
    context: int = 256
    batch_size: int = 1
    backend: str = "nccl"

    def planned_bytes(self) -> float:
        more = [f"--tokens={self.batch_size * self.context}", f"--backend={self.backend}"]
        arguments = parse(["plan", *self._shared(), *more, "--local-steps=2"])
        with contextlib.redirect_stdout(output := io.StringIO()):
            arguments.start(arguments, [])
        assert "Memory is the peak" in output.getvalue(), output.getvalue()
        pattern = rf"^{_ROWS[self.layout]}  +([\d.]+) (\w+)"
        ((number, unit),) = re.findall(pattern, output.getvalue(), re.M)
        return float(number) * _UNITS[unit]

    def measured_bytes(self, folder: Path) -> int:
        """On the fullest rank. With "nccl" that is the GPU's count, and with "gloo" malloc's."""
        # Several documents to a window, and enough windows to hold a batch for each rank out.
        line = json.dumps({"text": " ".join(_LETTERS)})
        lines = 12 * self.batch_size * sum(self.sizes) * self.context // len(_LETTERS)
        (text := folder / "text.jsonl").write_text(f"{line}\n" * lines)
        more = [str(text), "--steps=2", f"--batch-size={self.batch_size}"]
        argv = ["train", *self._shared(), *more, *_TRAINING.get(self.layout, ())]
        job = len(self.sizes), self.sizes, _peak, argv, 2 if self.layout == "stage 2" else 3
        return max(ranks.run(*job, backend=self.backend, patience=None))

    def _shared(self) -> list[str]:
        sizes = f"--nodes={len(self.sizes)}", f"--ranks-per-node={','.join(map(str, self.sizes))}"
        model = f"--model={self.model}", f"--context={self.context}", "--precision=bf16"
        return [*sizes, *model, *self.options.split()]


def save_random_model(folder: Path, kind: str, **sizes: Any) -> Path:
    """With a tokenizer that knows the letters."""
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(["<end>", *_LETTERS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def _peak(argv: list[str], stage: int) -> int:
    # `zpp train` has no flag for the stage.
    ranks.patch(command, "Config", functools.partial(command.Config, stage=stage))
    arguments, output = parse(argv), io.StringIO()

    def train() -> None:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            assert arguments.run_rank(arguments) == 0, output.getvalue()

    if ranks.device().type == "cpu":
        with memory_samples(allocated_bytes) as samples:
            train()
        return max(samples) - samples[0]
    if strict.is_installed():
        ranks.patch(functional, "scaled_dot_product_attention", _fused_attention)
        histc = torch.histc  # That of a GPU takes integers, and the CPU's does not.
        ranks.patch(torch, "histc", lambda x, **bins: histc(x.float(), **bins).to(x.dtype))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    train()
    return torch.cuda.max_memory_allocated() - before


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    **_: object,
) -> Tensor:
    """torch has no fused kernel for the simulated GPU, so this is the CPU's. It has no dropout."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, 0, is_causal, attn_mask=attn_mask, scale=scale)[0]
