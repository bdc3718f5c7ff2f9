"""The two ways in which a script's optimizer and its parameters are handed to `prepare`.

Note [Held parameters]
A script pairs models and optimizers freely, and goes on to copy, load and freeze its models. Below
stage 3 `prepare` keeps the parameter objects. So unless the model itself must change, `prepare`
gets a module that merely holds one optimizer's parameters, and the script's models stay plain.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zpp_optim._checks import parameters_of
from zpp_train._base.config import Config
from zpp_train._base.fingerprints import Fingerprints, checksums
from zpp_train._base.torch_internals import version
from zpp_train._frontends.accelerate.arguments import WHOLE_MODELS, takes_whole_models
from zpp_train._frontends.accelerate.replication import differing
from zpp_train._frontends.own_weights import OwnWeightsWarning
from zpp_train._guards.saving import warn_of_shards
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import groups_of
from zpp_train._runtime.outer_step import vocabularies
from zpp_train._runtime.prepare import prepare
from zpp_train._weights.gathering import names_by_parameter


class Binding:
    """A model and its optimizer, as `prepare` takes them.

    Attributes:
        dtypes: the parameters' dtypes before `prepare`.
        trained: by name, the parameters that have masters.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, config: Config) -> None:
        self.dtypes = {n: p.dtype for n, p in model.named_parameters(remove_duplicate=False)}
        self.model, self.optimizer = prepare(model, optimizer, config)
        self.prepared = self.optimizer._prepared
        self.trained = {e.name: e for e in self.prepared.entries() if e.master is not None}
        self.own_weights = OwnWeightsWarning(self.prepared)
        warn_of_shards(model, self.prepared.edits, "accelerator.get_state_dict")

    @property
    def is_agreed(self) -> bool:
        """Whether all nodes have the same weights, as they always do without local steps."""
        return self.prepared.outer is None or self.prepared.outer.is_agreed

    def names(self) -> dict[Tensor, str]:
        """The names of the model's parameters, and of the masters in the optimizer's groups."""
        masters = {e.held: name for name, e in self.trained.items() if e.held is not None}
        return names_by_parameter(self.prepared) | masters

    def begin_step(self) -> None:
        """Call it once, before the gradients are averaged."""

    def accept_weights(self) -> None:
        """Note that zpp has written the weights, so that this does not count as a user's edit."""

    def zero_grad(self, set_to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none)

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Wrap a save or a load, which needs the state between two steps."""
        yield

    def adopt_edits(self) -> None:
        """Give the masters what the script has written to the weights."""

    def compare_edits(self) -> None:
        """Raise on all ranks, which all call this, unless they have adopted the same edits."""


class HeldParameters(Binding):
    """See Note [Held parameters]. `named` are the optimizer's parameters that require grad."""

    def __init__(
        self,
        named: Mapping[str, Tensor],
        owners: Sequence[nn.Module],
        optimizer: Optimizer,
        config: Config,
    ) -> None:
        kept = set(named.values())
        self._frozen = [p for p in parameters_of(optimizer.param_groups) if p not in kept]
        groups = [dict(group) for group in optimizer.param_groups]
        try:
            # Take frozen parameters out of the groups, since `prepare` would cast them.
            for group in optimizer.param_groups:
                places = [at for at, parameter in enumerate(group["params"]) if parameter in kept]
                for key in group.keys() & {"params", "param_names"}:
                    group[key] = [group[key][at] for at in places]
            super().__init__(
                _Holder(named, kept & vocabularies(nn.ModuleList(owners))), optimizer, config
            )
        except Exception:
            for group, before in zip(optimizer.param_groups, groups, strict=True):
                group.update(before)
            raise
        for parameter in self._frozen:
            optimizer.state.pop(parameter, None)
        self._parameters = [entry.parameter for entry in self.trained.values()]
        self._fingerprints = Fingerprints(dict(enumerate(self._parameters)))
        self._versions = [version(parameter) for parameter in self._parameters]
        self._with_gradients: list[Tensor] = []
        self._keeps_zeros, self._edits_hash = False, 0
        # Whether the nodes had the same weights when edits were last looked for.
        self._was_agreed = True

    def begin_step(self) -> None:
        if any(parameter.grad is not None for parameter in self._frozen):
            raise RuntimeError(
                "a parameter that was frozen in accelerator.prepare() has a gradient, but no "
                "master weights; let it require grad there, and freeze it afterwards"
            )
        self.adopt_edits()
        for parameter in self._with_gradients if self._keeps_zeros else ():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._with_gradients = [p for p in self._parameters if p.grad is not None]

    def accept_weights(self) -> None:
        self._fingerprints.accept(range(len(self._parameters)))
        self._versions = [version(parameter) for parameter in self._parameters]

    def zero_grad(self, set_to_none: bool) -> None:
        """Remember `set_to_none=False`: `begin_step` then gives zeros to unused parameters."""
        self._keeps_zeros = not set_to_none
        self.optimizer.zero_grad()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Set stage 0's gradients aside. As under DDP, a checkpoint leaves them out."""
        is_plain = self.prepared.config.stage == 0
        gradients = {parameter: parameter.grad for parameter in self._parameters if is_plain}
        for parameter in gradients:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient

    @torch.no_grad()
    def adopt_edits(self) -> None:
        self._was_agreed = self.is_agreed
        changed, entries = set(self._fingerprints.changed()), list(self.trained.values())
        changed |= {at for at, p in enumerate(self._parameters) if version(p) != self._versions[at]}
        if not (edited := [entries[at] for at in sorted(changed)]):
            return
        self.prepared.edits.check_structure()
        for entry in edited:
            if entry.master is not None and entry.ranges:
                entry.master.copy_(torch.cat([entry.shard[a:b] for a, b in entry.ranges]))
        parameters = [entry.parameter for entry in edited]
        self._edits_hash = hash((self._edits_hash, *sorted(changed), *checksums(parameters)))
        self.prepared.edits.accept_weights(parameters)
        if self.prepared.outer is not None and self.is_agreed:
            # Otherwise the outer step would take the edit for training, and give it momentum.
            self.prepared.outer.restart()
        self.own_weights.give("an edit counts as a part of training, and changes")
        self.accept_weights()

    @waiting_for("the other ranks' checksums of edited weights")
    def compare_edits(self) -> None:
        own, self._edits_hash = self._edits_hash, 0
        groups = self.prepared.groups if self._was_agreed else self.prepared.together
        if differing([own], groups.device, groups.everyone):
            raise RuntimeError(
                "the ranks have changed trained weights in different ways, as by a "
                "load_state_dict() on the main process alone, and their weights are now wrong; "
                "make the same edit on all ranks"
            )


class _Holder(nn.Module):
    def __init__(self, named: Mapping[str, Tensor], of_vocabularies: Collection[Tensor]) -> None:
        super().__init__()
        self._vocabularies = list(of_vocabularies)
        modules: dict[tuple[str, ...], nn.Module] = {(): self}
        for name, parameter in named.items():
            *path, last = name.split(".")
            for depth in range(len(path)):
                if (child := tuple(path[: depth + 1])) not in modules:
                    modules[child] = nn.Module()
                    setattr(modules[child[:-1]], child[-1], modules[child])
            setattr(modules[tuple(path)], last, parameter)

    def forward(self) -> Any:
        """Nothing calls it, but `prepare` takes only modules that have one."""

    def get_output_embeddings(self) -> nn.Module:
        """Expose the embeddings, which local steps treat specially and could not find otherwise."""
        return nn.ParameterList(self._vocabularies)


def bind(
    optimizer: Optimizer, models: Sequence[nn.Module], config: Config, *, is_default: bool
) -> Binding | None:
    """Prepare `optimizer`, or return None if `models` still lack a parameter that it trains."""
    wanted = {p for p in parameters_of(optimizer.param_groups) if p.requires_grad}
    named: dict[str, Tensor] = {}
    owners: list[nn.Module] = []
    for model in models:
        prefix = f"model_{len(owners)}" if owners else ""
        if found := {name: p for name, p in model.named_parameters(prefix) if p in wanted}:
            named |= found
            wanted -= set(found.values())
            owners.append(model)
    if wanted:
        return None
    if takes_whole_models(config):
        if len(owners) != 1 or groups_of(owners[0]) is not None:
            raise ValueError(
                f"{WHOLE_MODELS} needs one model for each optimizer, and all of a model's "
                f"optimizers in one prepare(); or else use precision='fp32' and a stage below 3"
            )
        return Binding(owners[0], optimizer, config)
    with agreement():
        for name, parameter in named.items():
            if parameter.dtype == torch.float64 or parameter.is_meta:
                kind = "on the meta device" if parameter.is_meta else parameter.dtype
                raise TypeError(f"{name} is {kind}; it must have its values, in fp32 or bf16")
    if is_default and {parameter.dtype for parameter in named.values()} == {torch.bfloat16}:
        config = dataclasses.replace(config, precision="bf16")
    return HeldParameters(named, owners, optimizer, config)
