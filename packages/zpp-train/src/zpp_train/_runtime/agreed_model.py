"""With local steps: code that has only the model, and wants the weights of the whole job."""

import logging
import weakref

from torch import nn

from zpp_train._base.torch_internals import uncompiled
from zpp_train._runtime.interface import Prepared

_logger = logging.getLogger("zpp")
# The model's hook keeps each value alive. A strong one would keep its own key.
_prepared = weakref.WeakKeyDictionary[nn.Module, "weakref.ref[Prepared]"]()


def follow_agreement(prepared: Prepared) -> None:
    """`state_dict()` may run on one rank alone, so it can only warn, and does so once."""
    is_due = prepared.groups.topology.nodes > 1

    def hook(module: nn.Module, prefix: str, keep_vars: bool) -> None:
        nonlocal is_due
        # Our own calls set `keep_vars`.
        if is_due and not (keep_vars or prepared.outer is None or prepared.outer.is_agreed):
            is_due = False
            _logger.warning(
                "with local steps, state_dict() holds only this node's weights; for those of the "
                "whole job, first call optimizer.synchronize() on all ranks"
            )

    prepared.model.register_state_dict_pre_hook(hook)
    _prepared[prepared.model] = weakref.ref(prepared)


def synchronize(model: nn.Module) -> None:
    """`optimizer.synchronize()`, for a prepared model."""
    if (found := _prepared.get(uncompiled(model))) and (prepared := found()):
        prepared.synchronize()
