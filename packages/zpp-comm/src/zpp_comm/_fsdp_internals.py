"""The private names of FSDP2 that this package relies on, each with its reason.

FSDP2 hands a custom collective a flat buffer, and has no public way to say what is in it. This
module predicts that. `_fsdp_trial.py` tries the prediction on the installed torch before it counts.
"""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from zpp_core import travels_exact

# A parameter's shape, with its shards stacked along dimension 0, and its dtype on the wire.
Part = tuple[tuple[int, ...], torch.dtype]


class ParameterGroup:
    """The parameters that FSDP2 sends together, in the order of its buffers."""

    def __init__(self, module: Any, groups: list[Any]) -> None:
        self.module = module
        self._group = self.identity = groups[0]
        # A parameter's own mesh does not say along which of its dimensions FSDP2 shards.
        self._meshes: list[DeviceMesh] = [group.mesh_info.mesh for group in groups]
        # Only `fsdp_params` says which parameters a unit owns, and in which order it gathers them.
        self._members: list[Any] = self._group.fsdp_params
        self.shapes = [_shape(member, self.mesh.size()) for member in self._members]
        self._with_gradients: list[int] = []

    @staticmethod
    def of(module: Any) -> "ParameterGroup | None":
        # The state is the only way from a module to its groups. torch 2.11 has at most one.
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        return None if groups[0] is None else ParameterGroup(module, groups)

    @property
    def mesh(self) -> DeviceMesh:
        return self._meshes[0]

    @property
    def ranks(self) -> list[Any]:
        """The unit's ranks: a flat list for one mesh of one dimension, and otherwise nested."""
        meshes = [mesh.mesh.tolist() for mesh in self._meshes]
        return meshes[0] if len(meshes) == 1 else meshes

    @property
    def has_extensions(self) -> bool:
        # `to_local` may return a view, which lacks a method that was set on the shard itself.
        shards = (member._sharded_local_tensor for member in self._members)
        return any(hasattr(shard, "fsdp_pre_all_gather") for shard in shards)

    @property
    def has_custom_collectives(self) -> bool:
        # `set_custom_all_gather` and `set_custom_reduce_scatter` have no getters.
        collectives = self._group._all_gather_comm, self._group._reduce_scatter_comm
        return not all(type(each).__name__.startswith("Default") for each in collectives)

    @property
    def divide_factor(self) -> float:
        # `set_gradient_divide_factor` has no getter, and torch 2.11's ReduceOp hides its factor.
        return float(self._group.gradient_divide_factor)

    def weights(self) -> list[Part]:
        # `param_dtype` is what the policy, which has no getter, means for this parameter.
        dtypes = (member.param_dtype or member.sharded_param.dtype for member in self._members)
        return list(zip(self.shapes, dtypes, strict=True))

    def gradients(self, dtype: torch.dtype) -> list[Part]:
        """The parts of the reduction's buffer. FSDP2 omits parameters that have no gradient."""
        return [(self.shapes[index], dtype) for index in self._with_gradients]

    def track_gradients(self) -> None:
        # `post_backward` clears the gradients before it reduces them, and no hook precedes it.
        # torch 2.16's `set_reduce_scatter_input_fn` sees them, but would displace the user's own.
        post_backward = self._group.post_backward

        def tracked(*args: object) -> None:
            # torch 2.16 packs gradients by their dtype, and older ones in the order of the weights.
            order = getattr(self._group, "_reduce_scatter_param_indices", range(len(self.shapes)))
            self._with_gradients = [at for at in order if self._has_gradient(self._members[at])]
            post_backward(*args)

        self._group.post_backward = tracked

    def _has_gradient(self, member: Any) -> bool:
        # The gathered parameter has the gradient, and need not be registered on its module now.
        whole = getattr(member, "_unsharded_param", None)
        if whole is None:
            return False
        # torch 2.11 and 2.13 move a gradient out of `.grad` while it waits for a later reduction.
        has_kept = getattr(member, "unsharded_accumulated_grad", None) is not None
        # `set_reduce_scatter_unused_params`, which torch 2.11 lacks, has no getter.
        gets_zeros = getattr(self._group, "reduce_scatter_unused_params", False)
        return bool(whole.grad is not None or has_kept or (gets_zeros and whole.requires_grad))


def _shape(member: Any, ranks: int) -> tuple[int, ...]:
    # `sharded_param` leads to the public DTensor. `fsdp_placement` is FSDP2's among its placements.
    shape, dim = tuple(member.sharded_param.shape), member.fsdp_placement.dim
    if dim == 0 or travels_exact(shape):  # A vector is not reshaped into a matrix.
        return (shape[dim], *shape[:dim], *shape[dim + 1 :])
    return (ranks * shape[0], *shape[1:dim], shape[dim] // ranks, *shape[dim + 1 :])
