"""What `prepare` tells the log: its choices at INFO, and settings with no effect as warnings."""

import logging
from collections import Counter
from collections.abc import Iterator

from torch.optim import Optimizer

from zpp_optim._combined import members_of
from zpp_train._job.groups import ModelGroups
from zpp_train._layouts.layout import Layout
from zpp_train._parameters.plan import Plan
from zpp_train._runtime.kernels import frozen_formats

_logger = logging.getLogger("zpp")


def report(plan: Plan, layout: Layout, groups: ModelGroups, optimizer: Optimizer) -> None:
    for choice in _choices(plan, layout, groups):
        _logger.info("%s", choice)
    for setting in _idle_settings(plan, groups):
        _logger.warning("%s", setting)
    for member in members_of(optimizer):
        if callable(getattr(member, "eval", None)):  # as schedule-free optimizers have
            _logger.warning(
                "%s.eval() cannot change the weights of a prepared model, so an evaluation sees "
                "those of training, and not the optimizer's average",
                type(member).__name__,
            )


def _choices(plan: Plan, layout: Layout, groups: ModelGroups) -> Iterator[str]:
    config, topology = plan.config, groups.topology
    sizes = "+".join(map(str, topology.unequal)) or topology.ranks_per_node
    yield (
        f"stage {config.stage} in {config.precision}, on {topology.nodes} node(s) of "
        f"{sizes} {groups.device.type} rank(s)"
    )
    yield f"layout: {layout.description}"
    if config.layout == "world" and config.stage < 3:
        yield "Config.layout='world' runs as 'node' below stage 3, where nothing is gathered"
    kinds = Counter(type(unit).__name__.removeprefix("FSDP") for unit in plan.units[:-1])
    units = ", ".join([*(f"{n} × {kind}" for kind, n in kinds.items()), "the model itself"])
    yield f"units: {units}{'' if config.stage == 3 else '; their parameters stay whole'}"
    buckets = layout.partition.buckets
    largest = max(sum(chunk.size for chunk in bucket.chunks) for bucket in buckets)
    yield (
        f"buckets: {len(buckets)} of at most {largest:,} elements, "
        f"{sum(bucket.exact for bucket in buckets)} of them for small tensors, which stay exact"
    )
    if formats := Counter(frozen_formats(plan)):
        yield f"frozen: {', '.join(f'{n} layer(s) as {name}' for name, n in formats.items())}"


def _idle_settings(plan: Plan, groups: ModelGroups) -> Iterator[str]:
    config, is_cpu = plan.config, groups.device.type == "cpu"
    if config.frozen and not frozen_formats(plan):
        yield "Config.frozen has no effect yet: no large linear or embedding is frozen"
    if config.stage < 3 and not isinstance(config.hpz, bool):
        yield "Config.hpz has no effect below stage 3, where every rank holds all weights"
    if config.local_steps and config.overlap:
        yield "Config.overlap=True adds nothing to local steps, whose messages overlap by default"
    elif config.stage < 3 and config.overlap:
        yield "Config.overlap=True adds nothing below stage 3, where step() waits for the weights"
    if is_cpu and config.precision == "tf32":
        yield "Config.precision is 'tf32', which is plain fp32 on CPUs"
    if is_cpu and config.offload_optimizer:
        yield "offload has no effect on CPUs, where all is in host memory"
