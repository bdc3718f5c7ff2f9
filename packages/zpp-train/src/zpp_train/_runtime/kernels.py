"""Loading a GPU's kernels in `prepare`, before torch's cache has taken the memory for them."""

import logging

from zpp_quant import _backends
from zpp_quant._frozen import held_weights
from zpp_train._base.config import gradient_format, weight_format
from zpp_train._job.groups import ModelGroups
from zpp_train._parameters.plan import Plan

_logger = logging.getLogger("zpp")


def frozen_formats(plan: Plan) -> list[str]:
    """The format of each frozen weight that is stored as codes."""
    return [held.choice.storage.format for held in held_weights(plan.model)]


def load_kernels(plan: Plan, groups: ModelGroups) -> None:
    """Load this GPU's kernels. Any rank warns if its own are slow, since nodes may differ."""
    if groups.device.type == "cpu":
        return
    formats = [find(plan.config, groups.topology) for find in (weight_format, gradient_format)]
    is_fast, line = _backends.describe(groups.device, formats + frozen_formats(plan))
    if not is_fast:
        _logger.warning("rank %d: %s", groups.topology.rank, line)
    elif groups.topology.rank == 0:
        _logger.info("kernels: %s", line)
