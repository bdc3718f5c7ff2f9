"""What a node's log says of each new group."""

import logging

from zpp_train._elastic.roster import Roster

_logger = logging.getLogger("zpp.nodes")


def tell_of_group(before: Roster | None, now: Roster, own: int, received_bytes: int) -> None:
    """Log how the group has changed. `own` is this node's index in `now`."""
    node, lead, names = now.nodes[own], now.lead, [each.name for each in now.nodes]
    earlier = [] if before is None else [each.name for each in before.nodes]
    if lost := [name for name in earlier if name not in names]:
        _logger.warning("step %d: going on without %s", lead.steps, ", ".join(lost))
    if received_bytes:
        _logger.log(
            logging.INFO if before is None else logging.WARNING,
            "step %d: this node was at step %d, and has taken %s bytes of weights from %s",
            *(lead.steps, node.steps, f"{received_bytes:,}", lead.name),
        )
    if names == earlier:
        return
    sizes = ", ".join(f"{each.name} ({len(each.ports)} rank(s))" for each in now.nodes)
    _logger.info("step %d: this is %s, and the job's nodes are %s", lead.steps, node.name, sizes)
    for other in (each for each in now.nodes if each is not node and each.name not in earlier):
        if node.first_norm and node.first_norm == other.first_norm:
            _logger.warning(
                "%s had the same gradient in its first step as this node, so both seem to read the "
                "same data. Every node's first rank is rank 0; give each node its own data or seed",
                other.name,
            )
        if other.samples is None and node.samples is not None:
            _logger.warning(
                "%s has not called set_batch_size(), so all nodes count by their ranks", other.name
            )
