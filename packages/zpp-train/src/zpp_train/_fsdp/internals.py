"""Every private name of FSDP2 that zpp-train uses. No method of FSDP2 is replaced.

Each function says why no public call does its job. `probe.py` tries all of them in `prepare`.
"""

from collections.abc import Sequence
from typing import Any


def adopt_shards(module: Any) -> None:
    """Have FSDP2 take over the shards that have replaced its meta parameters in the modules.

    `unshard` would adopt them too, but also gathers them. FSDP2's hook that adopts them again after
    `load_state_dict` is removed: it would take the whole tensors of `zpp_train.gathered` for
    shards.
    """
    group = _group(module)
    group.lazy_init()
    for member in group.fsdp_params:
        member._post_load_hook_handle.remove()


def replace_members(module: Any, stays: Sequence[bool], donor: Any) -> None:
    """Keep the parameters that `stays` marks, and append those of the sharded module `donor`.

    A unit's parameters are fixed by `fully_shard`, which cannot be undone or applied again.
    """
    group = _group(module)
    kept = [member for member, stay in zip(group.fsdp_params, stays, strict=True) if stay]
    group.fsdp_params[:] = kept + _group(donor).fsdp_params
    group.lazy_init()


def enter_backward(module: Any) -> None:
    """Do what FSDP2 does when backward reaches the unit's output. A second call does nothing.

    `unshard` would gather the unit too, but would not have it freed when its backward ends.
    """
    module._get_fsdp_state()._pre_backward(None)


def leave_backward(module: Any) -> None:
    """Do what FSDP2 does when backward reaches the unit's inputs.

    `reshard` would free the unit too, but `enter_backward` would then not gather it again.
    """
    _group(module).post_backward()


def forget_pass(root: Any) -> None:
    """Free all units and end the forward or backward that an exception may have cut short.

    The model must have run a forward. torch 2.11 lacks the public `reset_iter_state`.
    """
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:
        root._get_fsdp_state()._root_post_backward_final_callback()


def _group(module: Any) -> Any:
    return module._get_fsdp_state()._fsdp_param_group
