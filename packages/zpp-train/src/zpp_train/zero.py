"""Counterparts of `deepspeed.zero`."""

from zpp_train._deepspeed.zero_gathering import GatheredParameters
from zpp_train._deepspeed.zero_init import Init

__all__ = ["GatheredParameters", "Init"]
