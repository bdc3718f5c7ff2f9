"""Reading a checkpoint into a prepared model, on any topology."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from zpp_optim._inner import SHARED_STATE
from zpp_train._base.config import check_flag
from zpp_train._checkpoint.background import saves_of
from zpp_train._checkpoint.fetching import JobCheckpoint, opened
from zpp_train._checkpoint.finding import listed, newest
from zpp_train._checkpoint.folder import other_entries
from zpp_train._checkpoint.format import DamagedError, Ranges, named_dtype, topology_of
from zpp_train._checkpoint.former_codes import FormerCodes
from zpp_train._checkpoint.imported import fit_imported
from zpp_train._checkpoint.outer import OuterLoading
from zpp_train._checkpoint.rank_state import (
    buffers_of,
    set_model_state,
    set_random_state,
    stateful_modules,
)
from zpp_train._checkpoint.snapshot import describe
from zpp_train._checkpoint.storage import checked_place
from zpp_train._hf import base_traits, export_facts
from zpp_train._hf.tensor_files import Location
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._runtime.catalog import Entry, own_traits
from zpp_train._runtime.optimizer import PreparedOptimizer, checked_pair

_logger = logging.getLogger("zpp")
_MEMBERS = ("params", "param_names")
_WEIGHTS_ONLY = "load(..., weights_only=True) loads the weights alone"
_ON_ANOTHER_BASE = "load(..., weights_only=True) puts the trained weights on another one"


@waiting_for("every rank to load the checkpoint")
def load(
    folder: Location, model: nn.Module, optimizer: Optimizer, *, weights_only: bool = False
) -> dict[str, Any]:
    """Load a checkpoint into a prepared model and its optimizer.

    Every rank calls this. What is damaged or does not fit raises on all, before anything changes.

    Args:
        folder: the path or URL of a checkpoint, or of a folder of them, whose newest is loaded.
        model: the model that `prepare` returned.
        optimizer: the optimizer that `prepare` returned with it.
        weights_only: whether to load only weights, masters and buffers, and keep all other state.

    Returns:
        The `extra` that this rank gave to `save`, or rank 0's if the job's ranks have changed.

    Raises:
        TypeError: `model` and `optimizer` are not a pair from `prepare`, or `folder` is no path or
            URL.
        ValueError: there is no checkpoint, or it is damaged or does not fit the model or optimizer.
        OSError: the storage cannot be read, or an earlier save failed in the background.
        RuntimeError: another rank has ended or stalled.
    """
    optimizer, group = paused(model, optimizer)
    with agreement(group) as facts:
        facts["weights_only"] = check_flag("weights_only", weights_only)
        root = checked_place(folder)
    path, groups = newest(root, group), optimizer._prepared.groups
    saves_of(optimizer._prepared).claims.forget_resume(path.parent)
    return Loading(opened(path, groups), optimizer, weights_only).run()


@waiting_for("every rank to load the checkpoint")
def resume(folder: Location, model: nn.Module, optimizer: Optimizer) -> dict[str, Any] | None:
    """`load` the newest whole checkpoint in `folder`, if there is one. Every rank calls this.

    Damaged and diverged ones, and those of weights alone, are passed over with a warning.

    Args:
        folder: the path or URL that is given to `save`.
        model: the model that `prepare` returned.
        optimizer: the optimizer that `prepare` returned with it.

    Returns:
        The `extra` that `load` would return, or None if nothing was saved there yet.

    Raises:
        TypeError: `model` and `optimizer` are not a pair from `prepare`, or `folder` is no path or
            URL.
        ValueError: every checkpoint was passed over, or the chosen one does not fit.
        OSError: the storage cannot be read, or an earlier save failed in the background.
        RuntimeError: another rank has ended or stalled.
    """
    optimizer, group = paused(model, optimizer)
    with agreement(group):
        root = checked_place(folder)
    paths = listed(root, group)
    with agreement(group):
        is_first = optimizer._prepared.groups.topology.local_rank == 0
        if not paths and is_first and (others := other_entries(root)):
            _logger.warning(
                "%s has %s but no zpp checkpoint, so training starts anew", root, others[0]
            )
    saves, problems = saves_of(optimizer._prepared), []
    saves.claims.note_resume(root, paths)
    for path in paths:
        try:
            checkpoint = opened(path, optimizer._prepared.groups, may_choose=True)
        except DamagedError as error:
            saves.damaged.add(path)
            problems.append(str(error))
        else:
            if checkpoint.body["optimizer"] is None:
                problems.append(f"{path} has no optimizer state; {_WEIGHTS_ONLY}")
            elif checkpoint.body.get("diverged"):
                saves.damaged.add(path)
                problems.append(f"{path} has weights that are not finite; load() opens it")
            else:
                return Loading(checkpoint, optimizer, weights_only=False).run()
        if path != paths[-1] and dist.get_rank(group) == 0:
            _logger.warning("trying an earlier checkpoint, because %s", problems[-1])
    if problems:
        raise ValueError(f"{root} has no whole checkpoint: {problems[0]}")
    return None


def paused(
    model: nn.Module, optimizer: Optimizer
) -> tuple[PreparedOptimizer, dist.ProcessGroup | None]:
    optimizer = checked_pair(model, optimizer)
    optimizer._prepared.pause_at_checkpoint()
    saves_of(optimizer._prepared).finish()
    return optimizer, optimizer._prepared.groups.everyone


class Loading:
    """One load. The constructor checks all that can be checked, and only `run` changes the job.

    A checkpoint of local steps has each node's own state. A job with local steps on as many nodes
    goes on from exactly that. Any other job gets the mean of the weights, and one node's optimizer
    state.
    """

    def __init__(
        self, saved: JobCheckpoint, optimizer: PreparedOptimizer, weights_only: bool
    ) -> None:
        self._saved, self._optimizer, self._weights_only = saved, optimizer, weights_only
        self._prepared = optimizer._prepared
        group = self._prepared.groups.everyone
        outer = None if weights_only else self._prepared.outer
        topology = self._prepared.groups.topology
        nodes = len(saved.local_steps["nodes"]) if saved.local_steps else 1
        self._weights_node = topology.node if outer and topology.nodes == nodes else None
        self._state_node = topology.node % nodes if outer else 0
        # Nodes that have skipped different steps have different rates and schedulers.
        counts = {node["applied_steps"] for node in (saved.local_steps or {}).get("nodes", ())}
        has_same_nodes = outer is not None and topology.sizes == topology_of(saved.body).sizes
        would_mix = len(counts) > 1 and not has_same_nodes and not weights_only
        self._has_same_ranks = saved.ranks == dist.get_world_size(group) and not would_mix
        with agreement(group):
            self._prepared.edits.check_structure()
            self._own = saved.rank_state(dist.get_rank(group) if self._has_same_ranks else 0)
            entries = fit_imported(saved, self._own, optimizer)
            self._former = FormerCodes(saved, self._prepared, entries)
            self._entries = self._former.entries
            self._check_model()
            if not weights_only:
                self._check_optimizer()
            self._reads = [read for entry in self._entries for read in self._plan(entry)]
            for _, key, ranges in self._reads:
                saved.open(key, ranges, self._weights_node)
            self._state_reads: list[tuple[Tensor, str, Ranges]] = []
            self._state = None if weights_only else self._optimizer_state()
            for _, key, ranges in self._state_reads:
                saved.open(key, ranges, self._state_node)
            node = self._weights_node
            self._outer = OuterLoading(saved, outer, self._entries, node) if outer else None
            left_out = {name for name in saved.parameters if saved.weights_key(name) is None}
            left_out -= set(self._former.left_out)
            own_parts = own_traits(self._entries, left_out)
        if left_out:
            base_traits.check(
                saved.path,
                saved.parameters,
                "this model",
                base_traits.joined(from_all_ranks(own_parts, group)),
                unless=None if weights_only else _ON_ANOTHER_BASE,
                warns=dist.get_rank(group) == 0,
            )
        saved.fetch()

    @torch.no_grad()
    def run(self) -> dict[str, Any]:
        for out, key, ranges in self._state_reads:
            self._saved.read_into(out, key, ranges, self._state_node)
        if self._state is None:
            self._optimizer.zero_grad()
        else:
            self._optimizer._set_own_state(self._state)
        for out, key, ranges in self._reads:
            self._saved.read_into(out, key, ranges, self._weights_node)
        self._former.adopt()
        for entry in self._prepared.entries():
            facts = self._saved.parameters.get(entry.name, {"group": None})
            if entry.master is None and (facts.get("changed") or facts["group"] is not None):
                self._prepared.changed_frozen.add(entry.parameter)
        set_model_state(self._prepared.model, self._own)
        self._prepared.accept_edits()
        if self._outer is not None:
            self._outer.run()
            self._prepared.settle()
        if self._has_same_ranks and not self._weights_only:
            set_random_state(self._own["random"], self._prepared.groups.device)
        # A barrier: a save on a faster rank could otherwise delete these files.
        from_all_ranks(None, self._prepared.groups.everyone)
        return dict(self._own["extra"])

    def _check_model(self) -> None:
        ours = {
            f"parameter {e.name}": _outline(describe(e, self._optimizer)) for e in self._entries
        }
        theirs = {f"parameter {name}": _outline(p) for name, p in self._saved.parameters.items()}
        for side, buffers, modules in (
            (ours, buffers_of(self._prepared.model), stateful_modules(self._prepared.model)),
            (theirs, self._own["buffers"], self._own["modules"]),
        ):
            side |= {f"buffer {name}": f"of shape {list(b.shape)}" for name, b in buffers.items()}
            side |= {f"the extra state of {name!r}": "present" for name in modules}
        for side, facts in (
            (ours, export_facts.describe(self._prepared.model)),
            (theirs, self._saved.body["hugging_face"]),
        ):
            layers = facts.get("lora", {}).items()
            side |= {f"the LoRA scaling of {path}": layer["scaling"] for path, layer in layers}
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise ValueError(
                    f"{self._saved.path} belongs to another model: {name} is "
                    f"{theirs.get(name, 'absent')} there, but {ours.get(name, 'absent')} here. "
                    f"Build the model that was saved, with the same frozen formats, and repeat any "
                    f"quantize_frozen before loading"
                )

    def _check_optimizer(self) -> None:
        path, saved = self._saved.path, self._saved.body["optimizer"]
        if saved is None:
            raise ValueError(f"{path} was saved without the optimizer's state; {_WEIGHTS_ONLY}")
        ours = {"the optimizer": self._optimizer._own_state()["layout"]["optimizer"]}
        ours["the number of groups"] = len(self._optimizer.param_groups)
        theirs = dict(zip(ours, (saved["class"], len(self._own["param_groups"])), strict=True))
        for entry in self._entries:
            for side, facts in (
                (ours, describe(entry, self._optimizer)),
                (theirs, self._saved.parameters[entry.name]),
            ):
                group = facts["group"]
                side[entry.name] = "not trained" if group is None else f"trained in group {group}"
        for name, value in ours.items():
            if value != theirs[name]:
                raise ValueError(
                    f"{name} is {theirs[name]} in {path}, but {value} here; build the optimizer "
                    f"that was saved, or else {_WEIGHTS_ONLY}"
                )

    def _plan(self, entry: Entry) -> Iterator[tuple[Tensor, str, Ranges]]:
        key = self._saved.weights_key(entry.name)
        if key is None:  # It was frozen, and left out.
            return
        if entry.master is not None:
            yield entry.master, key, entry.ranges
            # A node's copy that was built from quantized differences is not the rounded masters, so
            # an exact resume needs the saved copy. In all other cases the shard is cast from the
            # masters.
            copy = self._saved.tensors.get(f"weights/{entry.name}")
            goes_on = self._prepared.has_own_copy and not self._weights_only
            if goes_on and copy and named_dtype(copy["dtype"]) == entry.shard.dtype:
                key = f"weights/{entry.name}"
        yield entry.shard, key, [(entry.start, entry.start + len(entry.shard))]

    def _optimizer_state(self) -> dict[str, Any]:
        body, own = self._saved.body, self._optimizer._own_state()
        saved = body["optimizer"] | {"applied_steps": body["applied_steps"]}
        if self._saved.local_steps:
            saved = self._saved.local_steps["nodes"][self._state_node]
        state = {
            entry.position: {
                key: self._state_value(entry, key, facts)
                for key, facts in saved["state"][entry.name].items()
            }
            for entry in self._entries
            if entry.held_ranges and entry.name in saved["state"]
        }
        groups = [
            {key: value for key, value in theirs.items() if key not in _MEMBERS}
            | {key: ours[key] for key in _MEMBERS if key in ours}
            for ours, theirs in zip(own["param_groups"], self._own["param_groups"], strict=True)
        ]
        progress = {key: saved[key] for key in ("applied_steps", "loss_scaler")}
        progress[SHARED_STATE] = self._own.get(SHARED_STATE)
        return own | progress | {"state": state, "param_groups": groups}

    def _state_value(self, entry: Entry, key: str, facts: dict[str, Any]) -> object:
        if "elements" in facts or "shape" in facts:
            assert entry.held is not None
            stored = f"state/{key}/{entry.name}"
            dtype = named_dtype(self._saved.tensors[stored]["dtype"])
            out = torch.empty(facts.get("shape", entry.held.shape), dtype=dtype)
            ranges = [(0, out.numel())] if "shape" in facts else entry.held_ranges
            self._state_reads.append((out.view(-1), stored, ranges))
            return out
        if "tensor" in facts:
            return torch.tensor(facts["tensor"], dtype=named_dtype(facts["dtype"]))
        return facts["value"]


def _outline(facts: dict[str, Any]) -> str:
    ties = f", tied to {', '.join(facts['aliases'])}" if facts["aliases"] else ""
    return f"of shape {facts['shape']}{ties}"
