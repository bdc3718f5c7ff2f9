"""Loading a GPU's kernels in `prepare`, before torch's cache has taken the memory for them."""

import logging

from zpp_quant import FrozenLayer, _backends
from zpp_train._base.config import gradient_format, weight_format
from zpp_train._base.torch_internals import frozen_layout
from zpp_train._job.groups import ModelGroups
from zpp_train._parameters.plan import Plan

_logger = logging.getLogger("zpp")


def frozen_formats(plan: Plan) -> list[str]:
    """One for each layer whose weight is stored as codes."""
    layers = (layer for layer in plan.model.modules() if isinstance(layer, FrozenLayer))
    return [str(frozen_layout(layer)["format"]) for layer in layers]


def load_kernels(plan: Plan, groups: ModelGroups) -> None:
    """Every rank speaks for its own GPU, since nodes may differ."""
    if groups.device.type == "cpu":
        return
    formats = [find(plan.config, groups.topology) for find in (weight_format, gradient_format)]
    is_fast, line = _backends.describe(groups.device, formats + frozen_formats(plan))
    if not is_fast:
        _logger.warning("rank %d: %s", groups.topology.rank, line)
    elif groups.topology.rank == 0:
        _logger.info("kernels: %s", line)
