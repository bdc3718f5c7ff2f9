"""fp32 master weights, the global norm, clipping and skipped steps around a torch optimizer."""

from zpp_optim._elementwise import check_optimizer
from zpp_optim._optimizer import MixedPrecisionOptimizer
from zpp_optim._transport import Transport

__all__ = ["MixedPrecisionOptimizer", "Transport", "check_optimizer"]
