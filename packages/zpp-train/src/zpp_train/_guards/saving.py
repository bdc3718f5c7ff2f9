"""Ways of saving a model that would see only one rank's shards."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from zpp_train._guards.edits import EditGuard

_logger = logging.getLogger("zpp")


def guard_save_pretrained(model: nn.Module, watch: EditGuard) -> None:
    """PEFT's own gathers the adapter, and so works if every rank calls it."""
    for module in model.modules():
        is_peft = any(base.__name__ == "PeftModel" for base in type(module).__mro__)
        if hasattr(type(module), "save_pretrained") and not is_peft:
            vars(module)["save_pretrained"] = _guarded(module.save_pretrained, watch)


def warn_of_shards(model: nn.Module, watch: EditGuard, saver: str) -> None:
    """Once. Scripts for DDP, or for DeepSpeed below stage 3, save `state_dict()` on one rank."""
    has_warned = False

    def hook(module: nn.Module, prefix: str, keep_vars: bool) -> None:
        nonlocal has_warned
        if not (keep_vars or watch.is_open or has_warned):  # Our own calls set `keep_vars`.
            has_warned = True
            _logger.warning(
                "state_dict() holds only this rank's shards, in every stage; for whole weights, "
                "call %s or zpp_train.full_state_dict on all ranks",
                saver,
            )

    model.register_state_dict_pre_hook(hook)


def _guarded(save: Any, watch: EditGuard) -> Callable[..., Any]:
    @functools.wraps(save)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None and len(args) < 3 and not watch.is_open:
            raise RuntimeError(
                "save_pretrained() would see only this rank's shards; on all ranks, call "
                "trainer.save_model or engine.save_16bit_model, or else zpp_train.full_state_dict "
                "and pass its result as state_dict="
            )
        return save(*args, **kwargs)

    return guarded
