"""Giving every rank its shard of rank 0's model, one unit at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from zpp_comm import Groups, NodeExchange
from zpp_core import Partition
from zpp_train._config import DTYPES, Config, wire_format
from zpp_train._fsdp_internals import Unit
from zpp_train._outputs import protect_output
from zpp_train._replicas import Replicas, find_replicated
from zpp_train._torch_internals import local


class ShardedModel:
    """Shards `model` in place. The trainable parameters of `optimized` get masters, in `exchange`.

    Attributes:
        tensors: the index in the exchange of each of `optimized`, or None if it is frozen.
    """

    def __init__(
        self,
        model: nn.Module,
        units: Mapping[nn.Module, Sequence[Tensor]],
        optimized: Sequence[Tensor],
        config: Config,
        groups: Groups,
    ) -> None:
        self.root = model
        self.units: list[Unit] = []
        self._groups = groups
        self._dtype = DTYPES[config.precision]
        replicated = find_replicated(model)
        trained = {parameter for parameter in optimized if parameter.requires_grad}
        # Buckets fill in the order of backward: the last block first, and the model's own last.
        *blocks, rest = units.values()
        order = [p for own in (*reversed(blocks), rest) for p in reversed(own) if p in trained]
        index = {parameter: tensor for tensor, parameter in enumerate(order)}
        self.tensors = [index.get(parameter) for parameter in optimized]
        shapes = [(1, p.numel()) if p in replicated else p.shape for p in order]
        self.partition = Partition(shapes, groups.topology)
        self.exchange = NodeExchange(
            self.partition,
            groups,
            gradients=wire_format(config.gradients, groups.topology.nodes),
            weights=wire_format(config.weights, groups.topology.nodes),
            dtype=self._dtype,
        )
        self.replicas = Replicas(groups, self.exchange)

        for tensor in (*model.buffers(), *(p for p in model.parameters() if p in replicated)):
            self._load_rank_zero(tensor, torch.float32 if tensor in replicated else tensor.dtype)
            if isinstance(tensor, nn.Parameter):
                self.replicas.add(tensor, index.get(tensor))
        mesh = DeviceMesh.from_group(groups.node, groups.device.type)
        ignored = {p for p in replicated if isinstance(p, nn.Parameter)}
        for module, own in units.items():
            if module is not model:
                module.register_forward_hook(protect_output, with_kwargs=True)
            self._shard(module, [p for p in own if p not in replicated], index, mesh, ignored)

    def _load_rank_zero(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Give `tensor` rank 0's values, floats in `dtype`, and return them as they were."""
        values = self._groups.broadcast(tensor)
        tensor.grad = None
        tensor.data = values.to(dtype) if values.is_floating_point() else values
        return values

    def _shard(
        self,
        module: nn.Module,
        parameters: Sequence[Tensor],
        index: Mapping[Tensor, int],
        mesh: DeviceMesh,
        ignored: set[nn.Parameter],
    ) -> None:
        originals = {p: self._load_rank_zero(p, self._dtype) for p in parameters}
        by_name = {name: p for name, p in module.named_parameters() if p in originals}
        # The weights have this dtype already. The policy casts the unit's inputs to match.
        policy = MixedPrecisionPolicy(None if self._dtype == torch.float32 else self._dtype)
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=ignored)
        tensors: dict[Tensor, int] = {}
        for name, original in by_name.items():
            sharded = module.get_parameter(name)
            if (tensor := index.get(original)) is not None:
                tensors[sharded] = tensor
                values = originals[original].view(-1)[self.partition.shards[tensor]]
                self.exchange.track(tensor, local(sharded), values)
            # The optimizer still holds the original, which would keep the whole model alive.
            original.data = original.new_empty(0)
        if parameters:
            self.units.append(Unit(module, tensors, self.exchange))
