"""Which buffers follow a model into half precision. Hugging Face keeps some of them in fp32."""

import torch
from torch import Tensor, nn


def narrowed_buffers(model: nn.Module, dtype: torch.dtype) -> set[Tensor]:
    """The buffers to cast to `dtype`. A model built in that dtype keeps its author's choices."""
    if dtype == torch.float32 or any(p.dtype == dtype for p in model.parameters()):
        return set()
    return {buffer for buffer in model.buffers() if buffer.is_floating_point()} - _in_fp32(model)


def _in_fp32(model: nn.Module) -> set[Tensor]:
    """Buffers that stay fp32. Rounded rotary frequencies would give far positions wrong angles."""
    found = set()
    for module in model.modules():
        if type(module).__module__.startswith("transformers"):
            found |= {b for name, b in module.named_buffers(recurse=False) if "inv_freq" in name}
        for part in getattr(module, "_keep_in_fp32_modules_strict", None) or ():
            found |= {buffer for name, buffer in module.named_buffers() if part in name}
    return found
