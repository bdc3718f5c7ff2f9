"""The private names of FSDP2 that this package relies on. Tested on torch 2.11 and 2.13.

Note [Kept weights]
In stages 1 and 2 a unit stays gathered until `release`. Wherever FSDP2 would free its weights, the
unit only *hides* them, by putting the shards back in its modules. So outside forward and backward
the model looks the same in every stage, and the same guards stand in each `.grad`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, ParamModuleInfo
from torch.distributed.tensor import DTensor

from zpp_comm import NodeExchange
from zpp_train._base.slots import Slot, find_slots
from zpp_train._base.torch_internals import edit_stamp, local, own_tensors
from zpp_train._fsdp.pending_weights import Arrivals
from zpp_train._guards.placeholders import Placeholder, Placeholders
from zpp_train._layouts.links import Link


class Unit:
    """A module that `fully_shard` has given parameters. Their gradients go to `exchange`.

    `tensors` has the index in the exchange of each trained parameter. `connect` makes the unit's
    collectives from its parameters. For `keeps_weights`, see Note [Kept weights].

    `backwards` grows whenever this rank's own backward has brought the unit gradients.

    The unit always reduces all of its trainable parameters or none, with zeros for those that this
    rank did not use. So its messages have one layout, whatever each rank ran.
    """

    def __init__(
        self,
        module: Any,
        name: str,
        tensors: Mapping[Slot, int],
        exchange: NodeExchange,
        arrivals: Arrivals,
        connect: Callable[[Sequence[Tensor]], Link],
        keeps_weights: bool,
    ) -> None:
        self.module, self.name = module, name
        self.backwards = 0
        self._keeps_weights = keeps_weights
        self._exchange, self._arrivals = exchange, arrivals
        self._connect = connect
        self._group = module._get_fsdp_state()._fsdp_param_group
        self._members = self._group.fsdp_params
        self._index_members(tensors)
        self._reduce = self._group.post_backward
        self._group.post_backward = self._post_backward
        self._start_gather = _outside_inference_mode(self._group.unshard)
        self._group.unshard = self._unshard
        self._finish_gather = _outside_inference_mode(self._group.wait_for_unshard)
        self._group.wait_for_unshard = self._wait_for_unshard
        self._free = self._group._to_sharded
        self._group._to_sharded = self._to_sharded
        self._as_gathered: list[tuple[object, bool]] = []
        if keeps_weights:
            # FSDP2 does not ask for a gathered unit when a checkpoint recomputes it.
            module.register_forward_pre_hook(lambda *_: self._show())

    def _index_members(self, tensors: Mapping[Slot, int]) -> None:
        self._trainable = {
            position: member
            for position, member in enumerate(self._members)
            if member.sharded_param.requires_grad
        }
        self._tensors = {
            position: tensors[_slot(member)]
            for position, member in self._trainable.items()
            if _slot(member) in tensors
        }
        self.placeholders = Placeholders()
        self.link = self._connect([member.sharded_param for member in self._members])

    def reshard_keeping_flags(self) -> None:
        """Carry `requires_grad` over from the gathered parameters, where a user may have set it."""
        for position, (stamp, flag) in enumerate(self._as_gathered):
            member = self._members[position]
            if (now := member._unsharded_param.requires_grad) != flag:
                member.sharded_param.requires_grad_(now)
                self._as_gathered[position] = stamp, now
        self.release()

    def release(self) -> None:
        self.module.reshard()
        self.free_if_hidden()

    def free_if_hidden(self) -> None:
        if self._keeps_weights and not self._as_gathered:
            self._free()

    def refresh(self, shards: Mapping[Slot, Tensor]) -> set[int]:
        """Follow the layers that have become `FrozenLayer`s, and whatever else has been frozen.

        Returns the tensors of the exchange that are no longer trained.
        """
        before = {_slot(self._members[at]): tensor for at, tensor in self._tensors.items()}
        members = [new for old in self._members for new in self._successors(old, shards)]
        trainable = [member for member in members if member.sharded_param.requires_grad]
        if members != self._members or trainable != list(self._trainable.values()):
            self._members[:] = members
            self._group._init_mp_dtypes()
            self._index_members(before)
        return set(before.values()) - set(self._tensors.values())

    def _successors(self, member: Any, shards: Mapping[Slot, Tensor]) -> Iterator[Any]:
        layer, name = _slot(member)
        if name in own_tensors(layer):
            yield member
            return
        group, layers = self._group, dict.fromkeys((layer, *member._module_info.shared_modules))
        for stand_in, (first, *others) in find_slots(layers).items():
            if first in shards:
                assert isinstance(stand_in, nn.Parameter)
                place = ParamModuleInfo(*first, [m for m, _ in others], [n for _, n in others])
                meshes = group.mesh_info, group.post_forward_mesh_info
                policies = group.mp_policy, group.offload_policy
                new = FSDPParam(stand_in, place, *meshes, group.device, None, *policies)
                new._param_fqn = member._param_fqn
                _fill(new, shards[first])
                yield new

    def before_backward(self, *_: object) -> None:
        """What FSDP2 does when backward reaches the unit's output. A second call does nothing."""
        self.module._get_fsdp_state()._pre_backward(None)

    def shards(self, trainable: bool) -> list[Tensor]:
        members = enumerate(self._members)
        return [m._sharded_param_data for at, m in members if (at in self._trainable) == trainable]

    def shards_by_whole(self) -> dict[Tensor, Tensor]:
        """A forward leaves gathered parameters in the modules, and a user may still hold them."""
        gathered = (m for m in self._members if hasattr(m, "_unsharded_param"))
        return {member._unsharded_param: member.sharded_param for member in gathered}

    def gather_input(self) -> Tensor:
        """What this rank puts into the unit's all-gather, as bytes."""
        self._arrivals.receive(self._tensors.values())
        parts = [member._sharded_param_data.view(torch.uint8) for member in self._members]
        return torch.cat(parts).to(self._group.device)

    def zero_gradients(self, ranks: int) -> Tensor:
        """What a rank that did not run the unit puts into its reduce-scatter."""
        shards: list[Tensor] = [m._sharded_param_data for m in self._trainable.values()]
        size = ranks * sum(shard.numel() for shard in shards)
        return shards[0].new_zeros(size, device=self._group.device)

    def deliver(self, reduced: Tensor) -> None:
        """Hand on the result of a reduce-scatter that only other ranks asked for."""
        sizes = [member._sharded_param_data.numel() for member in self._trainable.values()]
        parts = zip(self._trainable.items(), reduced.split(sizes), strict=True)
        for (position, member), padded in parts:
            self._sink(position, padded[: member.sharded_size.numel()], False)

    def has_unreduced_gradients(self) -> bool:
        return any(parameter.grad is not None for _, parameter in self._gathered())

    def has_direct_gradients(self) -> bool:
        return any(True for _ in self._with_direct_gradients())

    def deliver_direct_gradients(self) -> None:
        """Hand on gradients that autograd put on the sharded parameters themselves."""
        for position, parameter in self._with_direct_gradients():
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
            self._take(position, True, parameter)

    def _with_direct_gradients(self) -> Iterator[tuple[int, Any]]:
        for position, member in self._trainable.items():
            parameter = member.sharded_param
            if parameter.grad is not None and type(parameter.grad) is not Placeholder:
                yield position, parameter

    def _gathered(self) -> Iterator[tuple[int, Tensor]]:
        for position, member in self._trainable.items():
            if hasattr(member, "_unsharded_param"):
                yield position, member._unsharded_param

    def _unshard(self, *args: object, **kwargs: object) -> None:
        self._arrivals.receive(self._tensors.values())
        with self._arrivals.unguarded():
            self._start_gather(*args, **kwargs)

    def _wait_for_unshard(self) -> None:
        with self._arrivals.unguarded():
            self._finish_gather()
        self._show()

    def _show(self) -> None:
        if self._group.is_unsharded and not self._as_gathered:
            for member in self._members if self._keeps_weights else ():
                member._setattr_on_modules(member._unsharded_param)
            wholes = [member._unsharded_param for member in self._members]
            self._as_gathered = [(edit_stamp(whole), whole.requires_grad) for whole in wholes]

    def _to_sharded(self) -> None:
        """Refuse to throw away a change to the gathered parameters."""
        as_gathered, self._as_gathered = self._as_gathered, []
        for position, (stamp, flag) in enumerate(as_gathered):
            member = self._members[position]
            whole = member._unsharded_param
            harmless_flags = (flag, position in self._trainable)
            if edit_stamp(whole) != stamp or whole.requires_grad not in harmless_flags:
                raise RuntimeError(
                    f"{member._param_fqn} was edited, frozen or unfrozen during or after a "
                    f"forward, and that would be lost; change parameters before prepare()"
                )
        if not self._keeps_weights:
            self._free()
        elif as_gathered:
            for member in self._members:
                member._setattr_on_modules(member.sharded_param)

    def _post_backward(self, *_: object) -> None:
        if not self._group.reduce_grads:
            raise RuntimeError(
                "remove set_requires_gradient_sync(False): zpp already keeps micro-batches "
                "inside the node"
            )
        with ExitStack() as hooks:
            if self.has_unreduced_gradients():
                self.backwards += 1
                self.placeholders.withdraw()
                for position, whole in self._gathered():
                    sharded = self._members[position].sharded_param
                    used = whole.grad is not None or sharded.grad is not None
                    if whole.grad is None:
                        whole.grad = torch.zeros_like(whole)
                    # FSDP2 runs these hooks on its reduce stream, and waits for that stream when
                    # backward ends.
                    take = functools.partial(self._take, position, used)
                    hooks.enter_context(sharded.register_post_accumulate_grad_hook(take))
            self._reduce()

    def _take(self, position: int, used: bool, parameter: Tensor) -> None:
        self._sink(position, local(parameter.grad), used)
        self.placeholders.leave_in(parameter)

    def _sink(self, position: int, gradient: Tensor, used: bool) -> None:
        if (tensor := self._tensors.get(position)) is not None:
            self._exchange.add_gradient(tensor, gradient, used=used)


def fill_shards(module: Any, shards: Mapping[Slot, Tensor]) -> None:
    """Give a unit that was sharded on the meta device its padded shards, without copying them."""
    for member in module._get_fsdp_state()._fsdp_param_group.fsdp_params:
        _fill(member, shards[_slot(member)])


def _fill(member: Any, padded: Tensor) -> None:
    # That hook would take whatever stands in the module after load_state_dict() for the shard.
    member._post_load_hook_handle.remove()
    old, shard = member.sharded_param, padded[: member.sharded_size[0]]
    # Only described this way, because from_local would move an offloaded shard to the GPU.
    member._sharding_spec = DTensor.from_local(
        shard.to("meta"), old.device_mesh, old.placements, shape=old.shape, stride=old.stride()
    )._spec
    member.sharded_param = nn.Parameter(member.to_sharded_dtensor(shard), old.requires_grad)
    member._sharded_param_data = padded.view(-1)
    member._setattr_on_modules(member.sharded_param)


def _slot(member: Any) -> Slot:
    return member._module_info.module, member._module_info.param_name


def is_gathered(module: Any) -> bool:
    """Whether whole weights stand in the unit's modules."""
    group = module._get_fsdp_state()._fsdp_param_group
    if group is None or not group.is_unsharded:
        return False
    layer, name = _slot(first := group.fsdp_params[0])
    return own_tensors(layer)[name] is not first.sharded_param


def gather_root(root: Any) -> None:
    """What a call of the model itself would do first."""
    root._get_fsdp_state()._lazy_init()
    root.unshard()


def end_backward(root: Any) -> None:
    """Reduce what is left. FSDP2 does so itself only if backward passed through a unit's output."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def _outside_inference_mode(function: Callable[..., None]) -> Callable[..., None]:
    """Gathered parameters outlive the forward, so they must not be inference tensors."""

    def wrapped(*args: object, **kwargs: object) -> None:
        with torch.inference_mode(False), torch.no_grad():
            function(*args, **kwargs)

    return wrapped
