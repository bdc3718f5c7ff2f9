"""The steps of `zpp train`, and what happens between them."""

import math
import sys
import time

import torch
import torch.distributed as dist
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from zpp_train._cli.train.held_out import Watch
from zpp_train._cli.train.job import Job
from zpp_train._cli.train.log import Log
from zpp_train._cli.train.progress import Progress
from zpp_train._job.failures import waiting_for


class Loop:
    """The ranks *meet* to decide whether to save or stop: after every step, or with local steps
    only after a round, the last step and one that is to be saved.

    Attributes:
        done: the job's steps, which SIGTERM leaves short.
        sent: the bytes of each step that this run has taken.
    """

    def __init__(
        self, job: Job, watch: Watch, log: Log, progress: Progress | None, done: int
    ) -> None:
        self._job, self._watch, self._log, self._progress = job, watch, log, progress
        self.done, self.sent = done, list[int]()
        self._sums = dict.fromkeys(("tokens", "seconds", "sent", "waited"), 0.0)

    def run(self) -> None:
        job, stops = self._job, False
        bar = tqdm(
            initial=self.done,
            total=job.arguments.steps,
            bar_format="{n}/{total} |{bar}| {remaining}{postfix}",
            disable=job.topology.rank != 0,
            mininterval=0.2 if sys.stderr.isatty() else 5,
        )
        job.task.model.train()
        with logging_redirect_tqdm(), bar:
            while self.done < job.arguments.steps and not stops:
                meets = self._begin_step()
                bar.set_postfix_str(self._step(), refresh=False)
                bar.update(self.done - bar.n)
                stops = self._end_step(meets)

    def _begin_step(self) -> bool:
        """Count a new step, and return whether the ranks meet after it."""
        self.done += 1
        arguments, progress = self._job.arguments, self._progress
        meets = self.done % (arguments.local_steps or 1) == 0 or self.done == arguments.steps
        meets |= bool(progress and progress.may_save(self.done))
        if progress and meets:
            progress.begin_step()
        return meets

    def _step(self) -> str:
        """Returns its figures for the terminal."""
        job, optimizer, started = self._job, self._job.optimizer, time.perf_counter()
        job.batches.begin_step()
        drawn, total = job.batches.draw(job.task.corpus), torch.zeros((), device=job.device)
        for batch, factor in drawn.micro_batches:
            loss = job.task.loss(batch.to(job.device))
            # The last factor is 1, or NaN if the loss is infinite. The step is then skipped, even
            # if that loss has finite gradients.
            optimizer.backward(loss * factor * (1 + 0 * loss.detach()))
            total += loss.detach() * batch.counted
        rate = optimizer.param_groups[0]["lr"]
        self._watch.step(self.done)
        self.done = max(self.done, optimizer.steps)  # A node that joins a job skips to its step.
        own = total.item(), sum(batch.counted for batch, _ in drawn.micro_batches)
        if job.arguments.balance:
            job.batches.end_step(optimizer)  # `total.item()` has waited for the device.
        mean, norm = self._mean_in_node(*own), optimizer.grad_norm
        norm = math.nan if norm is None else norm
        seconds = time.perf_counter() - started
        figures = {"loss": mean, "norm": norm, "tokens_per_second": drawn.tokens / seconds}
        self._log.note(self.done, **figures, lr=rate)
        sent, waited = self._note_traffic()
        self.sent.append(sent)
        sums = self._sums
        for name, value in zip(sums, (drawn.tokens, seconds, sent, waited), strict=True):
            sums[name] += value
        return (
            f"loss {mean:.3f}, norm {norm:.2f}, {sums['tokens'] / sums['seconds']:,.0f} tokens/s, "
            f"{tqdm.format_sizeof(sums['sent'] / len(self.sent), 'B')}/step, "
            f"waits {sums['waited'] / sums['seconds']:.0%}"
        )

    def _end_step(self, meets: bool) -> bool:
        """Whether to stop for a signal."""
        job, progress, done = self._job, self._progress, self.done
        arguments, saves, stops = job.arguments, False, False
        is_last = done >= arguments.steps  # The caller evaluates and saves the last step.
        ends_round = done % (arguments.local_steps or 1) == 0
        if arguments.balance and ends_round and not is_last and job.batches.balance():
            job.batches.weigh(job.optimizer)
            job.show(f"After step {done}, the nodes have {job.batches.option}")
        if meets:
            is_applied = self._watch.review(done)
            if progress:
                saves, stops = progress.end_step(done, is_applied=is_applied)
        evaluates = arguments.eval_every and done % arguments.eval_every == 0 and not is_last
        if arguments.local_steps:
            # Both complete the crossings in flight. Do that now, so that their bytes count for this
            # step.
            if saves or evaluates:
                job.optimizer._prepared.pause()
                job.optimizer._prepared.settle()
            self.sent[-1], _ = self._note_traffic()
        if evaluates:
            with job.optimizer._prepared.at_anchor():
                self.evaluate(f"Held-out loss after step {done}")
        if progress and saves:
            self._watch.check(done)
            progress.save(done, self._log.text(), may_lag=not stops)
        if not is_last:
            self._log.flush()
        return stops

    def evaluate(self, label: str) -> None:
        """The nodes must have the same weights."""
        loss = self._watch.check(self.done, whole=True)
        self._log.note(self.done, held_out_loss=loss)
        self._job.show_loss(label, loss)
        if self._progress:
            self._progress.offer(self.done, loss)

    def _note_traffic(self) -> tuple[int, float]:
        traffic = self._job.optimizer.traffic
        waited = traffic.gradient_wait_seconds + traffic.weight_wait_seconds
        waited += traffic.control_wait_seconds
        self._log.note(self.done, bytes=traffic.total_bytes, wait_seconds=waited)
        return traffic.total_bytes, waited

    @waiting_for("the loss of this node's other ranks")
    def _mean_in_node(self, total: float, count: int) -> float:
        """The mean loss in this node.

        A mean over all nodes would queue behind the link's traffic.
        """
        sums = torch.tensor([total, count], dtype=torch.float64, device="cpu")
        dist.all_reduce(sums, group=self._job.optimizer._prepared.groups.node_host)
        return float(sums[0] / sums[1])
