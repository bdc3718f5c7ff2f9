"""Checkpoints whose frozen weights are stored as the first release chose for the same config.

Such weights are loaded as they were saved, and the model takes on their storage. Where the
checkpoint left them out, the model keeps the codes that it has, and the user is told so.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from zpp_quant._frozen import Held, held_weights
from zpp_quant._frozen_choice import Choice
from zpp_quant._frozen_storage import dense_name
from zpp_train._checkpoint.format import Checkpoint
from zpp_train._loading.meta_parameters import Coded
from zpp_train._runtime.catalog import Entry
from zpp_train._runtime.interface import Prepared

_logger = logging.getLogger("zpp")


class FormerCodes:
    """Finds weights that `saved` stores in the old way. The model changes only in `adopt`.

    Attributes:
        entries: the model's, as they would be with the checkpoint's storage.
        left_out: the names of such weights whose values the checkpoint lacks.
    """

    def __init__(self, saved: Checkpoint, prepared: Prepared, entries: Sequence[Entry]) -> None:
        self._saved, self._prepared = saved, prepared
        self._values: list[tuple[list[Held], Tensor | Coded]] = []
        self.left_out: list[str] = []
        holders: dict[Tensor, list[Held]] = {}
        for held in held_weights(prepared.model):
            holders.setdefault(held.parts[0], []).append(held)
        by_parameter = {entry.parameter: [entry] for entry in entries}
        for entry in entries:
            places = holders.get(entry.parameter)
            if places and (stand_ins := self._stand_ins(entry, places)):
                by_parameter[entry.parameter], by_parameter[places[0].parts[1]] = stand_ins, []
        self.entries = [entry for each in by_parameter.values() for entry in each]

    def _stand_ins(self, entry: Entry, places: list[Held]) -> list[Entry]:
        former = places[0].choice.former

        def names(name: str) -> Sequence[str]:
            return former.names(dense_name(name)) if former else [dense_name(name)]

        if (first := names(entry.name)[0]) == entry.name or first not in self._saved.parameters:
            return []
        share, shape = self._prepared.share, places[0].choice.storage.shape
        is_stored = self._saved.weights_key(first) is not None
        device = entry.shard.device if is_stored else torch.device("meta")
        room, rows = share.room(entry.parameter), share.rows(entry.parameter)
        value: Tensor | Coded
        if former:
            value = Coded(Choice(former, former), former.zeros(device, room))
            parts: Sequence[Tensor] = value.parts
        else:
            value = torch.zeros(room, *shape[1:], dtype=self._prepared.dtype, device=device)
            parts = [value]
        stand_ins = [
            replace(
                entry,
                name=names(entry.name)[at],
                aliases=[names(alias)[at] for alias in entry.aliases],
                parameter=torch.empty(shape[0], *part.shape[1:], device="meta"),
                shard=part[: len(rows)].view(-1),
                start=rows.start * part.shape[1:].numel(),
            )
            for at, part in enumerate(parts)
        ]
        if is_stored:
            self._values.append((places, value))
        else:
            self.left_out += [each.name for each in stand_ins]
        return stand_ins

    def adopt(self) -> None:
        """Give the model the checkpoint's storage. All ranks call it, once `entries` are filled."""
        values: dict[Tensor, Tensor | Coded] = {}
        for places, value in self._values:
            empty = torch.empty(places[0].choice.storage.shape, device="meta")
            values[weight := nn.Parameter(empty, requires_grad=False)] = value
            for held in places:
                held.replace_by(weight)
        if values:
            self._prepared.replace_frozen(values)
        if self.left_out and self._prepared.groups.topology.rank == 0:
            _logger.warning(
                "%s was trained over frozen weights that an earlier zpp had stored in another way, "
                "such as %s, and it does not hold them. Training goes on over today's codes of "
                "the base, so the loss may jump at first",
                *(self._saved.path, self.left_out[0]),
            )
