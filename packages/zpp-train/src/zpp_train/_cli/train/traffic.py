"""The bytes that `zpp train` has sent between nodes, beside those of plain ZeRO-3."""

from zpp_core import Topology, predict_zero3_traffic
from zpp_train import Config
from zpp_train._base.config import DTYPES
from zpp_train._cli.figures import bits_text


def traffic_report(
    step_bytes: list[int],
    agreeing_bytes: int,
    config: Config,
    topology: Topology,
    parameters: int,
    trained: int,
) -> str:
    """With local steps the bytes vary, so their mean is shown. Otherwise the last step's are."""
    gathered, reduced = (
        predict_zero3_traffic(
            count,
            topology,
            bits=8 * DTYPES[config.precision].itemsize,
            micro_batches=config.accumulation_steps or 1,
        )
        for count in (parameters, trained)
    )
    counted = step_bytes if config.local_steps else step_bytes[-1:]
    named = {
        "zpp (counted)": round(sum(counted) / len(counted)),
        "plain ZeRO-3 (predicted)": reduced.gradient_bytes + gathered.weight_bytes,
    }
    where = "node 0" if topology.unequal else "each node"
    if config.coordinator:
        where, named = "this node", dict([next(iter(named.items()))])
    lines = [f"Cross-node bytes a step, leaving {where}:"] + [
        f"  {name:<25}{count:>14,} bytes {bits_text(count, trained):>8} bits per trained parameter"
        for name, count in named.items()
    ]
    if config.local_steps:
        lines.append(
            f"zpp's are the mean of {len(counted):,} step(s). Agreeing on one model at the end "
            f"sent {agreeing_bytes:,} bytes more."
        )
    return "\n".join(lines)
