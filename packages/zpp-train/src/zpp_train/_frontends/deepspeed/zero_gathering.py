"""Whole parameters, asked for by the parameters themselves."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zpp_train._frontends.deepspeed.engine import engines
from zpp_train._job import joining
from zpp_train._weights.gathering import gathered_in_place, names_by_parameter


@contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor],
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """For a while, `params` are whole. All ranks enter this, and get `modifier_rank`'s edits.

    Without a `modifier_rank`, an edit raises. `fwd_module` changes nothing.
    """
    wanted = [] if not enabled else [params] if isinstance(params, Tensor) else list(params)
    wanted = [parameter for parameter in wanted if parameter is not None]
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if wanted and modifier_rank is not None and modifier_rank not in range(ranks):
        raise ValueError(f"modifier_rank is {modifier_rank!r}; it must be from 0 to {ranks - 1}")
    known = ((engine, names_by_parameter(engine._prepared)) for engine in engines)
    owners = [engine for engine, names in known if not names.keys().isdisjoint(wanted)]
    is_sharded = any(isinstance(parameter, DTensor) for parameter in wanted)
    if len(owners) > 1:
        raise ValueError("params belong to several engines; gather each engine's on their own")
    if is_sharded and not owners:
        raise ValueError(
            "params must belong to an engine from initialize(); after prepare(), use "
            "zpp_train.gathered(model, optimizer)"
        )
    if owners and not owners[0]._is_in_forward:
        with gathered_in_place(owners[0].optimizer, wanted, modifier_rank):
            yield
    elif owners and (is_sharded or modifier_rank is not None or _are_freed(wanted)):
        raise RuntimeError(
            "inside a forward, only the running unit's parameters are whole, and only to read; "
            "choose units= so that one unit holds all that its forward uses"
        )
    else:
        yield
        for parameter in wanted if modifier_rank is not None and ranks > 1 else ():
            assert modifier_rank is not None
            values = parameter.detach().to(joining.join()).contiguous()
            dist.broadcast(values, modifier_rank)
            parameter.data.copy_(values)


def _are_freed(parameters: Iterable[Tensor]) -> bool:
    return any(p.numel() and not p.untyped_storage().nbytes() for p in parameters)
