"""`zpp plan`."""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from zpp_train._base.choices import check_formats
from zpp_train._cli.figures import bits_text, nodes_text
from zpp_train._cli.launch import UsageError, given_topology
from zpp_train._cli.plan.costs import Cost, Job, hsdp, operations, zero3, zpp
from zpp_train._cli.plan.workload import Workload
from zpp_train._frontends.ds_config import keys, reader, settings

_OWN: dict[str, dict[str, Any]] = {
    "zpp, node": {},
    "zpp, world": {"layout": "world"},
    "zpp, world without hpZ": {"layout": "world", "hpz": False},
}
_STAGE_2 = "zpp, node in stage 2"
_WHOLE = {_STAGE_2: {"stage": 2}}
# The share of a device's memory that a plan may fill. The rest is left for activations, or where
# those are counted, for the driver and the allocator.
USABLE_SHARE, _USABLE_WITH_ACTIVATIONS = 0.8, 0.9
_TFLOPS = 300
_FORMATS = ("frozen", "frozen_embeddings")
_NEEDS = {"lora_rank": "lora", "frozen": "lora", "frozen_embeddings": "frozen"}
_NEED_A_MODEL = ("local_steps", "delay_ms", "lora", "context", "activation_checkpointing")
_LOCAL_STEPS = (8, 16, 32, 64, 128, 256, 512)
# The link counts as hidden if a step takes at most `_HIDDEN` times its compute. Local steps, which
# cost some loss, are recommended from a speed-up of `_WORTHWHILE`.
_HIDDEN, _WORTHWHILE = 1.1, 1.5
# A simpler choice is named if its step takes at most so many times as long.
_AS_FAST = 1.05
# An estimate from --tflops leaves out the host's work, which can hide a gain of fewer seconds.
_LEAST_ESTIMATED_GAIN = 0.1


def start(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    try:
        print("\n".join(_report(arguments)))
    except ValueError as error:
        raise UsageError(error) from None
    return 0


def _report(arguments: argparse.Namespace) -> Iterator[str]:
    _check(arguments)
    topology, own = given_topology(arguments), _WHOLE | _OWN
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
    costs = {name: zpp(job, each) for name, each in own.items()}
    if has_local_row := arguments.local_steps or topology.nodes > 1:
        count, local = _local_steps(job, arguments.local_steps)
        costs[f"zpp, {count} local steps"] = local
    limit = (_USABLE_WITH_ACTIVATIONS if moments else USABLE_SHARE) * arguments.memory_gb * 1e9
    peers = ({} if topology.unequal else {"HSDP": hsdp(job)}) | {"ZeRO-3": zero3(job)}
    yield from _table(costs | peers, limit, model.trained_parameters)
    yield ""
    yield from workload.notes
    yield from _what_is_counted(job, workload, costs["zpp, node"])
    if topology.unequal:
        yield "They are of the fullest rank and the busiest node. HSDP needs equal nodes."
    synchronous = {name: costs[name] for name in _OWN}
    if moments and not checkpoints and costs["zpp, node"].memory_bytes > limit:
        yield from _with_checkpoints(job, workload, synchronous, limit, formats)
    else:
        yield _recommendation(job, synchronous, limit, formats)
    fitting = [cost.seconds for cost in synchronous.values() if cost.memory_bytes <= limit]
    if not fitting:
        return
    as_good = {
        name
        for name, cost in (costs | peers).items()
        if cost.memory_bytes <= limit and cost.seconds <= _AS_FAST * min(fitting)
    }
    if "HSDP" in as_good:
        yield "FSDP2's HSDP fits too and is about as fast, so this job may not need zpp."
    elif _STAGE_2 in as_good:
        yield "Stage 2 fits too and is about as fast. It has fewer rules, so prefer stage=2."
    if not has_local_row:
        return
    speed_up, gain = min(fitting) / local.seconds, min(fitting) - local.seconds
    if speed_up >= _WORTHWHILE and (arguments.compute_seconds or gain >= _LEAST_ESTIMATED_GAIN):
        yield _local_recommendation(job, {"local_steps": count} | formats, local, speed_up, limit)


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
            f"In node, that is {_size(node.state_bytes)} of weights and the optimizer's state, "
            f"{_size(units)} of gathered units and their buffers, and "
            f"{_size(node.peak.total_bytes - units)} of activations, logits and decoded weights."
        )
    if workload.lora_rank:
        yield "Bits are for each trained parameter. HSDP and ZeRO-3 keep frozen weights dense."


def _with_checkpoints(
    job: Job, workload: Workload, costs: dict[str, Cost], limit: float, formats: dict[str, str]
) -> Iterator[str]:
    """The advice when `node` does not fit in memory without activation checkpointing."""
    moments = workload.trace(checkpoints=True)
    if not moments or any(cost.memory_bytes <= limit for cost in costs.values()):
        yield _recommendation(job, costs, limit, formats)
    if moments:
        before, after = (sum(operations(job.model, checkpoints=each)) for each in (False, True))
        seconds = job.compute_seconds * after / before
        job = replace(job, compute_seconds=seconds, checkpoints=True, moments=moments)
        whole, costs = ({name: zpp(job, e) for name, e in rows.items()} for rows in (_WHOLE, _OWN))
        yield "\nWith --activation-checkpointing:"
        yield from _table(whole | costs, limit, job.model.trained_parameters)
        yield _recommendation(job, costs, limit, formats)


def _explained(
    file: reader.DsConfig, understood: dict[str, Any], batch: settings.Batch
) -> Iterator[str]:
    yield f"{file.name}, on {batch.ranks} rank(s):"
    width = min(60, max(map(len, file.notes), default=0))
    for key, note in file.notes.items():
        yield f"  {key:<{width}}  {note}"
    yield from (f"Note: {remark}" for remark in settings.remarks(file, batch.ranks))
    yield f"That is {_as_code(understood)},"
    yield (
        f"with steps of {batch.samples} sample(s): {batch.accumulation_steps} micro-batch(es) of "
        f"{batch.micro_batch} on each rank.\n"
    )


def _table(costs: dict[str, Cost], limit: float, parameters: int) -> Iterator[str]:
    row = "{:<24}{:>15}{:>6}{:>19}{:>16}{:>11}".format
    yield row("", "memory a rank", "fits", "a step, per node", "bits/parameter", "step (s)")
    for name, cost in costs.items():
        fits = "yes" if cost.memory_bytes <= limit else "no"
        sizes = _size(cost.memory_bytes), fits, _size(cost.sent_bytes)
        yield row(name, *sizes, bits_text(cost.sent_bytes, parameters), f"{cost.seconds:,.3f}")


def _recommendation(job: Job, costs: dict[str, Cost], limit: float, formats: dict[str, str]) -> str:
    start = f"Recommended{', with activation checkpointing' * job.checkpoints}:"
    if fitting := [name for name, cost in costs.items() if cost.memory_bytes <= limit]:
        best = min(fitting, key=lambda name: costs[name].seconds)
        code = _config_of(job, _OWN[best] | formats)
        return f"{start} {code}, the fastest that fits of zpp's with default formats."
    is_frozen = job.model.trained_parameters < job.model.parameters
    offload = {"offload_optimizer": True} | ({"offload_parameters": True} if is_frozen else {})
    tried = ((zpp(job, own | offload | formats), own | offload | formats) for own in _OWN.values())
    if offloaded := [each for each in tried if each[0].memory_bytes <= limit]:
        cost, chosen = min(offloaded, key=lambda each: each[0].seconds)
        return (
            f"{start} more nodes, or {_config_of(job, chosen)}, which leaves "
            f"{_size(cost.memory_bytes)} on each device, and takes {cost.seconds:,.3f} s a step "
            f"plus the time of the offload."
        )
    if min(cost.peak.total_bytes for cost in costs.values()) > limit and job.moments:
        return "Nothing fits, on any number of nodes. Try fewer --tokens."
    if is_frozen:
        return "Nothing fits. Add nodes, or try fewer --tokens or a narrower --frozen."
    return "Nothing fits. Add nodes, or train adapters, with --lora --frozen int8."


def _local_recommendation(
    job: Job, chosen: dict[str, Any], cost: Cost, speed_up: float, limit: float
) -> str:
    gain = f"{speed_up:.1f} times as fast"
    if cost.memory_bytes > limit:
        chosen["offload_optimizer"] = True
        if zpp(job, chosen).memory_bytes > limit:
            return f"Local steps would be {gain}, but do not fit: each node holds all of the state."
        gain += ", less the time of the offload"
    return (
        f"This link calls for local steps: {_config_of(job, chosen)} is {gain}.\n"
        f"They change the algorithm, and cost some loss, so compare a short run first."
    )


def _config_of(job: Job, chosen: dict[str, Any]) -> str:
    precision = {} if job.precision == "bf16" else {"precision": job.precision}
    return _as_code(chosen | precision | {"accumulation_steps": job.micro_batches})


def _as_code(arguments: dict[str, Any]) -> str:
    return f"Config({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _size(count: float) -> str:
    power = min(4, int(math.log(max(count, 1), 1000)))
    number = count / 1000**power
    return f"{number:,.{2 if number < 10 else 1}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
