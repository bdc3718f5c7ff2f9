"""What DeepSpeed means by the optimizer "Muon": torch's Muon for hidden matrices, and Adam."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn, optim

from zpp_optim._combined import combined
from zpp_train._frontends.ds_config.reader import DsConfig

# DeepSpeed's defaults, which are not torch's. They also list the settings that each half takes.
_MUON = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0}
_ADAM = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0}
_KEYS = {*_MUON, *_ADAM, "muon_lr", "adam_lr", "adam_w_mode", "torch_adam"}
_NOT_HIDDEN = ("embed", "lm_head")


def build_muon(config: DsConfig, parameters: Iterable[Any], model: nn.Module) -> optim.Optimizer:
    """Split each group in two, in DeepSpeed's order, which a scheduler's lists of rates rely on."""
    params = config.section("optimizer.params")
    if unknown := sorted(params.keys() - _KEYS):
        raise ValueError(f"{config.name}: optimizer.params.{unknown[0]} is nothing to Muon")
    adam = optim.AdamW if params.get("adam_w_mode", True) else optim.Adam
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    members: list[optim.Optimizer] = []
    for group in _groups(parameters):
        trained = [parameter for parameter in group["params"] if parameter.requires_grad]
        hidden = {p for p in trained if _is_hidden(p, names, config)}
        for kind, defaults, rate, own in (
            (optim.Muon, _MUON, "muon_lr", [p for p in trained if p in hidden]),
            (adam, _ADAM, "adam_lr", [p for p in trained if p not in hidden]),
        ):
            given = {**params, **({"lr": params[rate]} if rate in params else {}), **group}
            if own:
                members.append(kind(own, **{k: given.get(k, v) for k, v in defaults.items()}))
    if not members:
        raise ValueError("model_parameters has no parameter that requires grad")
    return combined(members)


def _groups(parameters: Iterable[Any]) -> Iterator[dict[str, Any]]:
    loose = []
    for item in parameters:
        if isinstance(item, Mapping):
            own = item["params"]
            yield {**item, "params": [own] if isinstance(own, Tensor) else own}
        else:
            loose.append(item)
    yield {"params": loose}


def _is_hidden(parameter: Tensor, names: Mapping[Tensor, str], config: DsConfig) -> bool:
    if parameter not in names:
        raise ValueError("model_parameters has a parameter that is not the model's")
    name = names[parameter]
    if parameter.dim() < 2 or any(word in name.lower() for word in _NOT_HIDDEN):
        return False
    if parameter.dim() > 2:
        raise ValueError(
            f"{config.name}: DeepSpeed's Muon would update {name}, which has {parameter.dim()} "
            f"dimensions, but torch's takes only matrices; pass your own optimizers as a list, "
            f"with that parameter in an AdamW"
        )
    return True
