"""fp32 master weights, loss scaling, clipping and sharded state around a torch optimizer."""

from zpp_optim._checks import check_optimizer
from zpp_optim._optimizer import MixedPrecisionOptimizer
from zpp_optim._patch import patch_fp16_optimizer
from zpp_optim._scalers import DynamicLossScaler, StaticLossScaler
from zpp_optim._transport import Transport

__all__ = [
    "DynamicLossScaler",
    "MixedPrecisionOptimizer",
    "StaticLossScaler",
    "Transport",
    "check_optimizer",
    "patch_fp16_optimizer",
]
