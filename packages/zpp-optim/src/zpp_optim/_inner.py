"""The user's optimizer, moved from the model's parameters onto their masters."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from zpp_optim._combined import Combined, members_of
from zpp_optim._fused import multiply, runs
from zpp_optim._guards import absent_gradient
from zpp_optim._interruptions import Damage, Interruptions
from zpp_optim._reach import ELEMENTWISE, TENSORWISE
from zpp_optim._torch_internals import foreach_copy, step_hooks
from zpp_optim._transport import Streaming

# These update each parameter on its own, from one evaluation of the loss.
_SEPARABLE = (*ELEMENTWISE, *TENSORWISE, optim.SparseAdam)
_FUSED_ON = {
    optim.Adam: {"cpu", "cuda"},
    optim.AdamW: {"cpu", "cuda"},
    optim.SGD: {"cpu", "cuda"},
    optim.Adagrad: {"cpu"},
}
# These keys of a group say how this job computes an update, and not what the update is.
_IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")
# A streamed update runs in about this many parts. Each costs a pass over all parameters in Python.
_STREAMED_PARTS = 4
SHARED_STATE = "shared_state"


class InnerOptimizer:
    """Steps the user's optimizer, whose object and groups stay, so that its schedulers still work.

    Its `zero_grad`, `add_param_group`, `state_dict` and `load_state_dict` are redirected to
    `outer`, as are those of each member of a `Combined`. A direct call of its `step` raises.
    """

    def __init__(self, optimizer: optim.Optimizer, outer: optim.Optimizer) -> None:
        self.optimizer, self._outer, self._members = optimizer, outer, members_of(optimizer)
        self._masters: list[Tensor] = []
        self._sizes: list[int] = []
        self._kinds: list[object] = []
        self._stand_ins: list[Tensor] = []
        self._fused_if_possible: list[int] = []
        self._groups = 0
        self._is_stepping = self._has_closure = False
        for member in self._members:
            member.register_step_pre_hook(self._refuse_direct_step)
            vars(member)["zero_grad"] = functools.partial(self._zero_grad, member)
            for name in ("add_param_group", "state_dict", "load_state_dict"):
                vars(member)[name] = getattr(outer, name)

    def original(self, method: str, *args: object) -> Any:
        return getattr(type(self.optimizer), method)(self.optimizer, *args)

    def move_onto(self, masters: Sequence[Tensor]) -> None:
        """Replace the parameters by `masters`, in the groups added since the last call.

        torch keeps a group's `step` counters on its device if it is fused, and else on the host.
        So fusing is settled here, before any counter is made or loaded.
        """
        groups = [(member, group) for member in self._members for group in member.param_groups]
        remaining = iter(masters)
        for number, (member, group) in enumerate(groups[self._groups :], self._groups):
            for at, parameter in enumerate(group["params"]):
                group["params"][at] = master = next(remaining)  # LBFGS holds this very list.
                if state := member.state.pop(parameter, None):
                    member.state[master] = {
                        key: _initial_state(key, value, parameter, master, group)
                        for key, value in state.items()
                    }
            if _can_fuse(member, group):
                group["fused"] = True
                # SGD has no step counter, and Adagrad fuses only on the CPU, so both can turn
                # fusing on and off between steps.
                if not isinstance(member, optim.Adam):
                    self._fused_if_possible.append(number)
        self._groups = len(groups)
        for master in masters:
            self._masters.append(master)
            self._sizes.append(master.numel())
            self._kinds.append(_kind(master) if master.numel() else None)
            self._stand_ins.append(absent_gradient(master))
            master.grad = self._stand_ins[-1]

    def shared_state(self) -> list[dict[str, Any]]:
        """What each member saves beside its groups and its parameters' state."""
        found = []
        for member in self._members:
            saved = {"state": {}} if type(member) in _SEPARABLE else type(member).state_dict(member)
            state = {key: value for key, value in saved["state"].items() if type(key) is not int}
            found.append({k: v for k, v in saved.items() if k != "param_groups"} | {"state": state})
        return found

    def load(self, saved: dict[str, Any]) -> None:
        """Load `saved`, but keep this job's `fused`, `foreach` and similar options.

        torch then puts the state on the devices that those options need. `saved` may have the
        result of `shared_state`, under the key `SHARED_STATE`.
        """
        groups = [
            {key: value for key, value in theirs.items() if key not in _IMPLEMENTATION}
            | {key: ours[key] for key in _IMPLEMENTATION if key in ours}
            for ours, theirs in zip(self.optimizer.param_groups, saved["param_groups"], strict=True)
        ]
        state = {index: _with_step_on_host(each) for index, each in saved["state"].items()}
        shared = saved.get(SHARED_STATE) or [{"state": {}}] * len(self._members)
        for member, its_own in zip(self._members, shared, strict=True):
            own, groups = groups[: len(member.param_groups)], groups[len(member.param_groups) :]
            others = {at for group in groups for at in group["params"]}
            its_state = {key: state.pop(key) for key in list(state) if key not in others}
            whole = saved | its_own | {"param_groups": own, "state": its_state | its_own["state"]}
            type(member).load_state_dict(member, whole)
        if isinstance(self.optimizer, Combined):
            self.optimizer.follow_groups()

    def takes_closure(self) -> bool:
        """Whether the optimizer may evaluate the loss more than once in a step, as LBFGS does."""
        kind = type(self.optimizer)
        return kind not in _SEPARABLE and len(inspect.signature(kind.step).parameters) > 1

    def step(
        self,
        gradients: Sequence[Tensor | None],
        factor: float,
        limit: int,
        stream: Streaming | None,
        interruptions: Interruptions,
    ) -> None:
        """Apply `factor` times `gradients`, to about `limit` elements at a time where possible."""
        # An unknown class, or a user's step hook, may count steps or read all gradients together,
        # so it must get a single `step()`. The one hook allowed here is zpp's own.
        is_separable = all(type(m) in _SEPARABLE and len(step_hooks(m)) == 1 for m in self._members)
        order = stream.update_order() if stream is not None and is_separable else None
        if order is None:
            stream, order = None, range(len(self._masters))
        else:
            limit = min(limit, sum(self._sizes) // _STREAMED_PARTS)
        cuts = runs([self._sizes[at] for at in order], limit) if is_separable else [slice(None)]
        parts = [order[cut] for cut in cuts]
        interruptions.at_stake = Damage.GRADIENTS
        with self._stepping():
            self._detach(order[len(parts[0]) :])
            for part in parts:
                self._attach(part, gradients, factor, in_place=True)
                for number in self._fused_if_possible:
                    group = self.optimizer.param_groups[number]
                    group["fused"] = self._can_fuse_now(group)
                interruptions.at_stake = Damage.WEIGHTS
                for member in self._members:
                    member.step()
                if part is not parts[-1]:
                    self._detach(part)
                if stream is not None:
                    with interruptions.risking(Damage.WEIGHTS, sends=True):
                        stream.updated(part)

    def step_with(self, prepare: Callable[[], object], closure: Callable[[], Any]) -> Any:
        """Run `prepare()` and then `step(closure)`, and undo the step if either raises.

        Both `prepare` and `closure` must call `set_gradients`.
        """
        optimizer, own = self.optimizer, {id(master): master for master in self._masters}
        state, groups = copy.deepcopy((optimizer.state, optimizer.param_groups), own)
        values = [master.detach().clone() for master in self._masters]
        try:
            with self._stepping(has_closure=True):
                prepare()
                return optimizer.step(closure)
        except BaseException:
            optimizer.state.clear()
            optimizer.state.update(state)
            for group, saved in zip(optimizer.param_groups, groups, strict=True):
                group.update(saved, params=group["params"])
            foreach_copy(self._masters, values)
            raise

    def set_gradients(self, gradients: Sequence[Tensor | None], factor: float) -> None:
        # The closure may add to the model's gradients, so they must stay scaled.
        self._attach(range(len(self._masters)), gradients, factor, in_place=False)

    def _attach(
        self,
        part: Sequence[int],
        gradients: Sequence[Tensor | None],
        factor: float,
        *,
        in_place: bool,
    ) -> None:
        """Each master gets `factor` times its gradient, in its own dtype, device and layout."""
        attached, targets, sources = [], [], []
        for at in part:
            master, kind, gradient = self._masters[at], self._kinds[at], gradients[at]
            if gradient is None or kind is None:
                master.grad = None
                continue
            if gradient.is_sparse:
                gradient = gradient.clone()
            elif not in_place or _kind(gradient) != kind:
                sources.append(gradient)
                gradient = torch.empty_like(master)
                targets.append(gradient)
            master.grad = gradient
            attached.append(gradient)
        if targets:
            foreach_copy(targets, sources)
        multiply(attached, factor)

    def _detach(self, part: Sequence[int]) -> None:
        for at in part:
            self._masters[at].grad = None

    @contextmanager
    def _stepping(self, *, has_closure: bool = False) -> Iterator[None]:
        self._is_stepping, self._has_closure = True, has_closure
        try:
            yield
        finally:
            self._is_stepping = self._has_closure = False
            for master, stand_in in zip(self._masters, self._stand_ins, strict=True):
                master.grad = stand_in

    def _can_fuse_now(self, group: dict[str, Any]) -> bool:
        stepping = [master for master in group["params"] if master.grad is not None]
        if any(master.grad.is_sparse for master in stepping):
            return False
        # Fused SGD fails on a step in which only some parameters are new to it.
        has_state = {bool(self.optimizer.state.get(master)) for master in stepping}
        return not group.get("momentum") or len(has_state) < 2

    def _zero_grad(self, member: optim.Optimizer, set_to_none: bool = True) -> None:
        if self._is_stepping:
            type(member).zero_grad(member, set_to_none)
        if self._has_closure or not self._is_stepping:
            self._outer.zero_grad(set_to_none)

    def _refuse_direct_step(self, *_: object) -> None:
        if not self._is_stepping:
            raise RuntimeError(
                "this optimizer was handed to zpp and would update nothing; "
                "call step() on the optimizer that zpp returned"
            )


def is_wrapped(optimizer: optim.Optimizer) -> bool:
    """Whether `optimizer` has been wrapped by zpp, or is itself such a wrapper."""
    owners = [getattr(hook, "__self__", None) for hook in step_hooks(optimizer)]
    return any(isinstance(x, InnerOptimizer) for x in (*owners, *vars(optimizer).values()))


def _kind(tensor: Tensor) -> object:
    return tensor.dtype, tensor.get_device(), tensor.stride()


def _with_step_on_host(state: Any) -> Any:
    """torch moves a loaded `step` counter to the device when needed, but never to the host."""
    has_step = isinstance(state, dict) and isinstance(state.get("step"), Tensor)
    return state | {"step": state["step"].cpu()} if has_step else state


def _initial_state(
    key: str, value: object, parameter: Tensor, master: Tensor, group: dict[str, Any]
) -> object:
    """Fit to `master` the state made by the constructor. Adagrad's is one value throughout."""
    if not isinstance(value, Tensor):
        return value
    if key == "step":
        return value.to(master.device) if group.get("fused") else value
    if value.shape != parameter.shape:
        return value.to(master.device)
    values = value.reshape(-1)[: master.numel()].view(master.shape)
    return torch.empty_like(master).copy_(values)


def _can_fuse(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    devices = _FUSED_ON.get(type(optimizer), set())
    suits = (m.device.type in devices and m.is_contiguous() for m in group["params"])
    if not devices or not all(suits):
        return False
    return group["fused"] is None and group["foreach"] is None and not group["differentiable"]
