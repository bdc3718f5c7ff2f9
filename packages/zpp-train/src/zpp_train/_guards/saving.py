"""Ways of saving a model that would see shards or codes, and not its weights."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from zpp_quant._frozen import held_weights
from zpp_train._guards.edits import EditGuard

_logger = logging.getLogger("zpp")


def guard_save_pretrained(model: nn.Module, edits: EditGuard) -> None:
    """Make `save_pretrained` raise where it would save shards or codes.

    PEFT's is left alone: it gathers the adapter, and so works if every rank calls it.
    """
    is_sharded = _is_sharded(model)
    for module in model.modules():
        is_peft = any(base.__name__ == "PeftModel" for base in type(module).__mro__)
        if hasattr(type(module), "save_pretrained") and not is_peft:
            vars(module)["save_pretrained"] = _guarded(module, edits, is_sharded)


def warn_of_shards(model: nn.Module, edits: EditGuard, saver: str) -> None:
    """Warn once if `state_dict()` returns shards, since scripts for DDP save it on one rank."""
    is_due = _is_sharded(model)

    def hook(module: nn.Module, prefix: str, keep_vars: bool) -> None:
        nonlocal is_due
        if is_due and not (keep_vars or edits.is_open):  # Our own calls set `keep_vars`.
            is_due = False
            _logger.warning(
                "in stage 3, state_dict() holds only this rank's shards; for whole weights, "
                "call %s or zpp_train.full_state_dict on all ranks",
                saver,
            )

    model.register_state_dict_pre_hook(hook)


def _is_sharded(model: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def _guarded(module: Any, edits: EditGuard, is_sharded: bool) -> Callable[..., Any]:
    save = module.save_pretrained

    @functools.wraps(save)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        has_codes = any(held_weights(module))
        is_given = kwargs.get("state_dict") is not None or len(args) >= 3
        if (is_sharded or has_codes) and not (is_given or edits.is_open):
            seen = "only this rank's shards" if is_sharded else "the codes of frozen weights"
            raise RuntimeError(
                f"save_pretrained() would see {seen}; on all ranks, call trainer.save_model or "
                f"engine.save_16bit_model, or else zpp_train.full_state_dict and pass its result "
                f"as state_dict="
            )
        return save(*args, **kwargs)

    return guarded
