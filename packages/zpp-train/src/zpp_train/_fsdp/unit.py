"""A module whose parameters FSDP2 gathers and frees together.

Note [Taking gradients]
A hook on each gathered parameter takes its gradient as soon as autograd has it. FSDP2 so finds none
to reduce, and only frees the unit. From there a gradient takes the same way as in stage 2.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from zpp_train._base.hooks import never_compiled, weakly
from zpp_train._base.slots import Slot, find_slots, put
from zpp_train._base.torch_internals import (
    is_in_transform,
    local,
    own_tensors,
    sharing_parameters,
    version,
    wrapper_stamp,
)
from zpp_train._base.units import name_after
from zpp_train._fsdp import internals
from zpp_train._fsdp.outputs import without_aliases
from zpp_train._fsdp.wholes import Freed, Whole
from zpp_train._loading.shards import return_free_memory


class Owner(Protocol):
    """What a unit calls as it runs."""

    def before_gather(self, unit: "Unit") -> None: ...

    def allocate(self, size: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def gather(self, unit: "Unit", whole: Tensor, shards: Tensor) -> None: ...

    def take_gradient(self, unit: "Unit", member: "Member", gradient: Tensor) -> None: ...


class _Hidden:
    """Carries arguments or an output past FSDP2's hook. See Note [Calls]."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents


@dataclass(eq=False)
class Member:
    """One parameter of a unit.

    The module's `slot` holds `shard`, or `whole` while the unit is gathered. FSDP2 creates `whole`
    once, and from then on only frees and refills its storage.

    Attributes:
        stamp: the version and the storage of `whole`, which only an edit changes.
        flag: the `requires_grad` with which `whole` was last gathered.
    """

    slot: Slot
    shard: Tensor
    whole: Tensor | None = None
    stamp: tuple[int, object] | None = None
    flag: bool = False
    is_hooked: bool = False

    def __post_init__(self) -> None:
        self._wrapper = wrapper_stamp(self.shard)

    def was_assigned(self) -> bool:
        """Whether the shard's `.data` has been assigned since the last call."""
        before, self._wrapper = self._wrapper, wrapper_stamp(self.shard)
        return before[0] == self._wrapper[0] and before[1] is not self._wrapper[1]

    @property
    def current(self) -> Tensor:
        return own_tensors(self.slot[0])[self.slot[1]]


class Unit:
    """Shards the meta parameters in `module`, and moves their padded shards out of `values`.

    Attributes:
        members: in the order in which FSDP2 lays their shards end to end.
    """

    def __init__(
        self,
        module: Any,
        name: str,
        mesh: DeviceMesh,
        values: dict[Slot, Tensor],
        owner: Owner,
        *,
        offloads: bool,
    ) -> None:
        self.module = module
        self.name, self._mesh, self._owner, self._offloads = name, mesh, owner, offloads
        self._was_gathered = self._is_kept = False
        self._kind = Whole
        # `fully_shard` puts its hooks before and after these.
        module.register_forward_pre_hook(self._after_gather, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._hide_output)
        self.members = self._shard(module, values)
        module.register_forward_pre_hook(self._before_gather, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._reveal_output)
        self.module.set_custom_all_gather(_AllGather(self, owner))

    @property
    def is_gathered(self) -> bool:
        return bool(self.members) and self.members[0].current is not self.members[0].shard

    def enter_backward(self) -> None:
        self.mark(Whole)
        internals.enter_backward(self.module)

    def gather(self) -> None:
        self.mark(Whole)
        self.module.unshard()

    def leave_backward(self) -> None:
        internals.leave_backward(self.module)
        self.mark_if_freed()

    def mark(self, kind: type[Whole]) -> None:
        if kind is not self._kind:
            self._kind = kind
            for member in self.members:
                if member.whole is not None:
                    member.whole.__class__ = kind

    def mark_if_freed(self) -> None:
        if not self.is_gathered:
            self.mark(Freed)

    def keep_gathered(self, keeps: bool) -> None:
        """With `keeps`, the unit stays gathered after forward and backward, until `release`."""
        if keeps != self._is_kept:
            self._is_kept = keeps
            self.module.set_reshard_after_backward(not keeps, recurse=False)
            # The root unit, which has no name, is never freed after a forward anyway.
            if self.name:
                self.module.set_reshard_after_forward(not keeps, recurse=False)

    def gather_input(self) -> Tensor:
        """What FSDP2 would put into the unit's all-gather on this rank, as bytes."""
        parts = []
        for member in self.members:
            shard, data = member.shard, local(member.shard).detach().reshape(-1).view(torch.uint8)
            room = -(-len(shard) // self._mesh.size()) * shard.shape[1:].numel()
            parts += [data, data.new_zeros(room * shard.dtype.itemsize - len(data))]
        return torch.cat([part.to(self._mesh.device_type, non_blocking=True) for part in parts])

    def follow_gather(self) -> None:
        """Note the parameters that FSDP2 has just gathered. See Note [Taking gradients]."""
        for member in self.members:
            if (whole := member.current) is not member.whole:
                member.whole, member.stamp, member.is_hooked = whole, _stamp(whole), False
                whole.__class__ = Whole
            member.flag = whole.requires_grad
            if member.flag and not member.is_hooked:
                member.is_hooked = True
                whole.register_post_accumulate_grad_hook(weakly(self._take, weakref.ref(member)))

    def check_gathered(self, *, flags: bool = True) -> None:
        """Raise if a parameter was changed in a way that freeing the gathered copy would lose."""
        for member in self.members:
            if member.was_assigned():
                raise RuntimeError(
                    f"the .data of {self._name_of(member)} was assigned, which does not reach a "
                    f"shard; write it in place, with .data.copy_(), or choose Config(stage=2)"
                )
            if (whole := member.whole) is None:
                continue
            is_reflagged = whole.requires_grad not in (member.flag, member.shard.requires_grad)
            if _stamp(whole) != member.stamp or (flags and is_reflagged):
                member.stamp, member.flag = _stamp(whole), whole.requires_grad
                raise RuntimeError(
                    f"{self._name_of(member)} was edited, frozen, unfrozen or cast during or after "
                    f"a forward, and that would be lost; change parameters before prepare(). "
                    f"Update a frozen teacher right after step(), or choose Config(stage=2)"
                )

    def keep_flags(self) -> None:
        """Copy to the shards any `requires_grad` that the user changed on gathered parameters."""
        for member in self.members:
            if member.whole is not None and member.whole.requires_grad != member.flag:
                member.flag = member.whole.requires_grad
                member.shard.requires_grad_(member.flag)

    def release(self) -> None:
        self.module.reshard()
        self.mark(Whole)
        try:
            self.check_gathered()
        finally:
            self.mark(Freed)

    def follow_freezing(self, values: dict[Slot, Tensor]) -> None:
        """Drop the members that have become codes, and shard the parameters that replace them."""
        stays = [name in own_tensors(layer) for layer, name in (m.slot for m in self.members)]
        if all(stays):
            return
        layers = {layer for layer, _ in values}
        twins = {sharing_parameters(m): m for m in self.module.modules() if m in layers}
        for twin, layer in twins.items():
            values.update({(twin, n): values.pop((m, n)) for m, n in list(values) if m is layer})
        new = self._shard(donor := nn.Sequential(*twins), values)
        internals.replace_members(self.module, stays, donor)
        self.members = [member for member, stay in zip(self.members, stays, strict=True) if stay]
        self.members += [Member((twins[m.slot[0]], m.slot[1]), m.shard) for m in new]

    def _shard(self, module: nn.Module, values: dict[Slot, Tensor]) -> list[Member]:
        slots, order = find_slots(module.modules()), dict[Tensor, None]()
        # A copy from memory that is not pinned would hold the host up for each unit.
        pins = self._mesh.device_type != "cpu"
        policy = CPUOffloadPolicy(pin_memory=pins) if self._offloads else OffloadPolicy()
        original = type(module)
        fully_shard(
            module,
            mesh=self._mesh,
            offload_policy=policy,
            ignored_params={p for p in module.parameters() if not p.is_meta},
            # `setdefault` records FSDP2's order, and returns None for the default placement.
            shard_placement_fn=order.setdefault,
        )
        name_after(type(module), original)
        members = [_filled(slots[meta], values) for meta in order]
        if members:
            internals.adopt_shards(module)
        return members

    @never_compiled
    def _before_gather(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        self._check_call()
        self._owner.before_gather(self)
        self.mark(Whole)
        self.check_gathered(flags=torch.is_grad_enabled())
        self._was_gathered = self.is_gathered and self.members[0].current is self.members[0].whole
        if torch.is_inference_mode_enabled():
            # Gathered parameters outlive the forward, so they must not be inference tensors.
            with torch.inference_mode(False), torch.no_grad():
                self.module.unshard()
        return (_Hidden((args, kwargs)),), {}

    def _check_call(self) -> None:
        if is_in_transform():
            raise RuntimeError(
                "the transforms of torch.func, such as vmap and grad, cannot run over the units of "
                "stage 3; use torch.autograd.grad, or choose Config(stage=2)"
            )
        for member in self.members:
            if (current := member.current) is not member.shard and current is not member.whole:
                raise RuntimeError(
                    f"{self._name_of(member)} has been replaced, as by functional_call, but "
                    f"stage 3 runs a unit with its own weights only; choose Config(stage=2)"
                )

    @never_compiled
    def _after_gather(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._was_gathered or torch.is_grad_enabled():
            self.follow_gather()
        return args[0].contents

    @never_compiled
    def _hide_output(self, _: nn.Module, args: object, output: object) -> object:
        wholes = (member.whole for member in self.members if member.whole is not None)
        return None if output is None else _Hidden(without_aliases(output, wholes))

    @never_compiled
    def _reveal_output(self, _: nn.Module, args: object, output: _Hidden | None) -> object:
        self.mark_if_freed()
        return None if output is None else output.contents

    def _take(self, reference: "weakref.ref[Member]", whole: Tensor) -> None:
        gradient, whole.grad = whole.grad, None
        if gradient is not None and (member := reference()) is not None:
            self._owner.take_gradient(self, member, gradient)

    def _name_of(self, member: Member) -> str:
        layer, name = member.slot
        path = next(path for path, each in self.module.named_modules() if each is layer)
        return ".".join(filter(None, (self.name, path, name)))


def _filled(slots: Sequence[Slot], values: dict[Slot, Tensor]) -> Member:
    padded, *_ = [values.pop(slot) for slot in slots]
    meta: Any = own_tensors(slots[0][0])[slots[0][1]]
    shard = DTensor.from_local(
        padded[: len(local(meta))].clone(memory_format=torch.contiguous_format),
        meta.device_mesh,
        meta.placements,
        shape=meta.shape,
        stride=meta.stride(),
    ).to(padded.device)  # `from_local` moves an offloaded shard to the GPU.
    put(slots, parameter := nn.Parameter(shard, meta.requires_grad))
    del padded, _
    return_free_memory()
    return Member(slots[0], parameter)


def _stamp(whole: Tensor) -> tuple[int, object]:
    return version(whole), whole.untyped_storage()


class _AllGather:
    """The interface that FSDP2 asks of a custom all-gather."""

    def __init__(self, unit: Unit, owner: Owner) -> None:
        self._unit, self._owner = unit, owner

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._owner.allocate(size, dtype)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        self._owner.gather(self._unit, output_tensor, input_tensor)
