"""Comparing the ranks that should hold the same weights."""

from collections.abc import Mapping

import torch.distributed as dist
from torch import Tensor

from zpp_train._base.fingerprints import checksums
from zpp_train._job.agreement import from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import ModelGroups


@waiting_for("the other nodes' checksums")
def check_drift(shards: Mapping[str, Tensor], groups: ModelGroups, shard_count: int) -> None:
    """Ranks that are equal modulo `shard_count` hold the same part of each parameter.

    Each copy is built step by step, so a difference would never heal.
    """
    topology = groups.topology
    if topology.world_size == shard_count:
        return
    sums = checksums(shard.contiguous() for shard in shards.values())
    digests = from_all_ranks(hash(tuple(sums)), groups.everyone)
    for rank, digest in enumerate(digests):
        if digest != digests[first := rank % shard_count]:
            mine = sums if topology.rank in (first, rank) else []
            by_rank = from_all_ranks(mine, groups.everyone)
            found = zip(shards, by_rank[first], by_rank[rank], strict=True)
            name = next(name for name, ours, theirs in found if ours != theirs)
            numbers = from_all_ranks(dist.get_rank(), groups.everyone)
            raise RuntimeError(
                f"the copies of the model have drifted apart: ranks {numbers[first]} and "
                f"{numbers[rank]} hold different values of {name}. An edit on only some ranks, or "
                f"faulty hardware, does that; load the last checkpoint"
            )
