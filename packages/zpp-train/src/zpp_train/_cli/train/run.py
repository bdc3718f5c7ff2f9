"""A run of `zpp train`, from its first line in the terminal to its export."""

import signal
import sys

import torch

from zpp_train._base.config import DTYPES
from zpp_train._base.torch_internals import local
from zpp_train._cli.figures import nodes_text
from zpp_train._cli.launch import UsageError
from zpp_train._cli.train.held_out import DivergedError, Watch, evaluate
from zpp_train._cli.train.job import Job
from zpp_train._cli.train.log import Log
from zpp_train._cli.train.loop import Loop
from zpp_train._cli.train.progress import Progress
from zpp_train._cli.train.traffic import traffic_report


def run(job: Job, log: Log, progress: Progress | None, first: int) -> int:
    """`first` steps are done. Returns the exit code."""
    arguments, task, optimizer = job.arguments, job.task, job.optimizer
    _announce(job)
    task.try_model(task.corpus.batch(task.corpus.held_out(1)).to(job.device))
    if progress and first:
        job.show(f"Resumed at step {first} from {progress.folder}")
    elif arguments.model is not None or arguments.eval_every:
        frozen = [p for p in task.model.parameters() if not p.requires_grad]
        if held := sum(local(p).nbytes for p in frozen):
            job.show(f"Frozen weights on rank 0: {held:,} bytes")
        before = evaluate(task, optimizer, job.batches.own_size, job.topology, job.device)
        job.show_loss("Held-out loss before training", before)
        log.note(0, held_out_loss=before)
    loop = Loop(job, Watch(job), log, progress, first)
    try:
        loop.run()
        if loop.done >= arguments.steps:
            last_bytes = optimizer.traffic.total_bytes
            optimizer.synchronize()
            agreeing_bytes = optimizer.traffic.total_bytes - last_bytes
            loop.evaluate("Held-out loss")
            if progress:
                progress.finish(log.text())
    except DivergedError as error:
        log.finish(task.token_name)
        kept = progress.what_is_kept() if progress else ""
        raise DivergedError(f"{error}. {kept}Try a lower --lr") from None
    except (ValueError, OSError) as error:  # A save has failed, on all ranks.
        raise UsageError(error) from None
    log.finish(task.token_name)
    if (done := loop.done) < arguments.steps:
        stopped = f"Stopped at step {done}, which is saved; the same command goes on from there"
        job.show(stopped)
        job.show_elsewhere(stopped)
        return 128 + signal.SIGTERM
    job.show_elsewhere(f"Finished step {done}; node 0 has the results")
    if loop.sent:
        counts = job.parameters, job.trained
        job.show(traffic_report(loop.sent, agreeing_bytes, job.config, job.topology, *counts))
    return _export(job, progress) if progress and job.topology.rank == 0 else 0


def _announce(job: Job) -> None:
    config, task = job.config, job.task
    share = "" if job.trained == job.parameters else f" ({job.trained:,} trained)"
    local_steps = f", {config.local_steps} local steps" if config.local_steps else ""
    local_steps += f", with the nodes at {config.coordinator}" if config.coordinator else ""
    job.show(
        f"Training {task.name} of {job.parameters:,} parameters{share} on {len(task.corpus):,} "
        f"{task.token_name}s of text: {nodes_text(job.topology)} rank(s), "
        f"{job.device.type}, {config.precision}, {config.layout} layout, "
        f"{job.arguments.optimizer}{local_steps}"
    )
    job.show_elsewhere(f"Joined the job as node {job.topology.node}; node 0 shows the progress")
    for note in task.corpus.notes:
        job.show(note)
    if len(set(job.batches.sizes)) > 1:
        job.show(f"The nodes have {job.batches.option}")


def _export(job: Job, progress: Progress) -> int:
    arguments, best = job.arguments, progress.best
    if copying := progress.what_is_sent():
        job.show(copying)
    try:
        kind = progress.export(torch.float32 if arguments.lora else DTYPES[job.config.precision])
    except (ValueError, OSError) as error:
        print(f"zpp train: error: {error}", file=sys.stderr, flush=True)
        return 2
    if best.steps not in (0, arguments.steps):
        job.show(
            f"The lowest held-out loss was {best.loss:.4f}, after step {best.steps}; "
            f"`zpp export {best.folder} FOLDER` gives that {kind}"
        )
    job.show(f"Saved the {kind} in {arguments.output}")
    return 0
