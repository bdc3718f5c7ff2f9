"""Whole parameters in a running job, to read and to edit."""

import functools
from collections.abc import Collection, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zpp_train._base.slots import Slot, find_slots, substituted
from zpp_train._base.torch_internals import own_tensors
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import ModelGroups
from zpp_train._runtime.catalog import Entry
from zpp_train._runtime.interface import Prepared
from zpp_train._runtime.optimizer import PreparedOptimizer, checked_pair
from zpp_train._weights.redirection import redirected


@contextmanager
def gathered(
    model: nn.Module, optimizer: Optimizer, module: nn.Module | None = None
) -> Iterator[None]:
    """Make parameters whole on every rank, for the length of a `with` block.

    Every rank enters this, between steps. Trained parameters show their fp32 masters. An edit
    reaches all ranks and the masters when the block ends; of several ranks that edit a parameter,
    the lowest wins. If the block raises on any rank, it raises on all and no edit is kept. With
    local steps, it first calls `optimizer.synchronize()`.

    Args:
        model: the model that `prepare` returned.
        optimizer: the optimizer that `prepare` returned with it.
        module: the part of the model whose parameters are wanted, by default all of it.

    Raises:
        TypeError: `model` and `optimizer` are not a pair from `prepare`.
        ValueError: `module` is not in the model, this step has gradients, or the block changed more
            than the parameters' values.
        RuntimeError: the model was run inside the block, or another rank has ended or stalled.
    """
    prepared = checked_pair(model, optimizer)._prepared
    with waiting_for("parameters to be gathered"):
        prepared.pause()
        with agreement(prepared.groups.everyone) as facts:
            if module is not None and all(module is not each for each in model.modules()):
                raise ValueError("module must be the model or a module in it")
            wanted = set((model if module is None else module).parameters())
            entries = _chosen(prepared, wanted, facts, may_edit=True)
        prepared.synchronize()
    with _whole(prepared, entries):
        yield


@contextmanager
def gathered_in_place(
    optimizer: PreparedOptimizer, parameters: Collection[Tensor], editor: int | None
) -> Iterator[None]:
    """Like `gathered`, but the very objects in `parameters` act as whole tensors.

    Only the edits of rank `editor` are kept.
    """
    prepared = optimizer._prepared
    with waiting_for("parameters to be gathered"):
        prepared.pause()
        with agreement(prepared.groups.everyone) as facts:
            names = names_by_parameter(prepared)
            if not all(parameter in names for parameter in parameters):
                raise ValueError("a parameter is not the model's; take it from the model anew")
            find = prepared.model.get_parameter
            wanted = {find(names[parameter]) for parameter in parameters}
            entries = _chosen(prepared, wanted, facts, may_edit=editor is not None)
            facts["modifier_rank"] = editor
        prepared.synchronize()
    with (
        _whole(prepared, entries, editors=() if editor is None else (editor,)),
        redirected({parameter: find(names[parameter]) for parameter in parameters}),
    ):
        yield


def names_by_parameter(prepared: Prepared) -> dict[Tensor, str]:
    """The name of each parameter object: both its shard and its gathered counterpart."""
    names: dict[Tensor, str] = {p: name for name, p in prepared.model.named_parameters()}
    for pair in prepared.shards_by_whole().items():
        names |= dict.fromkeys(pair, next(names[each] for each in pair if each in names))
    return names


def _chosen(
    prepared: Prepared, wanted: Set[Tensor], facts: dict[str, object], *, may_edit: bool
) -> list[Entry]:
    if may_edit and prepared.has_gradients():
        raise ValueError("there are gradients; call optimizer.step() or zero_grad() first")
    prepared.edits.check_weights()
    entries = [entry for entry in prepared.entries() if entry.parameter in wanted]
    facts["what is gathered"] = [entry.name for entry in entries]
    return entries


@contextmanager
def _whole(
    prepared: Prepared,
    entries: Sequence[Entry],
    editors: Sequence[int] | None = None,
) -> Iterator[None]:
    """Put whole parameters into the model for the block, and then adopt the edits.

    Of the `editors`, by default all ranks, the first that edits a parameter wins.
    """
    model, group = prepared.model, prepared.groups.everyone
    with waiting_for("parameters to be gathered"):
        originals = [whole_values(entry, prepared.together) for entry in entries]
    slots = find_slots(model.modules())
    wholes = {e.parameter: whole.clone() for e, whole in zip(entries, originals, strict=True)}
    with (
        waiting_for("the other ranks to be done with gathered parameters"),
        agreement(prepared.groups.everyone),
        substituted(slots, wholes),
        prepared.edits.opened(wholes, slots),
        model.register_forward_pre_hook(_refuse_forward, prepend=True),
    ):
        yield
        edited = [
            _current(entry, slots[entry.parameter], original)
            for entry, original in zip(entries, originals, strict=True)
        ]
        mine = [not _same_bits(*pair) for pair in zip(edited, originals, strict=True)]
        if editors == () and any(mine):
            name = entries[mine.index(True)].name
            raise ValueError(f"{name} was edited, and that would be lost; give a modifier_rank")
        for entry in (e for e in entries if e.master is not None and e.parameter.requires_grad):
            layer, name = slots[entry.parameter][0]
            hook = functools.partial(_pass_gradient, prepared, entry.parameter)
            whole = own_tensors(layer)[name]
            whole.grad = None
            whole.register_post_accumulate_grad_hook(hook)
    with waiting_for("edited parameters"), torch.no_grad():
        by_rank = from_all_ranks(mine, group)
        editors = range(len(by_rank)) if editors is None else editors
        for at, entry in enumerate(entries):
            if (editor := next((rank for rank in editors if by_rank[rank][at]), None)) is not None:
                dist.broadcast(edited[at].view(-1).view(torch.uint8), group=group, group_src=editor)
                _adopt(entry, edited[at].view(-1), originals[at].view(-1))
                if entry.master is None:
                    prepared.changed_frozen.add(entry.parameter)
        if any(map(any, by_rank)):
            prepared.accept_edits()


def _pass_gradient(prepared: Prepared, parameter: Tensor, whole: Tensor) -> None:
    """Pass on the gradient of a loss term, such as a penalty, made from a gathered parameter."""
    gradient, whole.grad = whole.grad, None
    if gradient is not None:
        prepared.add_gradient(parameter, gradient)


@torch.no_grad()
def whole_values(entry: Entry, groups: ModelGroups) -> Tensor:
    """On all ranks: a parameter's masters, or else its weights."""
    parameter, device = entry.parameter, groups.device
    if entry.master is None:
        whole = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
        return whole.detach().to(device, copy=True)
    whole, at = torch.zeros(parameter.numel(), dtype=torch.float32, device=device), 0
    for start, stop in entry.ranges:
        whole[start:stop] = entry.master[at : at + stop - start]
        at += stop - start
    # Each element has one owner and is 0 elsewhere, so an integer sum keeps its bits.
    dist.all_reduce(whole.view(torch.int32), group=groups.everyone)
    return whole.view(parameter.shape)


def _current(entry: Entry, slots: Sequence[Slot], original: Tensor) -> Tensor:
    found = {own_tensors(module).get(name) for module, name in slots}
    tensor = found.pop()
    if found or tensor is None or tensor.shape != original.shape:
        raise ValueError(f"{entry.name} was removed, untied or reshaped; only values can change")
    if tensor.requires_grad != entry.parameter.requires_grad:
        raise ValueError(f"requires_grad of {entry.name} was changed; only values can change")
    return tensor.detach().to(original).contiguous()


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (first, second)))


def _adopt(entry: Entry, values: Tensor, before: Tensor) -> None:
    if entry.master is not None and entry.ranges:
        entry.master.copy_(torch.cat([values[start:stop] for start, stop in entry.ranges]))
    # Write only the edited elements. The node's weights differ slightly from the rounded masters,
    # and the other elements must keep their values.
    new, old = (
        t.narrow(0, entry.start, len(entry.shard)).to(entry.shard.device) for t in (values, before)
    )
    entry.shard.copy_(torch.where(new == old, entry.shard, new))


def _refuse_forward(*_: object) -> NoReturn:
    raise RuntimeError("the model cannot run inside zpp_train.gathered; call it after that block")
