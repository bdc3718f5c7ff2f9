"""Train large models on nodes joined by slow networks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zpp_train import zero
    from zpp_train._base.config import Config
    from zpp_train._checkpoint.load import load, resume
    from zpp_train._checkpoint.save import save
    from zpp_train._frontends.accelerate.accelerator import Accelerator as Accelerator
    from zpp_train._frontends.deepspeed.initialize import (
        add_config_arguments,
        init_distributed,
        initialize,
    )
    from zpp_train._frontends.trainer.arguments import TrainingArguments as TrainingArguments
    from zpp_train._frontends.trainer.trainer import Trainer as Trainer
    from zpp_train._runtime.prepare import prepare
    from zpp_train._weights.gathering import gathered
    from zpp_train._weights.late_freezing import quantize_frozen
    from zpp_train._weights.state_dict import full_state_dict

# Without Trainer, TrainingArguments and Accelerator, so that `import *` needs no other library.
__all__ = [
    "Config",
    "add_config_arguments",
    "full_state_dict",
    "gathered",
    "init_distributed",
    "initialize",
    "load",
    "prepare",
    "quantize_frozen",
    "resume",
    "save",
    "zero",
]

# Each is imported on first use, which lets `zpp plan` start without torch.
_HOMES = {
    "Accelerator": "_frontends.accelerate.accelerator",
    "Config": "_base.config",
    "Trainer": "_frontends.trainer.trainer",
    "TrainingArguments": "_frontends.trainer.arguments",
    "add_config_arguments": "_frontends.deepspeed.initialize",
    "full_state_dict": "_weights.state_dict",
    "gathered": "_weights.gathering",
    "init_distributed": "_frontends.deepspeed.initialize",
    "initialize": "_frontends.deepspeed.initialize",
    "load": "_checkpoint.load",
    "prepare": "_runtime.prepare",
    "quantize_frozen": "_weights.late_freezing",
    "resume": "_checkpoint.load",
    "save": "_checkpoint.save",
    "zero": "zero",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        return home if name == _HOMES[name] else getattr(home, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
