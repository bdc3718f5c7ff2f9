"""Giving every rank its shard of the model.

Note [World as one node]
The `world` layout is the `node` layout of a job whose one node is all ranks. Shards, masters and
the lockstep need nothing else. Only the units' collectives know of the real nodes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from zpp_comm import Groups, NodeExchange
from zpp_core import Partition, Topology
from zpp_quant import FrozenLayer
from zpp_train._base.config import DTYPES, Config, gradient_format, weight_format
from zpp_train._base.sizes import Sizes
from zpp_train._base.slots import find_slots, like, put
from zpp_train._base.torch_internals import map_tensors
from zpp_train._fsdp.internals import Unit, fill_shards
from zpp_train._fsdp.outputs import protect_output
from zpp_train._fsdp.pending_weights import Arrivals
from zpp_train._fsdp.replicas import Replicas, find_replicated
from zpp_train._layouts.links import NodeLink, world_exchange
from zpp_train._loading.loader import WeightLoader
from zpp_train._loading.meta_parameters import frozen_formats, install_meta_parameters
from zpp_train._loading.shards import Shards


class ShardedModel:
    """Shards `model` in place. The trainable parameters of `optimized` get masters, in `exchange`.

    Attributes:
        groups: those whose `node` shares the shards. See Note [World as one node].
        world: what crosses nodes in the `world` layout.
        tensors: the index in the exchange of each of `optimized`, or None if it is frozen.
        index_by_slot: the same for each place in the model that had a trained parameter.
        changed_frozen: frozen parameters that were trained or edited, so no base model has them.
    """

    def __init__(
        self,
        model: nn.Module,
        units: Mapping[nn.Module, Sequence[Tensor]],
        optimized: Sequence[Tensor],
        sources: WeightLoader,
        config: Config,
        groups: Groups,
        sizes: Sizes,
    ) -> None:
        self.root, self.config, self.dtype = model, config, DTYPES[config.precision]
        self.topology = topology = groups.topology
        self.changed_frozen: set[Tensor] = set()
        self.world = world_exchange(config, groups) if config.layout == "world" else None
        self.groups = groups
        if self.world is not None and topology.nodes > 1:
            self.groups = Groups(Topology(1, topology.world_size, topology.rank), groups.device)
        replicated = find_replicated(model)
        trained = {parameter for parameter in optimized if parameter.requires_grad}
        # Buckets fill in the order of backward: the last block first, and the model's own last.
        *blocks, rest = units.values()
        order = [p for own in (*reversed(blocks), rest) for p in reversed(own) if p in trained]
        index = {parameter: tensor for tensor, parameter in enumerate(order)}
        self.tensors = [index.get(parameter) for parameter in optimized]
        shapes = [(1, p.numel()) if p in replicated else p.shape for p in order]
        self.exchange = self._new_exchange(shapes, sizes)
        self.arrivals = Arrivals(self.exchange, groups.device)
        self.replicas = Replicas(self.groups, self.exchange)

        sharded, formats = set(model.parameters()) - replicated, frozen_formats(model, config)
        home = torch.device("cpu") if config.offload_parameters else groups.device
        shards = Shards(sharded, formats, index, self.exchange, self.groups, self.dtype, home)
        sources.load(shards, groups, self.groups.topology.ranks_per_node)
        slots = find_slots(model.modules())
        self.index_by_slot = {slot: tensor for p, tensor in index.items() for slot in slots[p]}
        ignored = self._install_wholes(shards.wholes, replicated, index)
        shards_by_slot = install_meta_parameters(model, shards.padded, self.dtype)
        self.settle_frozen_layers()

        # Only operations on the shards themselves, such as full_tensor(), use the mesh's group.
        sharers = self.groups.node_host if config.offload_parameters else self.groups.node
        mesh = DeviceMesh.from_group(sharers, groups.device.type)
        links = self.world or NodeLink(groups)
        names = {module: name or "the model" for name, module in model.named_modules()}
        self.units: list[Unit] = []
        for module, own in units.items():
            self._shard(module, mesh, ignored)
            if not sharded.isdisjoint(own):
                fill_shards(module, shards_by_slot)
                unit = Unit(
                    module,
                    names[module],
                    self.index_by_slot,
                    self.exchange,
                    self.arrivals,
                    links.unit,
                    config.stage < 3,
                )
                self.units.append(unit)

    @property
    def has_own_copy(self) -> bool:
        """Whether the weights are built from rounded differences, and not cast from the masters."""
        return self.world is None and weight_format(self.config, self.topology) != "exact"

    def _shard(self, module: nn.Module, mesh: DeviceMesh, ignored: set[nn.Parameter]) -> None:
        if module is not self.root:
            module.register_forward_hook(protect_output, with_kwargs=True)
        # Not pinned: FSDP2 would then read a shard while the step may be writing it.
        offloads = self.config.offload_parameters
        policy = CPUOffloadPolicy(pin_memory=False) if offloads else OffloadPolicy()
        unit: Any = fully_shard(module, mesh=mesh, ignored_params=ignored, offload_policy=policy)
        if self.dtype == torch.float16:
            # Our collectives take the mean. In fp16 alone, FSDP2 would divide around them too.
            unit.set_gradient_divide_factor(1.0)
        if self.dtype != torch.float32:
            module.register_forward_pre_hook(self._cast_inputs, prepend=True, with_kwargs=True)

    def cast(self, inputs: Any) -> Any:
        """Not FSDP2's mixed precision: in torch 2.11 that would cast codes and scales too."""
        return map_tensors(lambda x: x.to(self.dtype) if x.is_floating_point() else x, inputs)

    def _cast_inputs(self, module: nn.Module, args: object, kwargs: object) -> Any:
        return self.cast((args, kwargs))

    def _new_exchange(self, shapes: Sequence[Sequence[int]], sizes: Sizes) -> NodeExchange:
        is_exact = self.world is not None
        return NodeExchange(
            Partition(shapes, self.groups.topology, bucket_elements=sizes.bucket_elements),
            self.groups,
            gradients="exact" if is_exact else gradient_format(self.config, self.topology),
            weights="exact" if is_exact else weight_format(self.config, self.topology),
            dtype=self.dtype,
            offload=self.config.offload_optimizer,
        )

    def _install_wholes(
        self, wholes: Mapping[Tensor, Tensor], replicated: set[Tensor], index: Mapping[Tensor, int]
    ) -> set[nn.Parameter]:
        """Give buffers and replicated parameters their values, and return those parameters."""
        slots, parameters = find_slots(self.root.modules()), set()
        for original, values in wholes.items():
            if original in replicated and values.is_floating_point():
                values = values.float()
            if original.is_meta:
                tensor = like(original, values)
                put(slots[original], tensor)
            else:
                tensor = original
                tensor.grad, tensor.data = None, values
            if isinstance(tensor, nn.Parameter):
                parameters.add(tensor)
                self.replicas.add(tensor, index.get(original))
        return parameters

    def free_kept_weights(self) -> None:
        """Those of stages 1 and 2, which an edit to a frozen shard would not reach."""
        for unit in self.units:
            unit.free_if_hidden()

    def settle_frozen_layers(self) -> None:
        """Their one empty buffer says to which dtype they decode."""
        for module in self.root.modules():
            if isinstance(module, FrozenLayer):
                for name, buffer in module.named_buffers(recurse=False):
                    if buffer.is_floating_point() and not buffer.numel():
                        setattr(module, name, buffer.to(self.groups.device, self.dtype))
