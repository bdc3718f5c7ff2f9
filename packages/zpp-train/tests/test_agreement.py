"""Ranks compare their facts, and share their errors, over any process group."""

from pathlib import Path

import pytest
import torch.distributed as dist

import ranks
from zpp_train._job.agreement import agreement, from_all_ranks


def agree(group, found=(), error=None):
    with agreement(group) as facts:
        facts.update(found)
        if error is not None:
            raise error


def agree_without_rank_0():
    group, rank = dist.new_group([1, 2]), dist.get_rank()
    if rank:
        values = [None, (1, Path("é")), b" " * 100_000]
        assert from_all_ranks(values[rank], group) == values[1:]
        agree(group, {"size": 1})
        with pytest.raises(ValueError, match="disagree: size is 1 on rank 1 but 2 on rank 2"):
            agree(group, {"size": rank})
        with pytest.raises(ValueError, match="in different orders"):
            agree(group, dict.fromkeys("ab" if rank == 1 else "ba"))
        for raised, kind in [
            (TypeError, TypeError),
            (FileNotFoundError, OSError),
            (RuntimeError, ValueError),
        ]:
            with pytest.raises(kind, match=r"^rank 2: no luck$"):
                agree(group, error=raised("no luck") if rank == 2 else None)
            with pytest.raises(raised, match=r"^no luck$"):
                agree(group, error=raised("no luck"))
    return from_all_ranks(rank)


def test_a_part_of_the_job_agrees_alone_and_names_ranks_as_the_job_does():
    assert ranks.run(3, 1, agree_without_rank_0) == [[0, 1, 2]] * 3
