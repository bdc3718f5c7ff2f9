"""A checkpoint as a job reads it: what a rank's disk lacks comes from a peer, or from the store.

Note [Fetching]
A load first says which ranges it will read. `fetch` then brings those that are not on this rank's
disk into a nameless temporary file, so that no failure of a link can leave a model half loaded. A
range that several ranks of a node want reaches one of them, which passes it on.
"""

import contextlib
import itertools
import logging
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from zpp_train._checkpoint import finding
from zpp_train._checkpoint.folder import found_at
from zpp_train._checkpoint.format import RANK_STATE, Checkpoint, DamagedError, Part
from zpp_train._checkpoint.rank_files import bytes_of
from zpp_train._checkpoint.storage import Place
from zpp_train._checkpoint.transfer import BLOCK_BYTES, Stream, exchange, gathered, passed_on
from zpp_train._job.agreement import agreement
from zpp_train._job.groups import ModelGroups

_logger = logging.getLogger("zpp")
# A store answers each request late, and many at once.
_READS_AT_ONCE = 8
# The parts to send, keyed by (source rank, target rank).
Hop = defaultdict[tuple[int, int], list[Part]]


def opened(path: Place, groups: ModelGroups, *, may_choose: bool = False) -> "JobCheckpoint":
    """Open and verify `path`, and fetch rank 0's state and this rank's. All ranks call this.

    If the disks have different checkpoints with this name, `may_choose` takes the whole one with
    the most steps.
    """
    topology, group = groups.topology, groups.for_saves
    (views, own), errors = finding.views_of(path, group), []
    sources = finding.versions(views, topology)
    if len(sources) > 1:
        each = (f"one of {views[r].steps} steps on node {topology.node_of(r)}" for r in sources)
        conflict = f"the nodes have different checkpoints as {path}: {', '.join(each)}"
        if not may_choose:
            raise ValueError(f"{conflict}; move away those that you do not want")
        if topology.rank == 0:
            _logger.warning("%s. Taking the first that is whole", conflict)
    for source in sources:
        lacking = [rank for rank, view in enumerate(views) if view.crc32 != views[source].crc32]
        text = own.text if own and topology.rank not in lacking else b""
        if lacking:
            text += passed_on(text, lacking if topology.rank == source else [], group)
        saved = JobCheckpoint(path, text, groups)
        try:
            saved.locate(finding.verified(saved, views, topology, group))
        except DamagedError as error:
            errors.append(error)
        else:
            return saved
    raise errors[0]


class JobCheckpoint(Checkpoint):
    """Ranges given to `open` are readable once all ranks have called `fetch`.

    See Note [Fetching].
    """

    def __init__(self, path: Place, text: bytes, groups: ModelGroups) -> None:
        super().__init__(path, text=text)
        self._groups, self._rank = groups, groups.topology.rank
        self._wanted: set[Part] = set()
        self._fetched = defaultdict[tuple[int, str], list[tuple[Part, int]]](list)
        self._spool: IO[bytes] | None = None
        self._spool_bytes = 0
        self._state_bytes: list[int] = []

    def locate(self, holdings: finding.Holdings) -> None:
        self._holders, self._state_bytes = holdings
        folder = found_at(self.path)
        self._folders = {n: folder for n, ranks in enumerate(self._holders) if self._rank in ranks}
        with agreement(self._groups.for_saves):
            for file in {0, self._rank} & set(range(self.ranks)):
                self._open(Part(file, RANK_STATE, 0, self._state_bytes[file]))
        self.fetch()

    def verify(self, ranks: Iterable[int]) -> list[str]:
        """Do nothing: `opened` has verified the files, on all ranks together."""
        return []

    def length(self, rank: int, key: str) -> int:
        return self._state_bytes[rank] if self._state_bytes else super().length(rank, key)

    def fetch(self) -> None:
        topology, askers = self._groups.topology, defaultdict[tuple[int, Part], list[int]](list)
        for rank, parts in enumerate(gathered(_merged(self._wanted), self._groups.for_saves)):
            for part in parts:
                askers[topology.node_of(rank), Part(*part)].append(rank)
        self._wanted.clear()
        to_node, in_node, crossing = Hop(list), Hop(list), 0
        for (node, part), ranks in askers.items():
            first, holders = ranks[part.rank % len(ranks)], self._holders[part.rank]
            near = [rank for rank in topology.ranks_of(node) if rank in holders]
            source = first if first in near else (near or holders)[first % len(near or holders)]
            to_node[source, first].append(part)
            crossing += 0 if near else self._size(part)
            for rank in set(ranks) - {first}:
                in_node[first, rank].append(part)
        for hop in filter(None, (to_node, in_node)):
            self._move(hop)
        if crossing and self._rank == 0:
            _logger.info("fetched %d bytes of %s from other nodes", crossing, self.path)

    def _open(self, part: Part) -> None:
        if isinstance(self._folders.get(part.rank), Path):
            super()._open(part)
        else:
            self._wanted.add(part)

    def _read(self, part: Part) -> Tensor:
        for held, offset in self._fetched.get((part.rank, part.key), ()):
            if held.start <= part.start and part.stop <= held.stop:
                assert self._spool is not None
                out = torch.empty(part.stop - part.start, dtype=self._dtype(part), device="cpu")
                self._spool.seek(offset + (part.start - held.start) * out.element_size())
                self._spool.readinto(bytes_of(out))  # type: ignore[attr-defined]
                return out
        assert part.rank in self._folders, f"{part} was not fetched"
        return super()._read(part)

    def _move(self, hop: Hop) -> None:
        streams, offsets, coming = {}, {}, []
        for (source, target), parts in hop.items():
            if source == self._rank:
                cut = self._cut(parts)
                from_store = _in_parallel(super()._read, cut)
                blocks = map(bytes_of, from_store if target == source else map(self._read, cut))
                streams[target] = Stream(sum(map(self._size, parts)), blocks)
            if target == self._rank:
                offsets[source] = self._spool_bytes
                for part in parts:
                    coming.append((part, self._spool_bytes))
                    self._spool_bytes += self._size(part)

        def receive(source: int, block: bytearray) -> None:
            try:
                self._spool = self._spool or self._new_spool()
                self._spool.seek(offsets[source])
                offsets[source] += self._spool.write(block)
                self._spool.flush()
            except OSError as error:
                raise OSError(f"cannot keep what is fetched of {self.path}: {error}") from None

        exchange(streams, receive, self._groups.for_saves)
        for part, offset in coming:
            self._fetched[part.rank, part.key].append((part, offset))

    def _new_spool(self) -> IO[bytes]:
        """A temporary file near the checkpoint if possible, since /tmp may be in memory."""
        parents = self.path.parents if isinstance(self.path, Path) else ()
        nearest = next((parent for parent in parents if parent.exists()), None)
        folder = nearest if nearest and os.access(nearest, os.W_OK) else None
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        return stack.enter_context(tempfile.TemporaryFile(dir=folder))

    def _size(self, part: Part) -> int:
        return (part.stop - part.start) * self._dtype(part).itemsize

    def _cut(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            step = BLOCK_BYTES // self._dtype(part).itemsize
            for start in range(part.start, part.stop, step):
                yield part._replace(start=start, stop=min(start + step, part.stop))


def _merged(parts: Iterable[Part]) -> list[Part]:
    merged: list[Part] = []
    for part in sorted(parts):
        if merged and merged[-1][:2] == part[:2] and part.start <= merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(merged[-1].stop, part.stop))
        else:
            merged.append(part)
    return merged


def _in_parallel(read: Callable[[Part], Tensor], parts: Iterator[Part]) -> Iterator[Tensor]:
    """Read `parts` in order, a few at a time, which bounds the memory that they need."""
    while batch := list(itertools.islice(parts, _READS_AT_ONCE)):
        with ThreadPoolExecutor(len(batch), "zpp-fetch") as pool:
            results = list(pool.map(read, batch))
        yield from results
