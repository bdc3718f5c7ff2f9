"""FSDP2's collectives, made safe for ranks that run different units.

Note [Lockstep]
FSDP2 assumes that all ranks gather and reduce the same units in the same order. If one rank skips a
block, it hangs, or silently builds a layer from the shards of two. So before each collective the
ranks of a node tell each other what they want, in one integer on the host. Every rank then takes
part in every collective that anyone asked for: with its shard in a gather, and with zeros in a
reduction. A rank that has reached the end of a phase keeps doing so until the others are there too.
In the `world` layout, the "node" here is all ranks.
"""

import time
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from zpp_comm import Groups
from zpp_train._fsdp.internals import Unit
from zpp_train._fsdp.pipelining import Pipeline
from zpp_train._fsdp.sharding import ShardedModel
from zpp_train._job.failures import waiting_for


class Phase(IntEnum):
    """Where a rank waits for its node. Lower than any request."""

    FORWARD = -6
    GENERATE = -5
    BACKWARD = -4
    ZERO_GRAD = -3
    STEP = -2


_PHASES = {
    Phase.FORWARD: "end their forward",
    Phase.GENERATE: "end generate()",
    Phase.BACKWARD: "end their backward",
    Phase.ZERO_GRAD: "call save(), load() or zero_grad() too, as every rank must",
    Phase.STEP: "call step()",
}
# The lowest request, so that it is served before any gather of the same round.
_DROP_COPIES = -1
# Up to so many, a loop in Python costs less than waking gloo's worker thread.
_FEW_RANKS = 4
_TAG = 1  # zpp-comm's messages have 0.


class Lockstep:
    def __init__(self, model: ShardedModel) -> None:
        groups, units, world = model.groups, model.units, model.world
        self._groups, self._units, self._world = groups, units, world
        self._ranks = groups.topology.ranks_per_node
        self._mine = torch.zeros(self._ranks, dtype=torch.int64, device="cpu")
        self._theirs = torch.zeros_like(self._mine)
        self._places = self._theirs.split(1)
        self._exchanges, self._waited = 0, 0.0
        self._pipeline = None
        if world is not None and model.topology.nodes > 1 and groups.device.type == "cpu":
            self._pipeline = Pipeline(groups, units, world, model.config.overlap is not False)
        self._undelivered: list[tuple[Unit, Tensor]] = []
        for index, unit in enumerate(units):
            unit.module.set_custom_all_gather(_Collective(self._run, 2 * index, groups))
            unit.module.set_custom_reduce_scatter(_Collective(self._run, 2 * index + 1, groups))

    def wait_for(self, phase: Phase) -> None:
        """Serve the other ranks of the node until all have reached `phase` or a later one."""
        with waiting_for(f"the ranks that share its shards to {_PHASES[phase]}"):
            self._wait_for(phase)

    def _wait_for(self, phase: Phase) -> None:
        while self._ranks > 1:
            requests = self._exchange(phase)
            if requests == [Phase.ZERO_GRAD, Phase.STEP]:
                raise RuntimeError(
                    "some ranks called step() while others called zero_grad(); "
                    "all ranks must call them in the same order"
                )
            for request in requests:
                self._serve(request)
            self._end_round(requests)
            if phase <= requests[0] and requests[-1] < _DROP_COPIES:
                break
        if phase > Phase.GENERATE and self._undelivered:
            self._synchronize()
            for unit, reduced in self._undelivered:
                unit.deliver(reduced)
            self._synchronize()
            self._undelivered.clear()

    @waiting_for("the other ranks to drop their hpZ copies")
    def drop_copies(self) -> None:
        """Have all ranks drop their hpZ copies."""
        for request in (requests := self._exchange(_DROP_COPIES)):
            self._serve(request)
        self._end_round(requests)

    def take_costs(self) -> tuple[int, float]:
        """The bytes sent to each other rank, and the seconds waited, since the last call."""
        costs = self._exchanges * self._mine.element_size(), self._waited
        self._exchanges, self._waited = 0, 0.0
        return costs

    def _run(self, mine: int, output: Tensor, input: Tensor) -> None:
        unit = self._units[mine // 2]
        with (
            waiting_for(f"the {'gradients' if mine % 2 else 'weights'} of {unit.name}"),
            record_function("zpp::reduce_unit" if mine % 2 else "zpp::gather_unit"),
        ):
            for request in (requests := self._exchange(mine)):
                if request != mine:
                    self._serve(request)
                elif request % 2 == 0:
                    unit.link.gather(output, input)
                elif self._pipeline is None:
                    unit.link.reduce(output, input)
                else:
                    self._pipeline.reduce(unit, input)
                    output.zero_()
            self._end_round(requests)

    def _end_round(self, requests: Sequence[int]) -> None:
        if self._pipeline is not None:
            with torch.inference_mode(False), torch.no_grad():
                if requests[-1] < _DROP_COPIES:
                    self._pipeline.end_phase()
                else:
                    self._pipeline.end_round([r // 2 for r in requests if r >= 0 and r % 2 == 0])

    def _exchange(self, request: int) -> list[int]:
        """What the ranks of the node want, in the order in which all of them will do it."""
        started = time.perf_counter()
        with torch.inference_mode(False), record_function("zpp::lockstep"):
            self._trade(request)
        self._exchanges += 1
        self._waited += time.perf_counter() - started
        return sorted(set(self._theirs.tolist()))

    def _trade(self, request: int) -> None:
        """In one hop, where gloo's all-gather goes round a ring."""
        group = self._groups.node_host
        if self._ranks > _FEW_RANKS:
            dist.all_to_all_single(self._theirs, self._mine.fill_(request), group=group)
            return
        mine = self._places[group.rank()].fill_(request)
        peers = [peer for peer in range(self._ranks) if peer != group.rank()]
        works = [group.recv([self._places[peer]], peer, _TAG) for peer in peers]
        for work in works + [group.send([mine], peer, _TAG) for peer in peers]:
            work.wait()

    def _serve(self, request: int) -> None:
        """Do this rank's part of a request. A phase asks for nothing."""
        if request == _DROP_COPIES:
            assert self._world is not None
            self._world.drop_copies()
        elif request >= 0:
            self._assist(request)

    def _assist(self, request: int) -> None:
        unit = self._units[request // 2]
        with torch.inference_mode(False), torch.no_grad():
            if request % 2 and self._pipeline is not None:
                self._pipeline.reduce(unit, unit.zero_gradients(self._ranks))
            elif request % 2:
                zeros = unit.zero_gradients(self._ranks)
                reduced = zeros.new_empty(len(zeros) // self._ranks)
                unit.link.reduce(reduced, zeros)
                self._undelivered.append((unit, reduced))
            else:
                shard = unit.gather_input()
                unit.link.gather(
                    self._groups.empty((self._ranks * len(shard),), shard.dtype), shard
                )
            self._synchronize()

    def _synchronize(self) -> None:
        """Assistance runs on whichever stream is current, and its result is read on another."""
        if self._groups.device.type != "cpu":
            torch.accelerator.current_stream().synchronize()


class _Collective:
    """The interface that FSDP2 asks of a custom all-gather or reduce-scatter."""

    def __init__(
        self, run: Callable[[int, Tensor, Tensor], None], request: int, groups: Groups
    ) -> None:
        self._run, self._request, self._groups = run, request, groups

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._groups.empty(size, dtype)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        self._run(self._request, output_tensor, input_tensor)
