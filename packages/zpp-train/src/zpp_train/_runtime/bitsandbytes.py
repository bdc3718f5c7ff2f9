"""bitsandbytes' settings for single parameters, such as 32-bit state for an embedding."""

from typing import Any

from torch.optim import Optimizer

from zpp_optim._combined import members_of


def keep_overrides(optimizer: Optimizer) -> None:
    """Have bitsandbytes record its overrides by position in the parameter groups.

    It otherwise finds them by a parameter's identity, and zpp replaces parameters with masters.
    """
    members: list[Any] = members_of(optimizer)
    for member in members:
        if hasattr(member, "check_overrides"):
            member.check_overrides()
            member.mng.register_parameters(member.param_groups)
