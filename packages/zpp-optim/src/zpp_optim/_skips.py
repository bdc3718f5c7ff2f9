"""Telling the log about steps that changed nothing."""

import logging
from collections.abc import Callable

import torch.distributed as dist

from zpp_optim._measure import Measurement

_logger = logging.getLogger("zpp")
# Skipped steps in a row before an error is logged: more than any loss scale needs to come down.
_TOO_MANY = 100


class SkippedSteps:
    """Counts and logs skipped steps. `say` logs once for all ranks that skip a step together."""

    def __init__(self) -> None:
        self.in_a_row = 0
        self.say: Callable[[str], None] = warn

    def note(self, found: Measurement, scales: tuple[float, float] | None) -> None:
        """Call it after each step. `scales` are its loss scale and the next one's, if any."""
        self.in_a_row = 0 if found.is_usable else self.in_a_row + 1
        if found.is_usable:
            return
        if not found.has_gradients:
            self.say("zpp skipped a step that had no gradients; call backward before each step")
        elif scales is None:
            self.say("zpp skipped a step because a gradient was not finite")
        else:
            self.say(
                f"zpp skipped a step because a gradient was not finite at loss scale "
                f"{scales[0]:g}; the next one uses {scales[1]:g}"
            )
        if self.in_a_row % _TOO_MANY == 0:  # On every rank, since rank 0 may train another model.
            _logger.error(
                "zpp has skipped the last %d steps, so the model no longer trains; look for a NaN "
                "or inf in the data and the loss, or resume with a lower learning rate",
                self.in_a_row,
            )


def warn(message: str) -> None:
    """Log a warning on rank 0 only."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
        _logger.warning(message)
