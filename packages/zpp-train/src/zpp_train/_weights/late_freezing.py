"""Taking parameters out of training after `prepare`."""

from torch import Tensor, nn
from torch.optim import Optimizer

from zpp_quant import FrozenLayer
from zpp_train._base.slots import find_slots
from zpp_train._base.torch_internals import local
from zpp_train._guards.placeholders import Retired
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._loading.meta_parameters import (
    frozen_formats,
    install_meta_parameters,
    settle_frozen_layers,
)
from zpp_train._loading.shards import codes_of, free_values
from zpp_train._runtime.optimizer import checked_pair


@waiting_for("the other ranks in quantize_frozen()")
def quantize_frozen(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """Stop training what has been frozen since `prepare`, and keep its weights in `Config.frozen`.

    Every rank must call this, between steps. It returns the names of the weights that became codes,
    so a second call returns none and changes nothing.
    """
    runtime = checked_pair(model, optimizer)._runtime
    runtime.wait_for_forwards()
    runtime.parameters.release(keeps_flags=True)
    with agreement(runtime.groups.everyone) as facts:
        if runtime.config.frozen is None:
            raise ValueError("Config.frozen is None; give prepare() the format to quantize to")
        if runtime.config.coordinator is not None:
            raise ValueError(
                "with a coordinator, a node that joins later could not repeat quantize_frozen(); "
                "freeze the weights before prepare()"
            )
        if runtime.has_gradients():
            raise ValueError("there are gradients; call optimizer.step() or zero_grad() first")
        runtime.edits.check_freezing()
        formats = frozen_formats(model, runtime.config)
        for name, parameter in model.named_parameters():
            facts[f"requires_grad of {name}"] = parameter.requires_grad

    runtime.synchronize()
    index_by_slot, trained = runtime.plan.index_by_slot, runtime.plan.trained()
    stopped = {
        slot: index for slot, index in index_by_slot.items() if not trained[index].requires_grad
    }
    changed = [
        places[0]
        for tensor, places in find_slots(model.modules()).items()
        if tensor in runtime.changed_frozen or places[0] in stopped
    ]
    names = [name for name, parameter in model.named_parameters() if parameter in formats]
    room = runtime.parameters.share.room
    codes = {w: codes_of(local(w), room(w), format) for w, format in formats.items()}
    values = install_meta_parameters(model, codes, runtime.dtype)
    settle_frozen_layers(model, runtime.groups.device, runtime.dtype)
    for slot in stopped:
        del index_by_slot[slot]
    runtime.parameters.accept_freezing(values)
    for master in runtime.stop_training(set(stopped.values())):
        optimizer.state.pop(master, None)
    runtime.changed_frozen = {tensor for slot in changed for tensor in _standing_for(*slot)}
    for weight in formats:
        if type(weight) is nn.Parameter:  # A whole one, which the optimizer may still hold.
            free_values(weight)
            weight.__class__ = Retired
    return names


def _standing_for(layer: nn.Module, name: str) -> tuple[Tensor, ...]:
    if name == "weight" and isinstance(layer, FrozenLayer):
        return layer.weight_codes, layer.weight_scales
    return (layer.get_parameter(name),)
