"""What a model and its optimizer must be, and the facts about them that all ranks must share."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from zpp_optim._combined import name_of
from zpp_train._base.config import DTYPES
from zpp_train._base.torch_internals import gradient_hook_count
from zpp_train._base.units import can_be_unit
from zpp_train._job.groups import groups_of

_PARALLEL = ("FSDPModule", "DistributedDataParallel", "DataParallel")


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or not can_be_unit(model):
        raise TypeError(f"model is a {type(model).__name__}; it must be a Module with a forward()")
    for name, module in model.named_modules():
        if groups_of(module) or any(kind.__name__ in _PARALLEL for kind in type(module).__mro__):
            raise ValueError(f"{name or 'the model'} is already parallel; pass the plain model")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            if module.sparse:
                raise ValueError(f"{name} has sparse gradients; build it with sparse=False")
            if module.max_norm is not None:
                raise ValueError(f"{name} rewrites its weights in forward; remove its max_norm")
    addresses: dict[tuple[object, int], str] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet; run one forward before prepare()")
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.is_complex():
            kind = f"{type(parameter).__name__} of {parameter.dtype}"
            raise TypeError(f"{name} is a {kind}; it must be a plain, real nn.Parameter")
        first = addresses.setdefault((parameter.device, parameter.data_ptr()), name)
        if parameter.numel() and first != name and not parameter.is_meta:
            raise ValueError(
                f"{first} and {name} share memory but are two parameters, which sharding would "
                f"untie; assign one Parameter to both"
            )


def check_hooks(model: nn.Module, stage: int) -> None:
    """Refuse gradient hooks on the parameters that `prepare` replaces: in stage 3, or on meta."""
    for name, parameter in model.named_parameters():
        if (stage == 3 or parameter.is_meta) and gradient_hook_count(parameter):
            raise ValueError(hook_is_refused(name))


def hook_is_refused(name: str) -> str:
    return (
        f"{name} has a gradient hook, which would not see the gradient that zpp applies; hook a "
        f"tensor inside forward(), or hook the parameter after prepare() in a stage below 3"
    )


def check_pairing(model: nn.Module, optimizer: Optimizer) -> None:
    known = set(model.parameters())
    parameters = optimized(optimizer)
    for parameter in parameters:
        if parameter not in known:
            raise ValueError(
                f"the optimizer holds a parameter of shape {tuple(parameter.shape)} that is not in "
                f"the model; build the optimizer from this model's parameters"
            )
    values = (value for state in optimizer.state.values() for value in state.values())
    if any(isinstance(value, Tensor) and value.is_meta for value in values):
        raise ValueError(
            f"{name_of(optimizer)} has built its state on the meta device; use another "
            f"optimizer, or a model that has its values"
        )
    if not any(parameter.requires_grad and parameter.numel() for parameter in parameters):
        raise ValueError("there is nothing to train: no parameter of the optimizer requires grad")


def check_precision(model: nn.Module, precision: str) -> None:
    """fp32 weights suit any precision, since the masters start from them."""
    for name, parameter in model.named_parameters():
        is_half = parameter.requires_grad and parameter.element_size() < 4
        if is_half and parameter.dtype != DTYPES[precision]:
            raise ValueError(
                f"{name} is {parameter.dtype}, but Config.precision is {precision!r}; choose the "
                f"model's precision, or cast it with model.float()"
            )


def optimized(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe(model: nn.Module, optimizer: Optimizer) -> Iterator[tuple[str, object]]:
    names: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = names.setdefault(parameter, name)
        state = "trainable" if parameter.requires_grad else "frozen"
        yield (
            f"parameter {name}",
            (f"{state} {_outline(parameter)}" if first == name else f"tied to {first}"),
        )
    for name, buffer in model.named_buffers():
        yield f"buffer {name}", _outline(buffer)
    yield "the optimizer", name_of(optimizer)
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            if key == "params":
                for name in sorted(names[parameter] for parameter in value):
                    yield f"the optimizer's group of {name}", index
            elif _is_plain(value):
                yield f"{key} of the optimizer's group {index}", _plain(value)


def _outline(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"


def _is_plain(value: object) -> bool:
    """Whether ranks can compare `value`. Other objects may print an address, which differs."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | Tensor)


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.tolist() if isinstance(value, Tensor) else value
