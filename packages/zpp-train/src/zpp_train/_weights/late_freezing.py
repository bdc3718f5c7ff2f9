"""Taking parameters out of training after `prepare`."""

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zpp_quant._frozen_choice import Choice
from zpp_quant._frozen_storage import dense_name
from zpp_train._base.slots import find_slots
from zpp_train._base.torch_internals import local
from zpp_train._guards.placeholders import Retired
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._loading.meta_parameters import Coded, frozen_choices
from zpp_train._loading.shards import Share, free_values
from zpp_train._runtime.optimizer import checked_pair


@waiting_for("the other ranks in quantize_frozen()")
def quantize_frozen(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """Stop training what has been frozen since `prepare`, and keep its weights in `Config.frozen`.

    Every rank must call this, between steps.

    Args:
        model: the model that `prepare` returned.
        optimizer: the optimizer that `prepare` returned with it.

    Returns:
        The names of the weights that became codes. A second call returns none and changes nothing.

    Raises:
        TypeError: `model` and `optimizer` are not a pair from `prepare`.
        ValueError: `Config.frozen` is None, the job has a coordinator, this step has gradients, or
            the ranks have frozen different parameters.
        RuntimeError: another rank has ended or stalled, or an earlier step was interrupted.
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
        choices = frozen_choices(model, runtime.config)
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
    names = [name for name, parameter in model.named_parameters() if parameter in choices]
    coded = {weight: _coded(weight, choice, runtime.share) for weight, choice in choices.items()}
    for slot in stopped:
        del index_by_slot[slot]
    runtime.replace_frozen(coded)
    for master in runtime.stop_training(set(stopped.values())):
        optimizer.state.pop(master, None)
    runtime.changed_frozen = {tensor for slot in changed for tensor in _standing_for(*slot)}
    for weight in choices:
        if type(weight) is nn.Parameter:  # Unsharded, and the optimizer may still refer to it.
            free_values(weight)
            weight.__class__ = Retired
    return names


def _coded(weight: Tensor, choice: Choice, share: Share) -> Coded:
    storage, rows, values = choice.storage, share.rows(weight), local(weight).detach()
    sampled = storage.sampled_rows
    sample = values[-rows.start % sampled.step :: sampled.step]
    energies = storage.energies([sample] if sampled else [], values.device)
    if sampled and isinstance(weight, DTensor):
        dist.all_reduce(energies, group=weight.device_mesh.get_group())
    parts = storage.zeros(values.device, share.room(weight))
    storage.encode(values, rows.start, energies, *(part[: len(values)] for part in parts))
    return Coded(choice, parts)


def _standing_for(layer: nn.Module, name: str) -> list[Tensor]:
    own = layer.named_parameters(recurse=False, remove_duplicate=False)
    return [parameter for key, parameter in own if name in (key, dense_name(key))]
