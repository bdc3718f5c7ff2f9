"""Train large models on nodes joined by slow networks."""

from zpp_train._checkpoint.load import load, resume
from zpp_train._checkpoint.save import save
from zpp_train._config import Config
from zpp_train._gathering import gathered
from zpp_train._late_freezing import quantize_frozen
from zpp_train._prepare import prepare
from zpp_train._state_dict import full_state_dict

__all__ = [
    "Config",
    "full_state_dict",
    "gathered",
    "load",
    "prepare",
    "quantize_frozen",
    "resume",
    "save",
]
