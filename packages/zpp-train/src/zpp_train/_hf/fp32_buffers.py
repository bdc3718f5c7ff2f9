"""The buffers that Hugging Face keeps in fp32 when it loads a model in half precision."""

from torch import Tensor, nn


def fp32_buffers(model: nn.Module) -> set[Tensor]:
    """Rounded rotary frequencies would turn far positions by the wrong angles."""
    found = set()
    for module in model.modules():
        if type(module).__module__.startswith("transformers"):
            found |= {b for name, b in module.named_buffers(recurse=False) if "inv_freq" in name}
        for part in getattr(module, "_keep_in_fp32_modules_strict", None) or ():
            found |= {buffer for name, buffer in module.named_buffers() if part in name}
    return found
