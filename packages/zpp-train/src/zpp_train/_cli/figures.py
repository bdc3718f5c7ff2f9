"""Numbers as the commands print them."""

import math

from zpp_core import Topology


def nodes_text(topology: Topology) -> str:
    """Such as "2 node(s) of 4", or "2 node(s) of 4+2"."""
    sizes = "+".join(map(str, topology.unequal)) or topology.ranks_per_node
    return f"{topology.nodes} node(s) of {sizes}"


def bits_text(sent_bytes: float, parameters: int) -> str:
    """Bits per parameter, with two decimals and at least three significant digits."""
    bits = 8 * sent_bytes / parameters
    return f"{bits:.{2 - math.floor(math.log10(bits)) if 0 < bits < 1 else 2}f}"
