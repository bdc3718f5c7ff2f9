"""The private names of FSDP2 that this package relies on. Tested on torch 2.11 and 2.13."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from zpp_comm import NodeExchange
from zpp_train._placeholders import Placeholder, Placeholders
from zpp_train._torch_internals import edit_stamp, local


class Unit:
    """A module that `fully_shard` has given parameters. Their gradients go to `exchange`.

    `tensors` has the index in the exchange of each sharded parameter that is trained.

    The unit always reduces all of its trainable parameters or none, with zeros for those that this
    rank did not use. So its messages have one layout, whatever each rank ran.
    """

    def __init__(self, module: Any, tensors: Mapping[Tensor, int], exchange: NodeExchange) -> None:
        self.module = module
        self.placeholders = Placeholders()
        self._exchange = exchange
        self._group = module._get_fsdp_state()._fsdp_param_group
        self._members = self._group.fsdp_params
        self._tensors = [tensors.get(member.sharded_param) for member in self._members]
        self._trainable = {
            position: member
            for position, member in enumerate(self._members)
            if member.sharded_param.requires_grad
        }
        self._reduce = self._group.post_backward
        self._group.post_backward = self._post_backward
        self._group.unshard = _outside_inference_mode(self._group.unshard)
        self._finish_gather = _outside_inference_mode(self._group.wait_for_unshard)
        self._group.wait_for_unshard = self._wait_for_unshard
        self._free = self._group._to_sharded
        self._group._to_sharded = self._to_sharded
        self._as_gathered: list[tuple[object, bool]] = []

    def before_backward(self, *_: object) -> None:
        """What FSDP2 does when backward reaches the unit's output. A second call does nothing."""
        self.module._get_fsdp_state()._pre_backward(None)

    def gather_input(self) -> Tensor:
        """What this rank puts into the unit's all-gather, as bytes."""
        return torch.cat([m._sharded_param_data.view(torch.uint8) for m in self._members])

    def zero_gradients(self, ranks: int) -> Tensor:
        """What a rank that did not run the unit puts into its reduce-scatter."""
        shards: list[Tensor] = [m._sharded_param_data for m in self._trainable.values()]
        return shards[0].new_zeros(ranks * sum(shard.numel() for shard in shards))

    def deliver(self, reduced: Tensor) -> None:
        """Hand on the result of a reduce-scatter that only other ranks asked for."""
        sizes = [member._sharded_param_data.numel() for member in self._trainable.values()]
        parts = zip(self._trainable.items(), reduced.split(sizes), strict=True)
        for (position, member), padded in parts:
            self._sink(position, padded[: member.sharded_size.numel()], False)

    def has_unreduced_gradients(self) -> bool:
        return any(parameter.grad is not None for _, parameter in self._gathered())

    def deliver_direct_gradients(self) -> None:
        """Hand on gradients that autograd put on the sharded parameters themselves."""
        for position, member in self._trainable.items():
            parameter = member.sharded_param
            if parameter.grad is not None and type(parameter.grad) is not Placeholder:
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
                self._take(position, True, parameter)

    def _gathered(self) -> Iterator[tuple[int, Tensor]]:
        for position, member in self._trainable.items():
            if hasattr(member, "_unsharded_param"):
                yield position, member._unsharded_param

    def _wait_for_unshard(self) -> None:
        self._finish_gather()
        if self._group.is_unsharded and not self._as_gathered:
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
        self._free()

    def _post_backward(self, *_: object) -> None:
        if not self._group.reduce_grads:
            raise RuntimeError(
                "remove set_requires_gradient_sync(False): zpp already keeps micro-batches "
                "inside the node"
            )
        with ExitStack() as hooks:
            if self.has_unreduced_gradients():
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
        if (tensor := self._tensors[position]) is not None:
            self._exchange.add_gradient(tensor, gradient, used=used)


def end_backward(root: Any) -> None:
    """Reduce what is left. FSDP2 does so itself only if backward passed through a unit's output."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def _outside_inference_mode(function: Callable[..., None]) -> Callable[..., None]:
    """Gathered parameters outlive the forward, so they must not be inference tensors."""

    def wrapped(*args: object, **kwargs: object) -> None:
        with torch.inference_mode(False), torch.no_grad():
            function(*args, **kwargs)

    return wrapped
