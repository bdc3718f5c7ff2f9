"""zpp-quant's comparison of the ranks' arguments, sent in two hops like any other gather."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from zpp_comm._chunks import cut
from zpp_comm._groups import Groups
from zpp_comm._messages import Encoding
from zpp_comm._route import pipeline
from zpp_quant._agreement import agreed_over

T = TypeVar("T")


def agreed_in_two_hops(
    groups: Groups, prepare: Callable[[], tuple[T, str]], check: bool = True
) -> T:
    """`prepare` checks this rank's arguments, and returns a result and the call in words."""
    if not isinstance(groups, Groups):
        raise TypeError(f"groups is a {type(groups).__name__}; it must be a zpp_comm.Groups")

    def gather(row: Tensor) -> Tensor:
        route, row = groups._route(), row.to(groups.device)
        rows = row.new_empty(route.size, len(row))
        chunks = cut(len(row), torch.uint8, Encoding(), route.chunk_elements)
        pipeline(route.gather(chunk, rows, row) for chunk in chunks)
        return rows

    return agreed_over(gather, prepare, check)
