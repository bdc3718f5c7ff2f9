"""Making sure that a unit's weights are there when backward reaches it.

FSDP2 gathers them from a hook on the unit's output tensors. Two kinds of output defeat that hook.
"""

from typing import Any

import torch
from torch import Tensor

from zpp_train._base.torch_internals import is_differentiable_view, tree_leaves, tree_map_only


def protect_output(unit: Any, args: object, kwargs: object, output: object) -> object:
    """A forward hook, which must run before FSDP2's."""
    if not torch.is_grad_enabled():
        return None
    tensors = _differentiable(output)
    if not tensors:
        # The result may have left by another way, such as an attribute: keep the weights.
        if _differentiable((args, kwargs, list(unit.parameters()))):
            unit.set_reshard_after_forward(False, recurse=False)
            unit.set_reshard_after_backward(False, recurse=False)
        return None
    if any(map(is_differentiable_view, tensors)):
        # Changing a view in place, as ReLU(inplace=True) does, would drop the hook.
        return tree_map_only(
            Tensor, lambda t: t.clone() if is_differentiable_view(t) else t, output
        )
    return None


def _differentiable(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]
