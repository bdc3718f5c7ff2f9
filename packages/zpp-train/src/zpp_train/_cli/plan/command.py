"""`zpp plan`. It imports no torch."""

import argparse
import math
from collections.abc import Iterator, Sequence
from typing import Any

from zpp_train._base.choices import check_formats
from zpp_train._cli.figures import bits_text, nodes_text
from zpp_train._cli.launch import UsageError, given_topology
from zpp_train._cli.plan.costs import Cost, Job, hsdp, zero3, zpp
from zpp_train._cli.plan.shapes import Model, of_count, of_hugging_face
from zpp_train._frontends.ds_config import keys, reader, settings

_OWN: dict[str, dict[str, Any]] = {
    "zpp, node": {},
    "zpp, world": {"layout": "world"},
    "zpp, world without hpZ": {"layout": "world", "hpz": False},
}
_OFFLOADED = {"layout": "world", "hpz": False, "offload_optimizer": True}
# The rest is left for activations.
USABLE_SHARE = 0.8
_TOKENS, _TFLOPS = 4096, 300
_LOCAL_STEPS = (8, 16, 32, 64, 128, 256, 512)
# A step of so many times its compute hides the link; a speed-up of so many is worth some loss.
_HIDDEN, _WORTHWHILE = 1.1, 1.5


def start(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    try:
        print("\n".join(_report(arguments)))
    except ValueError as error:
        raise UsageError(error) from None
    return 0


def _report(arguments: argparse.Namespace) -> Iterator[str]:
    topology, own = given_topology(arguments), dict(_OWN)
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
        if precision not in (None, understood["precision"]):
            raise ValueError(
                f"--precision is {precision}, but {file.name} has {understood['precision']}"
            )
        micro_batches, precision = batch.accumulation_steps, understood["precision"]
        yield from _explained(file, understood, batch)
    if (model := _model(arguments)) is None:
        return
    micro_batches, precision = micro_batches or 1, precision or "bf16"
    tokens, tflops = arguments.tokens or _TOKENS, arguments.tflops or _TFLOPS
    estimate = 6 * model.active_parameters * tokens * micro_batches / (tflops * 1e12)
    seconds = arguments.compute_seconds or estimate
    link = arguments.link_mbit, arguments.backend, (arguments.delay_ms or 0) / 1000
    job = Job(model, topology, precision, micro_batches, seconds, *link)
    delay = f" and {arguments.delay_ms:g} ms each way" if arguments.delay_ms else ""
    origin = (
        "as given" if arguments.compute_seconds else f"for {tokens} tokens at {tflops:g} TFLOP/s"
    )
    yield (
        f"{model.parameters:,} parameters in {precision}; {nodes_text(topology)} "
        f"rank(s) with {arguments.memory_gb:g} GB each; "
        f"{arguments.link_mbit:g} Mbit/s{delay}, {arguments.backend}"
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
    limit = USABLE_SHARE * arguments.memory_gb * 1e9
    peers = ({} if topology.unequal else {"HSDP": hsdp(job)}) | {"ZeRO-3": zero3(job)}
    yield from _table(costs | peers, limit, model.parameters)
    yield "\nAll are predictions. Memory is without activations; to fit, it leaves them a fifth."
    if topology.unequal:
        yield "They are of the fullest rank and the busiest node. HSDP needs equal nodes."
    synchronous = {name: costs[name] for name in _OWN}
    yield _recommendation(job, synchronous, limit)
    fitting = [cost.seconds for cost in synchronous.values() if cost.memory_bytes <= limit]
    if has_local_row and fitting and min(fitting) >= _WORTHWHILE * local.seconds:
        yield _local_recommendation(job, count, local, min(fitting) / local.seconds, limit)


def _local_steps(job: Job, given: int | None) -> tuple[int, Cost]:
    """Longer rounds cost more loss, so by default the shortest that hides the link, if any does."""
    for count in (given,) if given else _LOCAL_STEPS:
        if (cost := zpp(job, {"local_steps": count})).seconds <= _HIDDEN * job.compute_seconds:
            break
    return count, cost


def _model(arguments: argparse.Namespace) -> Model | None:
    if arguments.compute_seconds and (arguments.tokens or arguments.tflops):
        raise ValueError("--compute-seconds replaces --tokens and --tflops; give one or the others")
    if arguments.model is not None:
        return of_hugging_face(arguments.model)
    if arguments.parameters is not None:
        return of_count(arguments.parameters)
    if arguments.config is None:
        raise ValueError("give --parameters, --model or --config")
    if arguments.local_steps or arguments.delay_ms:
        raise ValueError("--local-steps and --delay-ms need --parameters or --model")
    return None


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


def _recommendation(job: Job, costs: dict[str, Cost], limit: float) -> str:
    if fitting := [name for name, cost in costs.items() if cost.memory_bytes <= limit]:
        best = min(fitting, key=lambda name: costs[name].seconds)
        code = _config_of(job, _OWN[best])
        return f"Recommended: {code}, the fastest that fits of zpp's with default formats."
    offloaded = zpp(job, _OFFLOADED)
    if offloaded.memory_bytes <= limit:
        return (
            f"Recommended: more nodes, or {_as_code(_OFFLOADED)}, which leaves "
            f"{_size(offloaded.memory_bytes)} on each device."
        )
    return "Nothing fits. Add nodes, or train LoRA adapters over frozen int8 weights."


def _local_recommendation(job: Job, count: int, cost: Cost, speed_up: float, limit: float) -> str:
    chosen: dict[str, Any] = {"local_steps": count}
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
    return f"{count / 1000**power:,.1f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
