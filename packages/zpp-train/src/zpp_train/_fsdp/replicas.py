"""The few parameters that are not sharded: every rank holds them whole, in fp32.

FSDP2 rejects scalars. Batch norm needs weights with the dtype of its fp32 running statistics.
Integers, such as tables of indices, keep their dtype.
To the exchange, each is a tensor of one row, which is the shard of local rank 0.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zpp_comm import Groups, NodeExchange
from zpp_quant import FrozenLayer
from zpp_train._base.torch_internals import edit_stamp


def find_replicated(model: nn.Module) -> set[Tensor]:
    """Also the buffers that must have the same dtype as such parameters."""
    found: set[Tensor] = {
        p for p in model.parameters() if p.dim() == 0 or p.numel() == 0 or not p.is_floating_point()
    }
    for module in model.modules():
        if isinstance(module, FrozenLayer):
            found -= {module.weight_codes, module.weight_scales}
        if isinstance(getattr(module, "running_mean", None), Tensor):
            found.update(module.parameters(recurse=False), module.buffers(recurse=False))
    return found


class Replicas:
    def __init__(self, groups: Groups, exchange: NodeExchange) -> None:
        self._groups = groups
        self._exchange = exchange
        self._trained: dict[int, Tensor] = {}
        self._untrained: list[Tensor] = []

    def add(self, parameter: Tensor, tensor: int | None) -> None:
        """`tensor` is the parameter's index in the exchange, if it is trained."""
        if tensor is None:
            self._untrained.append(parameter)
        else:
            self._trained[tensor] = parameter
            self._exchange.track(tensor, self._shard(parameter.detach()))

    @property
    def tensors(self) -> list[int]:
        return list(self._trained)

    def gradient_stamps(self) -> list[object]:
        return [None if p.grad is None else edit_stamp(p.grad) for p in self._trained.values()]

    def deliver_gradients(self) -> None:
        """Hand the node's mean gradients to the exchange."""
        if not self._trained:
            return
        gradients = [
            torch.zeros_like(p) if p.grad is None else p.grad for p in self._trained.values()
        ]
        total = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(total, group=self._groups.node)
        means = self._split(total / self._groups.topology.ranks_per_node)
        for (tensor, parameter), mean in zip(self._trained.items(), means, strict=True):
            self._exchange.add_gradient(tensor, self._shard(mean), used=parameter.grad is not None)

    def spread(self) -> None:
        """Copy local rank 0's updated values to the rest of the node."""
        if not self._trained:
            return
        values = torch.cat([parameter.detach().flatten() for parameter in self._trained.values()])
        dist.broadcast(values, group=self._groups.node, group_src=0)
        for parameter, part in zip(self._trained.values(), self._split(values), strict=True):
            parameter.detach().copy_(part.view_as(parameter))

    def clear(self) -> None:
        for parameter in (*self._trained.values(), *self._untrained):
            parameter.grad = None

    def _split(self, flat: Tensor) -> tuple[Tensor, ...]:
        return flat.split_with_sizes([parameter.numel() for parameter in self._trained.values()])

    def _shard(self, whole: Tensor) -> Tensor:
        return whole.view(-1) if self._groups.topology.local_rank == 0 else whole.view(-1)[:0]
