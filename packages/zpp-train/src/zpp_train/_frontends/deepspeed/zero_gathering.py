"""`zero.GatheredParameters`, which finds the engine from the parameters that it is given."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zpp_train._frontends.deepspeed.engine import engines
from zpp_train._job import joining
from zpp_train._job.agreement import agreement
from zpp_train._weights.gathering import gathered_in_place, names_by_parameter


@contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor],
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Make `params` whole for the length of a `with` block. All ranks enter this.

    Args:
        params: one or more parameters. They may be of several engines, and of plain models.
        modifier_rank: the rank whose edits all ranks get when the block ends.
        fwd_module: is ignored.
        enabled: False makes the block do nothing.

    Raises:
        ValueError: `modifier_rank` is no rank, an engine's parameter was edited without one, or a
            sharded parameter belongs to no engine.
        RuntimeError: inside a forward, it is given a `modifier_rank` or a parameter that is not
            whole.
    """
    wanted = [] if not enabled else [params] if isinstance(params, Tensor) else list(params)
    wanted = [parameter for parameter in wanted if parameter is not None]
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if wanted and modifier_rank is not None and modifier_rank not in range(ranks):
        raise ValueError(f"modifier_rank is {modifier_rank!r}; it must be from 0 to {ranks - 1}")
    owners = {p: engine for engine in engines for p in names_by_parameter(engine._prepared)}
    by_engine = {owners[p]: list[Tensor]() for p in wanted if p in owners}
    plain: list[Tensor] = []
    for parameter in wanted:
        (by_engine[owners[parameter]] if parameter in owners else plain).append(parameter)
    if any(isinstance(parameter, DTensor) for parameter in plain):
        raise ValueError(
            "params must belong to an engine from initialize(); after prepare(), use "
            "zpp_train.gathered(model, optimizer)"
        )
    with ExitStack() as stack:
        for engine, own in by_engine.items():
            if not engine._is_in_forward:
                stack.enter_context(gathered_in_place(engine.optimizer, own, modifier_rank))
            elif modifier_rank is not None or not all(map(_is_whole, own)):
                raise RuntimeError(
                    "inside a forward, only the running unit's parameters are whole, and only to "
                    "read; choose units= so that one unit holds all that its forward uses"
                )
        yield
    if wanted and modifier_rank is not None and ranks > 1:
        with agreement() as facts:
            facts["the shapes of the plain parameters"] = [tuple(p.shape) for p in plain]
        for parameter in plain:
            values = parameter.detach().to(joining.join()).contiguous()
            dist.broadcast(values, modifier_rank)
            parameter.data.copy_(values)


def _is_whole(parameter: Tensor) -> bool:
    if isinstance(parameter, DTensor):
        return False
    return not parameter.numel() or parameter.untyped_storage().nbytes() > 0
