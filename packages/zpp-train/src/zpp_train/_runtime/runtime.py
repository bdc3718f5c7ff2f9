"""One optimizer step, from backward to the new weights, in any stage and layout."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.profiler import record_function

from zpp_optim._interruptions import Damage, Interruptions, Refusal
from zpp_train._base.torch_internals import local
from zpp_train._elastic.exchange import ElasticExchange
from zpp_train._guards.drift import check_drift
from zpp_train._guards.edits import changed_after_prepare
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import ModelGroups
from zpp_train._layouts.layout import Layout
from zpp_train._loading.meta_parameters import Coded, install_meta_parameters, settle_frozen_layers
from zpp_train._loading.shards import Share
from zpp_train._parameters.parameters import Parameters
from zpp_train._parameters.plan import Plan
from zpp_train._parameters.votes import Kind
from zpp_train._runtime.accumulation import CLIPPED, Accumulation, Phase
from zpp_train._runtime.catalog import Entry, catalog
from zpp_train._runtime.interface import STEP_COUNT
from zpp_train._runtime.masters import Masters
from zpp_train._runtime.membership import frozen_facts


class Runtime:
    """The optimizer's `zpp_optim.Transport`, and the `Prepared` that everything else sees."""

    def __init__(
        self,
        plan: Plan,
        groups: ModelGroups,
        layout: Layout,
        parameters: Parameters,
        interruptions: Interruptions,
    ) -> None:
        self.interruptions = interruptions
        self.plan, self.groups, self.layout, self.parameters = plan, groups, layout, parameters
        self.model, self.config, self.dtype = plan.model, plan.config, plan.dtype
        self.has_own_copy, self.edits = layout.has_own_copy, parameters.edits
        self.together, self.outer = layout.together, layout.outer
        if self.outer is not None:
            self.outer.restart()
        self.changed_frozen: set[Tensor] = set()
        self.accumulation = Accumulation(plan, parameters, interruptions)
        self._exchange, self._masters = layout.exchange, Masters(plan, layout)
        self._may_stream = layout.partition.topology.nodes > 1 and plan.config.overlap is not False
        held = self._masters.held
        self.masters = [
            held[0].new_empty(0) if at is None else held[at] for at in plan.master_indices
        ]
        self.elastic = self.outer if isinstance(self.outer, ElasticExchange) else None
        self._note_frozen()

    @property
    def share(self) -> Share:
        return self.parameters.share

    @property
    def backwards(self) -> int:
        return self.accumulation.own

    def backward(self, loss: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
        self._refuse_if_open()
        self.accumulation.backward(loss, gradient, retain_graph)

    def begin_last_backward(self) -> None:
        self.accumulation.follow_reset()
        self.accumulation.begin_last_backward()

    def has_gradients(self) -> bool:
        return bool(self.backwards) or self.parameters.has_gradients()

    def add_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        self.parameters.add_gradient(parameter, gradient)

    def has_plain_gradients(self) -> bool:
        return self.accumulation.has_plain_gradients()

    @waiting_for("the other ranks' gradients")
    @record_function("zpp::exchange_gradients")
    def reduce(self) -> list[Tensor | None]:
        self._refuse_if_open()
        with _refusing(Damage.NONE):
            self.parameters.check_gradients()
        self.parameters.finish_gradients()
        # Deferring the new weights keeps all their messages in memory at once. So it is the default
        # only in a step that overlapped its backward, which has needed such memory already.
        is_wanted = self.config.overlap or self.accumulation.phase is Phase.LAST_BACKWARD
        self._exchange.defers = self._may_stream and is_wanted and self.parameters.can_defer()
        self.accumulation.phase = Phase.UPDATING
        gradients = self._masters.bring(self.layout.reduce())
        every = self.config.drift_check_steps
        steps = self._exchange.applied_steps if self.outer is None else self.outer.steps
        if every and (steps + 1) % every == 0:
            with _refusing(Damage.GRADIENTS):
                self.check_drift()
        return [None if at is None else gradients[at] for at in self.plan.master_indices]

    def resume_step(self) -> None:
        """Go on from `reduce`, after the user's code has run between it and the update."""
        self._refuse_if_open()
        self.parameters.meet(Kind.STEP)
        self.parameters.release()
        self._exchange.defers &= self.parameters.can_defer()
        with _refusing(Damage.GRADIENTS):
            self.parameters.check_gradients()
            self.edits.check_weights()
            if self.parameters.has_unsent():
                raise RuntimeError(CLIPPED)
        self.accumulation.phase = Phase.UPDATING

    @waiting_for("the global norm")
    @record_function("zpp::global_norm")
    def sum(self, values: Tensor) -> Tensor:
        """Sum `values` over the ranks.

        In a step, a rank whose weights were edited adds a flag to the sum, so that all ranks raise.
        """
        edited = self.edits.first_edited() if self.accumulation.phase is Phase.UPDATING else None
        flag = values.new_full((1,), edited is not None)
        total = self._exchange.sum(torch.cat([values, flag])).cpu()
        if total[-1]:
            names = from_all_ranks(edited, self.together.everyone)
            raise Refusal(changed_after_prepare(next(filter(None, names))), Damage.GRADIENTS)
        return total[:-1]

    def update_order(self) -> list[int] | None:
        if not self._may_stream or self._masters.are_copies:
            return None
        places = {index: at for at, index in enumerate(self.plan.master_indices)}
        frozen = [at for at, index in enumerate(self.plan.master_indices) if index is None]
        return [*(places[index] for index in self._exchange.update_order()), *frozen]

    @waiting_for("the other ranks' updated weights")
    @record_function("zpp::send_weights")
    def updated(self, indices: Sequence[int]) -> None:
        found = (self.plan.master_indices[at] for at in indices)
        self._exchange.updated(index for index in found if index is not None)

    @waiting_for("the other ranks' updated weights")
    def end_update(self, *, applied: bool) -> bool:
        """Once in every step, applied or not. Says whether there are new weights to `publish`."""
        if applied:
            self._masters.send_back()
        self._advance()
        return self._take_changes() or applied

    def _advance(self) -> None:
        if self.outer is not None:
            with self._crossing():
                self.outer.advance()

    @contextmanager
    def _crossing(self) -> Iterator[None]:
        """Wraps calls of `outer`. Inference mode is off, as later steps write to their tensors."""
        with (
            waiting_for("the other nodes' part of a round of local steps"),
            record_function("zpp::outer_step"),
            self.interruptions.risking(Damage.WEIGHTS, sends=True),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield

    def _take_changes(self) -> bool:
        """Have the next `publish` cover the masters that `outer` has written, if there are any."""
        if self.outer is None or not self.outer.changed:
            return False
        self._exchange._mark_changed(self.outer.changed)
        self.outer.changed.clear()
        return True

    def settle(self) -> None:
        if self.outer is not None:
            with self._crossing():
                self.outer.settle()
                if self._take_changes():
                    self.publish()
                    self._exchange.clear()

    @waiting_for("every rank to call optimizer.synchronize()")
    def synchronize(self) -> None:
        if self.outer is None or self.outer.is_agreed:
            return
        self.interruptions.check(Damage.GRADIENTS)
        self.pause()
        with agreement(self.groups.everyone) as facts:
            if self.has_gradients():
                raise ValueError(
                    "there are gradients, and with local steps the nodes can agree on their "
                    "weights only between steps; call optimizer.step() or zero_grad() first"
                )
            self.edits.check_weights()
            facts[STEP_COUNT] = self.outer.steps
        with self._crossing():
            self.outer.synchronize()
        self.settle()

    @contextmanager
    def at_anchor(self) -> Iterator[None]:
        if self.outer is None or self.outer.is_agreed:
            yield
            return
        self.pause()
        self.settle()
        with self._crossing():
            go_back = self.outer.visit_anchor()
        self.settle()
        yield
        self.pause()
        with self._crossing():
            go_back()
        self.settle()

    @waiting_for("every rank to call optimizer.set_batch_size()")
    def set_batch_size(self, samples: int) -> None:
        self.interruptions.check(Damage.GRADIENTS)
        self.pause()
        with agreement(self.groups.everyone) as facts:
            if type(samples) is not int or samples < 1:
                raise ValueError(f"samples is {samples!r}; it must be a whole number of at least 1")
            if self.has_gradients():
                raise ValueError("this step has gradients already; set the batch size after step()")
            if self.outer is not None:
                facts[STEP_COUNT] = self.outer.steps
        by_rank, topology = from_all_ranks(samples, self.groups.everyone), self.groups.topology
        by_node = [[by_rank[rank] for rank in topology.ranks_of(n)] for n in range(topology.nodes)]
        for node, own in enumerate(by_node):
            if len(set(own)) > 1:
                raise ValueError(
                    f"the ranks of node {node} gave {', '.join(map(str, own))} samples; only nodes "
                    f"may differ in their batch size, and not the ranks of one node"
                )
        # Fragments in flight came from the old batch sizes, so average them by the old shares.
        self.settle()
        self.layout.weigh([own[0] for own in by_node])

    @waiting_for("the other ranks' updated weights")
    @record_function("zpp::send_weights")
    def publish(self) -> None:
        self._exchange.defers &= self.accumulation.phase is Phase.UPDATING  # Loading publishes too.
        self._exchange.publish()
        self.layout.end_step(applied=True)
        self.parameters.take_update(is_deferred=self._exchange.defers)

    def clear(self) -> None:
        if self.accumulation.phase is not Phase.UPDATING:
            self._refuse_if_open()
            self.parameters.meet(Kind.PAUSE)  # Another rank may still have gradients for us.
        if self.accumulation.phase is Phase.CLIPPED:
            # With local steps, count a step that was clipped and then dropped: each node has its
            # own norm, so the other nodes may have taken that step.
            self._advance()
        self.accumulation.clear()
        self.parameters.clear()
        self._exchange.clear()
        self.layout.end_step(applied=False)

    def set_applied_steps(self, count: int) -> None:
        self._exchange.applied_steps = count
        self.layout.end_step(applied=False)

    def stop_training(self, indices: Collection[int]) -> list[Tensor]:
        """Take these master indices out of the exchange, and return their masters."""
        if indices:
            self._exchange.untrack(indices)
        if self.outer is not None:
            self.outer.leave_out(indices)
        return [self._masters.held[index] for index in indices]

    def wait_for_forwards(self) -> None:
        self._refuse_if_open()
        # Damage is tolerated, since a load that repairs it begins with this call.
        self.interruptions.check(Damage.WEIGHTS)
        self.accumulation.follow_reset()
        if (
            self.interruptions.damage is Damage.WEIGHTS
            and self.accumulation.phase is Phase.UPDATING
        ):
            with self.interruptions.risking(Damage.WEIGHTS, sends=True), torch.no_grad():
                self.publish()  # Some ranks may have sent more of their weights than others.
                self.clear()
        self.parameters.meet(Kind.PAUSE)
        self.parameters.receive()

    def pause(self) -> None:
        self.wait_for_forwards()
        self.parameters.release()

    def pause_at_checkpoint(self) -> None:
        self.pause()
        self.parameters.forget_passes()

    def refresh_masters(self) -> None:
        """Before `masters` are read between steps. All ranks call it."""
        self._masters.refresh(self.plan.whole)

    def entries(self) -> list[Entry]:
        held = self._masters.held
        return catalog(self.plan, self.groups.topology, self.share, self._exchange, held)

    def shards_by_whole(self) -> Mapping[Tensor, Tensor]:
        return self.parameters.shards_by_whole()

    def replace_frozen(self, values: Mapping[Tensor, Tensor | Coded]) -> None:
        shards = install_meta_parameters(self.model, values, self.dtype)
        settle_frozen_layers(self.model, self.groups.device, self.dtype)
        self.parameters.accept_freezing(shards)

    def accept_edits(self) -> None:
        self.layout.drop_copies()
        if self.outer is not None:
            self.outer.restart()
        self.parameters.accept_edits()
        self._note_frozen()

    def _note_frozen(self) -> None:
        if self.elastic is not None and self.elastic.late_facts is not None:
            self.elastic.late_facts = frozen_facts(self.entries(), self.elastic.member)

    def check_drift(self) -> None:
        self.interruptions.check(Damage.GRADIENTS)
        names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        shards = {name: local(parameter) for parameter, name in names.items()}
        if self.parameters.share.count < self.together.topology.world_size:
            sharded = {name: p.shape for p, name in names.items() if isinstance(p, DTensor)}
            check_drift(shards, sharded, self.together)
        if self.outer is not None and self.groups.topology.nodes > 1:
            trained = self.plan.trained().items()
            anchors = {names[parameter]: self.outer.anchors[at] for at, parameter in trained}
            shapes = {names[parameter]: self.plan.shapes[at] for at, parameter in trained}
            check_drift(anchors, shapes, self.groups)

    def _refuse_if_open(self) -> None:
        if self.edits.is_open:
            raise Refusal("this cannot run inside zpp_train.gathered; call it after that block")


@contextmanager
def _refusing(damage: Damage) -> Iterator[None]:
    """Turn a guard's plain `RuntimeError` into a `Refusal`. Subclasses, such as OOM, pass as is."""
    try:
        yield
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        raise Refusal(str(error), damage) from None
