"""Counterparts of `deepspeed.zero`."""

from zpp_train._frontends.deepspeed.zero_gathering import GatheredParameters
from zpp_train._frontends.deepspeed.zero_init import Init

__all__ = ["GatheredParameters", "Init"]
