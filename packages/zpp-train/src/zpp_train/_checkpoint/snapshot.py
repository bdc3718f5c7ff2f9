"""This rank's share of a checkpoint, copied to host memory so that training can go on."""

import math
import pickle
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from zpp_optim._inner import SHARED_STATE
from zpp_train._checkpoint.format import RANK_STATE, Ranges, dtype_name, pack, unpack
from zpp_train._checkpoint.outer import arrived_tensor, outer_tensors
from zpp_train._checkpoint.rank_state import model_state, random_state
from zpp_train._elastic.exchange import ElasticExchange
from zpp_train._hf import export_facts
from zpp_train._runtime.catalog import Entry, own_traits
from zpp_train._runtime.optimizer import PreparedOptimizer


class Snapshot:
    """Taking a snapshot sends no message.

    Attributes:
        tensors: what this rank's file will hold.
        index: for each of `tensors`, its dtype and the ranges of the whole tensor that it has.
        scalars: for each parameter that this rank updates, the state that is not per element.
        progress: this node's count of applied steps, and its loss scaler.
        left_out: this rank's part of the traits of each frozen parameter that is not saved.
        body: the manifest, without what the ranks' files add to it.
    """

    def __init__(
        self,
        optimizer: PreparedOptimizer,
        extra: Mapping[str, Any],
        *,
        include_frozen: bool,
        weights_only: bool,
    ) -> None:
        # Keep the model alive: a background save needs its process groups, which close with it.
        self._prepared = prepared = optimizer._prepared
        self.has_overflowed = optimizer.grad_norm == math.inf
        buffers = prepared.model.named_buffers()
        self._variances = [b.clone() for n, b in buffers if n.endswith("running_var") and b.numel()]
        self.tensors: dict[str, Tensor] = {}
        self.index: dict[str, tuple[str, Ranges]] = {}
        self.scalars: dict[str, dict[str, Any]] = {}
        entries, saved = prepared.entries(), optimizer._own_state()
        for entry in entries:
            if entry.master is None or entry.held is None:
                if include_frozen or entry.parameter in prepared.changed_frozen:
                    self._add_weights(entry)
                continue
            self._add(f"masters/{entry.name}", entry.master, entry.ranges)
            if not weights_only:
                self._add_state(entry, optimizer.state.get(entry.held, {}))
                if prepared.has_own_copy:
                    self._add_weights(entry)
                for part in outer_tensors(prepared.outer, entry) if prepared.outer else ():
                    self._add(*part)
            if prepared.outer is not None:
                self._add(*arrived_tensor(prepared.outer, entry))
        left_out = {
            entry.name
            for entry in entries
            if entry.master is None and f"weights/{entry.name}" not in self.index
        }
        self.left_out = own_traits(entries, left_out)
        groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        own = model_state(prepared.model) | {"random": random_state(prepared.groups.device)}
        own |= {"extra": dict(extra), "param_groups": groups}
        own[SHARED_STATE] = [] if weights_only else optimizer._inner.shared_state()
        _check_loadable(own)
        self.tensors[RANK_STATE] = pack(own)
        state = {"class": saved["layout"]["optimizer"], "loss_scaler": saved["loss_scaler"]}
        self.progress = {key: saved[key] for key in ("applied_steps", "loss_scaler")}
        topology = prepared.groups.topology
        self.body: dict[str, Any] = {
            "applied_steps": saved["applied_steps"],
            "job": {
                "nodes": topology.nodes,
                "ranks_per_node": list(topology.unequal) or topology.ranks_per_node,
                **{key: getattr(prepared.config, key) for key in _SETTINGS},
            },
            "parameters": {entry.name: describe(entry, optimizer) for entry in entries},
            "optimizer": None if weights_only else state,
            "extra": sorted(extra),
            "hugging_face": export_facts.describe(prepared.model),
        }
        if (outer := prepared.outer) is not None:
            self.body["job"]["local_steps"] = prepared.config.local_steps
            self.body["local_steps"] = {"steps": outer.steps, "is_agreed": outer.is_agreed}
            if topology.unequal or len(set(outer.shares)) > 1:
                self.body["local_steps"]["shares"] = list(outer.shares)
            if isinstance(outer, ElasticExchange):
                self.body["local_steps"]["job"] = outer.job

    def is_ruined(self) -> bool:
        """Whether a master or a batch norm's variance is NaN or +inf.

        Other infinities, such as a mask's, may be intended.
        """
        masters = (values for key, values in self.tensors.items() if key.startswith("masters/"))
        return not all(values.amax() < math.inf for values in (*masters, *self._variances))

    def _add(self, key: str, values: Tensor, ranges: Ranges) -> None:
        self.index[key] = dtype_name(values.dtype), ranges
        if values.numel():
            self.tensors[key] = values.detach().to("cpu", copy=True)

    def _add_weights(self, entry: Entry) -> None:
        low, high = entry.turn
        ranges = [(entry.start + low, entry.start + high)]
        self._add(f"weights/{entry.name}", entry.shard[low:high], ranges)

    def _add_state(self, entry: Entry, state: Mapping[str, object]) -> None:
        assert entry.held is not None
        for key, value in state.items() if entry.held.numel() else ():
            scalars, stored = self.scalars.setdefault(entry.name, {}), f"state/{key}/{entry.name}"
            if type(value) is Tensor and value.shape == entry.held.shape and key != "step":
                self._add(stored, value.reshape(-1), entry.held_ranges)
                scalars[key] = {"elements": True}
            elif type(value) is Tensor and value.numel() == 1:
                scalars[key] = {"tensor": value.tolist(), "dtype": dtype_name(value.dtype)}
            elif type(value) is Tensor and entry.held is not entry.master:
                self._add(stored, value.reshape(-1), [(0, value.numel())])
                scalars[key] = {"shape": list(value.shape)}
            elif isinstance(value, int | float | str | None):
                scalars[key] = {"value": value}
            else:
                raise ValueError(
                    f"the optimizer's {key!r} of {entry.name} is a {type(value).__name__} that is "
                    f"neither one number nor one for each element, so it cannot be resharded"
                )


_SETTINGS = ("layout", "stage", "precision", "weights", "gradients", "frozen")


def describe(entry: Entry, optimizer: PreparedOptimizer) -> dict[str, Any]:
    group = None if entry.position is None else optimizer._group_numbers[entry.position]
    facts = {"shape": list(entry.parameter.shape), "aliases": entry.aliases, "group": group}
    if entry.parameter in optimizer._prepared.changed_frozen:
        facts["changed"] = True
    return facts | ({"codes": entry.codes} if entry.codes else {})


def _check_loadable(state: Mapping[str, Any]) -> None:
    """Raise at save time if `state` could not be loaded later without running code."""
    parts = {f"extra[{key!r}]": value for key, value in state["extra"].items()}
    parts |= {f"the extra state of {key!r}": value for key, value in state["modules"].items()}
    parts["the optimizer's own state"] = state[SHARED_STATE]
    for name, value in (parts | {"a parameter group": state["param_groups"]}).items():
        try:
            unpack(pack(value))
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise TypeError(
                f"{name} could not be loaded without running code; it may hold only tensors, "
                f"Python's numbers and strings, and plain lists, tuples, sets and dicts"
            ) from error
