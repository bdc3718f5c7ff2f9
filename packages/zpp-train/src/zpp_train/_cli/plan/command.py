"""`zpp plan`."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from zpp_train._base.choices import check_formats
from zpp_train._cli.figures import bits_text, config_text, nodes_text, size_text
from zpp_train._cli.launch import UsageError, given_topology
from zpp_train._cli.plan.advice import LAYOUTS, OWN_ROWS, Advice
from zpp_train._cli.plan.costs import Cost, Job, hsdp, operations, zero3, zpp
from zpp_train._cli.plan.workload import Workload
from zpp_train._frontends.ds_config import keys, reader, settings

# The share of a device's memory that a plan may fill. The rest is left for activations, or where
# those are counted, for the driver and the allocator.
USABLE_SHARE, _USABLE_WITH_ACTIVATIONS = 0.8, 0.9
_TFLOPS = 300
_FORMATS = ("frozen", "frozen_embeddings")
_NEEDS = {"lora_rank": "lora", "frozen": "lora", "frozen_embeddings": "frozen"}
_NEED_A_MODEL = ("local_steps", "delay_ms", "lora", "context", "activation_checkpointing")
_LOCAL_STEPS = (8, 16, 32, 64, 128, 256, 512)
# The link counts as hidden if a step takes at most so many times its compute.
_HIDDEN = 1.1


def start(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    try:
        print("\n".join(_report(arguments)))
    except ValueError as error:
        raise UsageError(error) from None
    return 0


def _report(arguments: argparse.Namespace) -> Iterator[str]:
    _check(arguments)
    topology, own = given_topology(arguments), dict(OWN_ROWS)
    formats = {key: getattr(arguments, key) for key in _FORMATS if getattr(arguments, key)}
    micro_batches, precision = arguments.micro_batches, arguments.precision
    if arguments.config is not None:
        file = reader.read(arguments.config)
        if micro_batches is not None:
            file = settings.filled(file, {keys.ACCUMULATION: ("--micro-batches", micro_batches)})
        if precision is not None:
            key = f"{precision}.enabled"
            given = {key: ("--precision", True)} if key in file.auto else {}
            file = settings.filled(file, given)
        batch = settings.batch_of(file, topology.world_size)
        own["this config"] = understood = settings.config_arguments(file, topology.world_size)
        check_formats(understood)
        for key, value in ({"precision": precision} | formats).items():
            if value not in (None, found := understood.get(key)):
                raise ValueError(f"{_flag(key)} is {value}, but {file.name} has {found or 'none'}")
        if arguments.lora:
            formats = {key: understood[key] for key in _FORMATS if understood.get(key)}
        micro_batches, precision = batch.accumulation_steps, understood["precision"]
        yield from _explained(file, understood, batch)
    if arguments.model is None and arguments.parameters is None:
        return
    micro_batches, precision = micro_batches or 1, precision or "bf16"
    workload = Workload(arguments, formats | {"precision": precision})
    if arguments.compute_seconds and arguments.tokens and workload.windows is None:
        raise ValueError("--compute-seconds replaces --tokens; give one or the other")
    model, tokens, tflops = workload.model, workload.tokens, arguments.tflops or _TFLOPS
    checkpoints = arguments.activation_checkpointing
    per_token = sum(operations(model, checkpoints=checkpoints))
    seconds = arguments.compute_seconds or per_token * tokens * micro_batches / (tflops * 1e12)
    link = arguments.link_mbit, arguments.backend, (arguments.delay_ms or 0) / 1000
    moments = workload.trace(checkpoints=checkpoints)
    job = Job(model, topology, precision, micro_batches, seconds, *link, checkpoints, moments)
    delay = f" and {arguments.delay_ms:g} ms each way" if arguments.delay_ms else ""
    origin = (
        "as given" if arguments.compute_seconds else f"for {tokens} tokens at {tflops:g} TFLOP/s"
    )
    yield (
        f"{model.parameters:,} parameters in {precision}; {nodes_text(topology)} "
        f"rank(s) with {arguments.memory_gb:g} GB each; "
        f"{arguments.link_mbit:g} Mbit/s{delay}, {arguments.backend}"
    )
    if workload.lora_rank:
        stored = formats.get("frozen", precision)
        if "frozen_embeddings" in formats:
            stored += f", with embeddings in {formats['frozen_embeddings']}"
        yield (
            f"{model.trained_parameters:,} are trained, in adapters of rank {workload.lora_rank}; "
            f"the rest are frozen in {stored}"
        )
    yield f"{micro_batches} micro-batch(es) a step, {seconds:.3g} s of compute ({origin})\n"
    size = own.get("this config", {}).get("ranks_per_node")
    if size is not None and {size} != set(topology.sizes):
        del own["this config"]
        yield f"The config shards in groups of {size}, not in nodes, so it has no row.\n"
    limit = (_USABLE_WITH_ACTIVATIONS if moments else USABLE_SHARE) * arguments.memory_gb * 1e9
    advice = Advice(job, limit, formats, is_compute_measured=bool(arguments.compute_seconds))
    rows, local_steps = _rows(job, own, arguments.local_steps)
    yield from _table(rows, limit, model.trained_parameters)
    yield ""
    yield from workload.notes
    yield from _what_is_counted(job, workload, rows["zpp, node"])
    if topology.unequal:
        yield "They are of the fullest rank and the busiest node. HSDP needs equal nodes."
    needs_room = moments and not checkpoints and rows["zpp, node"].memory_bytes > limit
    if needs_room and (moments := workload.trace(checkpoints=True)):
        if any(rows[name].memory_bytes <= limit for name in LAYOUTS):
            yield from advice.lines(rows, local_steps)
        seconds *= sum(operations(model, checkpoints=True)) / per_token
        job = replace(job, compute_seconds=seconds, checkpoints=True, moments=moments)
        advice = replace(advice, job=job)
        rows, local_steps = _rows(job, own, arguments.local_steps)
        yield "\nWith --activation-checkpointing:"
        yield from _table(rows, limit, model.trained_parameters)
    yield from advice.lines(rows, local_steps)


def _rows(
    job: Job, own: dict[str, dict[str, Any]], local_steps: int | None
) -> tuple[dict[str, Cost], int | None]:
    """The costs in the table, and the length of a round if one row has local steps."""
    rows = {name: zpp(job, each) for name, each in own.items()}
    if local_steps or job.topology.nodes > 1:
        local_steps, cost = _local_steps(job, local_steps)
        rows[f"zpp, {local_steps} local steps"] = cost
    if not job.topology.unequal:
        rows["HSDP"] = hsdp(job)
    return rows | {"ZeRO-3": zero3(job)}, local_steps


def _local_steps(job: Job, given: int | None) -> tuple[int, Cost]:
    """The round's length and cost: `given`, or else the shortest that hides the link.

    Longer rounds cost more loss. If none hides the link, it is the longest.
    """
    for count in (given,) if given else _LOCAL_STEPS:
        if (cost := zpp(job, {"local_steps": count})).seconds <= _HIDDEN * job.compute_seconds:
            break
    return count, cost


def _check(arguments: argparse.Namespace) -> None:
    """Refuse options that would have no effect."""
    if arguments.compute_seconds and arguments.tflops:
        raise ValueError("--compute-seconds replaces --tflops; give one or the other")
    for name, needed in _NEEDS.items():
        if getattr(arguments, name) and not getattr(arguments, needed):
            raise ValueError(f"{_flag(name)} needs {_flag(needed)}")
    if arguments.model is None and arguments.parameters is None:
        if arguments.config is None:
            raise ValueError("give --parameters, --model or --config")
        for name in _NEED_A_MODEL:
            if getattr(arguments, name):
                raise ValueError(f"{_flag(name)} needs --parameters or --model")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _what_is_counted(job: Job, workload: Workload, node: Cost) -> Iterator[str]:
    if job.moments is None or workload.windows is None:
        yield "All are predictions. Memory is without activations; to fit, it leaves them a fifth."
    else:
        (count, length), units = workload.windows, node.peak.unit_bytes
        yield (
            f"All are predictions. Memory is the peak for {count} window(s) of {length:,} tokens, "
            f"{'with' if job.checkpoints else 'without'} activation checkpointing; to fit, it "
            f"leaves a tenth free."
        )
        yield (
            f"In node, that is {size_text(node.state_bytes)} of weights and the optimizer's state, "
            f"{size_text(units)} of gathered units and their buffers, and "
            f"{size_text(node.peak.total_bytes - units)} of activations, logits and decoded "
            f"weights."
        )
    if workload.lora_rank:
        yield "Bits are for each trained parameter. HSDP and ZeRO-3 keep frozen weights dense."


def _explained(
    file: reader.DsConfig, understood: dict[str, Any], batch: settings.Batch
) -> Iterator[str]:
    yield f"{file.name}, on {batch.ranks} rank(s):"
    width = min(60, max(map(len, file.notes), default=0))
    for key, note in file.notes.items():
        yield f"  {key:<{width}}  {note}"
    yield from (f"Note: {remark}" for remark in settings.remarks(file, batch.ranks))
    yield f"That is {config_text(understood)},"
    yield (
        f"with steps of {batch.samples} sample(s): {batch.accumulation_steps} micro-batch(es) of "
        f"{batch.micro_batch} on each rank.\n"
    )


def _table(costs: dict[str, Cost], limit: float, parameters: int) -> Iterator[str]:
    row = "{:<24}{:>15}{:>6}{:>19}{:>16}{:>11}".format
    yield row("", "memory a rank", "fits", "a step, per node", "bits/parameter", "step (s)")
    for name, cost in costs.items():
        fits = "yes" if cost.memory_bytes <= limit else "no"
        sizes = size_text(cost.memory_bytes), fits, size_text(cost.sent_bytes)
        yield row(name, *sizes, bits_text(cost.sent_bytes, parameters), f"{cost.seconds:,.3f}")
