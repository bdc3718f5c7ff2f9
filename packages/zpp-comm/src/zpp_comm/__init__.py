"""What crosses between nodes: gradients to their owners, and weight differences back."""

from zpp_comm._exchange import NodeExchange
from zpp_comm._groups import Groups

__all__ = ["Groups", "NodeExchange"]
