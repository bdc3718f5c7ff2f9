"""Numbers as the commands print them."""

import math


def bits_text(sent_bytes: float, parameters: int) -> str:
    """Bits per parameter, with two decimals and at least three significant digits."""
    bits = 8 * sent_bytes / parameters
    return f"{bits:.{2 - math.floor(math.log10(bits)) if 0 < bits < 1 else 2}f}"
