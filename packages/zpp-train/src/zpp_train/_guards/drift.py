"""Comparing the ranks that should hold the same weights."""

from torch import nn

from zpp_train._base.fingerprints import checksums
from zpp_train._base.torch_internals import local
from zpp_train._job.agreement import from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import ModelGroups


@waiting_for("the other nodes' checksums")
def check_drift(model: nn.Module, groups: ModelGroups, shard_count: int) -> None:
    """Ranks that are equal modulo `shard_count` hold the same part of each parameter.

    Each copy is built step by step, so a difference would never heal.
    """
    topology = groups.topology
    if topology.world_size == shard_count:
        return
    shards = {name: local(parameter) for name, parameter in model.named_parameters()}
    sums = checksums(shard.contiguous() for shard in shards.values())
    digests = from_all_ranks(hash(tuple(sums)), groups.everyone)
    for rank, digest in enumerate(digests):
        if digest != digests[first := rank % shard_count]:
            mine = sums if topology.rank in (first, rank) else []
            by_rank = from_all_ranks(mine, groups.everyone)
            found = zip(shards, by_rank[first], by_rank[rank], strict=True)
            name = next(name for name, ours, theirs in found if ours != theirs)
            raise RuntimeError(
                f"the copies of the model have drifted apart: ranks {first} and {rank} hold "
                f"different values of {name}. An edit on only some ranks, or faulty hardware, does "
                f"that; load the last checkpoint"
            )
