"""Numbers and settings as the commands print them."""

import math
from typing import Any

from zpp_core import Topology


def nodes_text(topology: Topology) -> str:
    """Such as "2 node(s) of 4", or "2 node(s) of 4+2"."""
    sizes = "+".join(map(str, topology.unequal)) or topology.ranks_per_node
    return f"{topology.nodes} node(s) of {sizes}"


def bits_text(sent_bytes: float, parameters: int) -> str:
    """Bits per parameter, with two decimals and at least three significant digits."""
    bits = 8 * sent_bytes / parameters
    return f"{bits:.{2 - math.floor(math.log10(bits)) if 0 < bits < 1 else 2}f}"


def size_text(count: float) -> str:
    power = min(4, int(math.log(max(count, 1), 1000)))
    number = count / 1000**power
    return f"{number:,.{2 if number < 10 else 1}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def config_text(arguments: dict[str, Any]) -> str:
    return f"Config({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
