"""What a checkpoint holds of local steps, besides each node's own masters and optimizer state."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from zpp_comm._outer import OuterExchange
from zpp_core import Piece
from zpp_train._checkpoint.format import Checkpoint, Ranges
from zpp_train._elastic.exchange import ElasticExchange
from zpp_train._runtime.catalog import Entry


def outer_tensors(outer: OuterExchange, entry: Entry) -> Iterator[tuple[str, Tensor, Ranges]]:
    """This rank's outer state of `entry`, once `outer` has settled. Owners write the anchor too."""
    assert entry.index is not None
    pieces, masters, momentum = outer.owned_state(entry.index)
    ranges, anchor = _ranges(outer, pieces), outer.anchors[entry.index]
    own = torch.cat([anchor[:0], *(anchor[piece.in_shard] for piece in pieces)])
    yield f"outer/anchor/{entry.name}", own, ranges
    yield f"outer/masters/{entry.name}", masters, ranges
    yield f"outer/momentum/{entry.name}", momentum, ranges


def arrived_tensor(outer: OuterExchange, entry: Entry) -> tuple[str, Tensor, Ranges]:
    assert entry.index is not None
    arrived = outer.arrived(entry.index)
    values = torch.cat([outer.anchors[entry.index][:0], *arrived.values()])
    return f"arrived/{entry.name}", values, _ranges(outer, arrived)


class OuterLoading:
    """Loads the outer state. The constructor only opens the files.

    `node` is as in `Checkpoint.read_into`.
    """

    def __init__(
        self, saved: Checkpoint, outer: OuterExchange, entries: Sequence[Entry], node: int | None
    ) -> None:
        self._saved, self._outer, self._node = saved, outer, node
        self._entries = {entry.index: entry for entry in entries if entry.index is not None}
        self._reads: list[tuple[Tensor, str, Ranges]] = []
        for index, entry in self._entries.items() if saved.local_steps else ():
            pieces, masters, momentum = outer.owned_state(index)
            self._reads += [
                (outer.anchors[index], f"outer/anchor/{entry.name}", entry.ranges),
                (masters, f"outer/masters/{entry.name}", _ranges(outer, pieces)),
                (momentum, f"outer/momentum/{entry.name}", _ranges(outer, pieces)),
            ]
            if node is not None:
                saved.open(f"arrived/{entry.name}", entry.ranges, node)
        for _, key, ranges in self._reads:
            saved.open(key, ranges)

    def run(self) -> None:
        """Call this after the exchange has restarted from the loaded masters."""
        outer, facts = self._outer, self._saved.local_steps
        if isinstance(outer, ElasticExchange):
            outer.job = (facts or {}).get("job", "")
        if facts is None:
            outer.steps = self._saved.body["applied_steps"]
            for index in self._entries:
                outer.owned_state(index)[2].zero_()
            return
        for out, key, ranges in self._reads:
            self._saved.read_into(out, key, ranges)
        outer.resume(facts["steps"], self._arrived)
        outer.is_agreed = facts["is_agreed"]

    def _arrived(self, index: int) -> Tensor:
        entry, out = self._entries[index], torch.zeros_like(self._outer.anchors[index])
        if self._node is None:  # The mean of the masters already includes what has arrived.
            return out
        return self._saved.read_into(out, f"arrived/{entry.name}", entry.ranges, self._node)


def _ranges(outer: OuterExchange, pieces: Iterable[Piece]) -> Ranges:
    starts = ((outer.fragments.shards[p.tensor].start + p.shard_start, p.size) for p in pieces)
    return [(start, start + size) for start, size in starts]
