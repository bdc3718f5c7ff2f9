"""With local steps: lets code that has the model, but not its optimizer, synchronize the nodes."""

import logging
import weakref

from torch import nn

from zpp_train._base.torch_internals import uncompiled
from zpp_train._runtime.interface import Prepared

_logger = logging.getLogger("zpp")
# The model's hook keeps each `Prepared` alive. A strong value here would keep the model alive too.
_prepared = weakref.WeakKeyDictionary[nn.Module, "weakref.ref[Prepared]"]()


def follow_agreement(prepared: Prepared) -> None:
    """Warn once if `state_dict()` is called while the nodes' weights differ.

    The hook cannot synchronize them, since `state_dict()` may run on one rank alone.
    """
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
