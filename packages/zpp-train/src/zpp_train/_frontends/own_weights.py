"""With local steps: a script that seems about to evaluate or save one node's own weights."""

import logging

from zpp_train._runtime.interface import Prepared

_logger = logging.getLogger("zpp")


class OwnWeightsWarning:
    """Warns instead of synchronizing, which needs all ranks while one rank may evaluate alone."""

    def __init__(self, prepared: Prepared) -> None:
        self._outer, topology = prepared.outer, prepared.groups.topology
        self._is_due = topology.nodes > 1 and topology.rank == 0

    def give(self, what: str) -> None:
        """Warn at most once, and only while the nodes' weights differ."""
        if self._is_due and self._outer is not None and not self._outer.is_agreed:
            self._is_due = False
            _logger.warning(
                "with local steps, %s only this node's weights; for those of the whole job, first "
                "call optimizer.synchronize() on all ranks",
                what,
            )
