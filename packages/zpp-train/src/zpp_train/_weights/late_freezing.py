"""Taking parameters out of training after `prepare`."""

from torch import Tensor, nn
from torch.optim import Optimizer

from zpp_quant import FrozenLayer, QuantizedTensor, quantize
from zpp_train._base.slots import find_slots
from zpp_train._base.torch_internals import local
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._loading.meta_parameters import frozen_formats, install_meta_parameters
from zpp_train._loading.shards import zero_codes
from zpp_train._runtime.optimizer import checked_pair


@waiting_for("the other ranks in quantize_frozen()")
def quantize_frozen(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """Stop training what has been frozen since `prepare`, and keep its weights in `Config.frozen`.

    Every rank must call this, between steps. It returns the names of the weights that became codes,
    so a second call returns none and changes nothing.
    """
    transport = checked_pair(model, optimizer)._runtime
    sharded = transport.model
    transport.wait_for_forwards()
    for unit in sharded.units:
        unit.reshard_keeping_flags()
    with agreement() as facts:
        if sharded.config.frozen is None:
            raise ValueError("Config.frozen is None; give prepare() the format to quantize to")
        if transport.holds_gradients():
            raise ValueError("there are gradients; call optimizer.step() or zero_grad() first")
        transport.watch.check_freezing()
        formats = frozen_formats(model, sharded.config)
        for name, parameter in model.named_parameters():
            facts[f"requires_grad of {name}"] = parameter.requires_grad

    slots = find_slots(model.modules())
    changed = [
        places[0]
        for tensor, places in slots.items()
        if tensor in sharded.changed_frozen
        or (places[0] in sharded.index_by_slot and not tensor.requires_grad)
    ]
    names = [name for name, parameter in model.named_parameters() if parameter in formats]
    ranks = sharded.groups.topology.ranks_per_node
    shards = {weight: _codes(weight, format, ranks) for weight, format in formats.items()}
    by_slot = install_meta_parameters(model, shards, sharded.dtype)
    sharded.settle_frozen_layers()
    retired = [tensor for unit in sharded.units for tensor in unit.refresh(by_slot)]
    if retired:
        sharded.exchange.untrack(retired)
    for tensor in retired:
        optimizer.state.pop(sharded.exchange.masters[tensor], None)
    sharded.changed_frozen = {tensor for slot in changed for tensor in _standing_for(*slot)}
    transport.watch.accept_model()
    return names


def _standing_for(layer: nn.Module, name: str) -> tuple[Tensor, ...]:
    if name == "weight" and isinstance(layer, FrozenLayer):
        return layer.weight_codes, layer.weight_scales
    return (layer.get_parameter(name),)


def _codes(weight: Tensor, format: str, ranks: int) -> QuantizedTensor:
    """No block spans two rows, so each rank quantizes its own."""
    shard = local(weight).detach()
    codes = zero_codes((-(-len(weight) // ranks), weight.shape[1]), format, shard.device)
    quantize(shard, format, out=codes[: len(shard)])
    return codes
