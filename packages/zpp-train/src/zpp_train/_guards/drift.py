"""Comparing the ranks that should hold the same weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch.distributed as dist
from torch import Tensor

from zpp_core import Topology
from zpp_core._buckets import largest_shard
from zpp_core._segments import segments
from zpp_train._base.fingerprints import checksums
from zpp_train._job.agreement import from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import ModelGroups

# Identifies the ranks that hold the same values: their local rank on each size of node, or () for
# values that all ranks hold.
_Holders = tuple[int, ...]


@waiting_for("the other nodes' checksums")
def check_drift(
    tensors: Mapping[str, Tensor], sharded: Mapping[str, Sequence[int]], groups: ModelGroups
) -> None:
    """Raise on all ranks if the checksums of `tensors` differ between ranks that should agree.

    `sharded` has the whole shapes of the tensors that each node shards, and the others are whole.
    Each copy is built by adding differences, so an error in one would never heal.
    """
    topology, keys = groups.topology, list[tuple[_Holders, str]]()
    if topology.world_size == 1:
        return

    def parts() -> Iterator[Tensor]:
        for name, tensor in tensors.items():
            for holders, part in _parts(tensor, sharded.get(name), topology):
                keys.append((holders, name))
                yield part

    sums, found = defaultdict[_Holders, list[tuple[str, int]]](list), checksums(parts())
    for (holders, name), number in zip(keys, found, strict=True):
        sums[holders].append((name, number))
    mine = {holders: hash(tuple(number for _, number in own)) for holders, own in sums.items()}
    digests, firsts = from_all_ranks(mine, groups.everyone), dict[_Holders, int]()
    for rank, own in enumerate(digests):
        for holders, digest in own.items():
            if digest != digests[first := firsts.setdefault(holders, rank)][holders]:
                details = sums[holders] if topology.rank in (first, rank) else []
                by_rank = from_all_ranks(details, groups.everyone)
                pairs = zip(by_rank[first], by_rank[rank], strict=True)
                name = next(ours[0] for ours, theirs in pairs if ours != theirs)
                numbers = from_all_ranks(dist.get_rank(), groups.everyone)
                raise RuntimeError(
                    f"the copies of the model have drifted apart: ranks {numbers[first]} and "
                    f"{numbers[rank]} hold different values of {name}. An edit on only some ranks, "
                    f"or faulty hardware, does that; load the last checkpoint"
                )


def _parts(
    tensor: Tensor, shape: Sequence[int] | None, topology: Topology
) -> Iterator[tuple[_Holders, Tensor]]:
    """A shard's segments, as in Note [Unequal nodes]."""
    if shape is None:
        yield (), tensor.contiguous()
        return
    sizes, flat = sorted(set(topology.sizes)), tensor.detach().reshape(-1)
    first = topology.local_rank * largest_shard(shape, topology.ranks_per_node)
    for segment in segments(shape, sizes):
        if 0 <= (start := segment.start - first) < len(flat):
            part = flat[start : start + len(segment)]
            # A checksum depends on whether its values are aligned.
            is_aligned = not part.storage_offset() * part.itemsize % 8
            holders = tuple(segment.start // largest_shard(shape, size) for size in sizes)
            yield holders, part if is_aligned else part.clone()
