"""What DeepSpeed does not record, and an imported checkpoint takes from the job that loads it."""

import logging
from typing import Any

import torch

from zpp_train._checkpoint.format import Checkpoint
from zpp_train._checkpoint.rank_state import random_state
from zpp_train._hf import export_facts
from zpp_train._runtime.catalog import Entry
from zpp_train._runtime.optimizer import PreparedOptimizer

_logger = logging.getLogger("zpp")
IMPORTED_FROM = "imported_from"
# Joins the names of optimizer classes that the saved state cannot tell apart.
OR = " or "
# Stands for the name of a class that DeepSpeed did not record.
UNNAMED = "of an unknown class"


def fit_imported(
    saved: Checkpoint, own: dict[str, Any], optimizer: PreparedOptimizer
) -> list[Entry]:
    """Fill the gaps of `saved` and of its rank state `own`, and return the entries to load.

    A checkpoint that zpp saved has no gaps. What contradicts the job stays, and is refused later.
    """
    prepared = optimizer._prepared
    entries = prepared.entries()
    if IMPORTED_FROM not in saved.body["job"]:
        return entries
    own["random"] = random_state(prepared.groups.device)
    saved.body["hugging_face"] = export_facts.describe(prepared.model)
    if saved.body["optimizer"] is not None:
        _fit_class(saved.body["optimizer"], own["param_groups"], optimizer)
        _fit_groups(saved, own, optimizer)
    for entry in entries:  # DeepSpeed misses the ties of a module that its parent holds twice.
        facts = saved.parameters.get(entry.name)
        if facts is not None and set(facts["aliases"]) <= set(entry.aliases):
            facts["aliases"] = entry.aliases
    # With exclude_frozen_parameters, not even their names are saved.
    absent = [e.name for e in entries if e.master is None and e.name not in saved.parameters]
    if absent and prepared.groups.topology.rank == 0:
        _logger.warning(
            "%s lacks %d frozen parameter(s), such as %s, so they keep their values",
            *(saved.path, len(absent), absent[0]),
        )
    return [e for e in entries if e.master is not None or e.name in saved.parameters]


def _fit_class(
    saved: dict[str, Any], groups: list[dict[str, Any]], optimizer: PreparedOptimizer
) -> None:
    """Take the job's optimizer class for the saved one, if it fits.

    A class of torch's must be one that the import recognized from the state. Any other class fits
    if the saved groups have all of its settings.
    """
    ours = optimizer._own_state()["layout"]["optimizer"]
    has_settings = all(optimizer.defaults.keys() <= group.keys() for group in groups)
    if ours in saved["class"].split(OR) or (has_settings and not hasattr(torch.optim, ours)):
        saved["class"] = ours


def _fit_groups(saved: Checkpoint, own: dict[str, Any], optimizer: PreparedOptimizer) -> None:
    """Restore the empty groups that DeepSpeed drops, and the settings that its optimizers lack."""
    numbers = [number for number, group in enumerate(optimizer.param_groups) if group["params"]]
    if len(numbers) != len(own["param_groups"]):
        return
    theirs = dict(zip(numbers, own["param_groups"], strict=True))
    own["param_groups"] = [g | theirs.get(n, {}) for n, g in enumerate(optimizer.param_groups)]
    # An elastic checkpoint has no settings, so its rates are the scheduler's.
    rates = own["extra"]["lr_scheduler"].get("_last_lr", [])
    if all("lr" in group for group in theirs.values()):
        rates = [group["lr"] for group in own["param_groups"]]
    own["extra"]["engine"]["rates"] = rates
    for facts in saved.parameters.values():
        if facts["group"] is not None:
            facts["group"] = numbers[facts["group"]]
