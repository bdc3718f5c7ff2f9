"""The private names of FSDP2 that this package relies on. Tested on torch 2.11 and 2.13."""

from typing import Any

import torch

# A parameter's whole shape, with the sharded dimension first, and its dtype on the wire.
Part = tuple[tuple[int, ...], torch.dtype]


class ParameterGroup:
    """The parameters that FSDP2 sends together, in the order of its buffers."""

    def __init__(self, module: Any, groups: list[Any]) -> None:
        self.module = module
        self._groups = groups
        self._group = self.identity = groups[0]
        self._with_gradients: list[Any] = []

    @staticmethod
    def of(module: Any) -> "ParameterGroup | None":
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        return None if groups[0] is None else ParameterGroup(module, groups)

    @property
    def device(self) -> torch.device:
        return torch.device(self._group.device)

    @property
    def ranks(self) -> list[Any]:
        """Nested unless there is one mesh of one dimension."""
        meshes = [group.mesh_info.mesh.mesh.tolist() for group in self._groups]
        return meshes[0] if len(meshes) == 1 else meshes

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return list(map(_shape, self._group.fsdp_params))

    @property
    def has_extensions(self) -> bool:
        members = self._group.fsdp_params
        return any(hasattr(m._sharded_local_tensor, "fsdp_pre_all_gather") for m in members)

    @property
    def has_custom_collectives(self) -> bool:
        collectives = self._group._all_gather_comm, self._group._reduce_scatter_comm
        return not all(type(each).__name__.startswith("Default") for each in collectives)

    @property
    def divide_factor(self) -> float:
        return float(self._group.gradient_divide_factor)

    def weights(self) -> list[Part]:
        return [(_shape(m), m.param_dtype or m.orig_dtype) for m in self._group.fsdp_params]

    def gradients(self, dtype: torch.dtype) -> list[Part]:
        """FSDP2 leaves parameters that have no gradient out of a reduction."""
        return [(_shape(member), dtype) for member in self._with_gradients]

    def track_gradients(self) -> None:
        post_backward = self._group.post_backward

        def tracked(*args: object) -> None:
            self._with_gradients = list(filter(self._has_gradient, self._group.fsdp_params))
            post_backward(*args)

        self._group.post_backward = tracked

    def _has_gradient(self, member: Any) -> bool:
        whole = getattr(member, "_unsharded_param", None)
        if whole is None:
            return False
        gets_zeros = getattr(self._group, "reduce_scatter_unused_params", False)
        has_one = member.unsharded_accumulated_grad is not None or whole.grad is not None
        return bool(has_one or (gets_zeros and whole.requires_grad))


def _shape(member: Any) -> tuple[int, ...]:
    shape, dim = tuple(member._orig_size), member.fsdp_placement.dim
    return (shape[dim], *shape[:dim], *shape[dim + 1 :])
