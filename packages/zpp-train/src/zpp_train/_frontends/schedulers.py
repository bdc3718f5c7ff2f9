"""torch's schedulers, where a front end decides when they step."""

from torch.optim import Optimizer


def silence_order_warning(optimizer: Optimizer) -> None:
    """Silence torch's warning that a scheduler stepped before `optimizer.step` had run.

    A `Combined` optimizer's own `step` never runs, and with local steps a schedule also advances
    over a step that overflowed.
    """
    vars(optimizer)["_opt_called"] = True
