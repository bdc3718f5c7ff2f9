"""What crosses between nodes: two-hop collectives, and the exchanges of both layouts."""

from zpp_comm._collectives import all_gather, all_reduce, reduce_scatter
from zpp_comm._exchange import NodeExchange
from zpp_comm._fsdp import register_fsdp_collectives
from zpp_comm._groups import Groups
from zpp_comm._world import WorldExchange

__all__ = [
    "Groups",
    "NodeExchange",
    "WorldExchange",
    "all_gather",
    "all_reduce",
    "reduce_scatter",
    "register_fsdp_collectives",
]
