"""How much of the model an optimizer reads to update one element, and so how it can be sharded."""

import logging
from typing import Any

from torch import Tensor, optim

from zpp_optim._combined import members_of
from zpp_optim._trial import Reach, tried_reach

ELEMENTWISE = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
TENSORWISE = (optim.Adafactor, optim.Muon)


def check_elementwise(optimizer: optim.Optimizer) -> None:
    name = type(optimizer).__name__
    refusal = (
        f"{name} is not an elementwise optimizer of dense tensors, so it cannot update flat ranges "
        f"of master weights; use one such as AdamW or SGD"
    )
    found = {_reach(optimizer, group, refusal) for group in optimizer.param_groups}
    if found & {Reach.TENSOR, Reach.MODEL}:
        raise TypeError(refusal)
    if Reach.PERHAPS_TENSOR in found:
        logging.getLogger("zpp").warning(
            "%s reads across a whole tensor, as for a norm, but gets flat ranges here. If that "
            "changes its update, the result is wrong; zpp_train.prepare gives it whole tensors",
            name,
        )


def needed_whole(optimizer: optim.Optimizer) -> set[Tensor]:
    """The parameters that cannot be updated in flat ranges.

    Raises a TypeError if an update depends on other parameters too.
    """
    found: set[Tensor] = set()
    for member in members_of(optimizer):
        refusal = (
            f"{type(member).__name__} does not update each parameter from its own dense gradient "
            f"alone, so its state cannot be sharded. If it clips by the global norm, turn that off "
            f"and set Config.max_grad_norm; or else use one such as AdamW, Muon or Adafactor"
        )
        for group in member.param_groups:
            if (reach := _reach(member, group, refusal)) is Reach.MODEL:
                raise TypeError(refusal)
            found.update(() if reach is Reach.ELEMENT else group["params"])
    return found


def _reach(optimizer: optim.Optimizer, group: dict[str, Any], refusal: str) -> Reach:
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        return Reach.MODEL
    if type(optimizer) in ELEMENTWISE or not group["params"]:
        return Reach.ELEMENT
    if type(optimizer) in TENSORWISE:
        return Reach.TENSOR
    try:
        return tried_reach(optimizer, group)
    except Exception as error:
        raise TypeError(f"{refusal} (a trial step raised {error!r})") from error
