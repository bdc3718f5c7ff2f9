"""The optimizers of `zpp train --optimizer muon`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer
from torch.overrides import TorchFunctionMode

from zpp_train._runtime.outer_step import vocabularies


def muon_and_adamw(model: nn.Module, lr: float) -> list[Optimizer]:
    """Muon for the trained hidden matrices, with steps of AdamW's size, and AdamW for the rest."""
    others = vocabularies(model)
    hidden = [p for p in model.parameters() if p.dim() == 2 and p.requires_grad and p not in others]
    chosen = set(hidden)
    muon = Muon(hidden, lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    if not torch.cuda.is_available():
        vars(muon)["step"] = _widened(Muon.step).__get__(muon)
    rest = [p for p in model.parameters() if p not in chosen]
    return [muon, AdamW(rest, lr, betas=(0.9, 0.95))]


def _widened(step: Callable[[Muon], Any]) -> Any:
    def widened(optimizer: Muon) -> Any:
        with _ProductsInFp32():
            return step(optimizer)

    return widened


class _ProductsInFp32(TorchFunctionMode):
    """Multiplies in fp32, which many CPUs do 5 to 50 times faster. bf16 also sums in fp32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (torch.addmm, Tensor.matmul):
            return func(*args, **kwargs or {})
        return func(*(matrix.float() for matrix in args), **kwargs or {}).to(args[0].dtype)
