"""bitsandbytes' settings for single parameters, such as 32-bit state for an embedding."""

from typing import Any

from torch.optim import Optimizer

from zpp_optim._combined import members_of


def keep_overrides(optimizer: Optimizer) -> None:
    """It finds them by the parameter's identity, unless it has noted their places in the groups."""
    members: list[Any] = members_of(optimizer)
    for member in members:
        if hasattr(member, "check_overrides"):
            member.check_overrides()
            member.mng.register_parameters(member.param_groups)
