"""The collectives inside a node, made safe for ranks that run different units.

Note [Lockstep]
FSDP2 assumes that all ranks gather and reduce the same units in the same order. If one rank skips a
block, it hangs, or silently builds a layer from the shards of two. So before each collective the
ranks of a node tell each other what they want, in one integer on the host. Every rank then takes
part in every collective that anyone asked for: with its shard in a gather, and with zeros in a
reduction. A rank that has reached the end of a phase keeps doing so until the others are there too.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_comm import Groups
from zpp_train._fsdp_internals import Unit
from zpp_train._torch_internals import all_gather_single


class Phase(IntEnum):
    """Where a rank waits for its node. Negative, to differ from a request for a collective."""

    FORWARD = -4
    BACKWARD = -3
    ZERO_GRAD = -2
    STEP = -1


class Lockstep:
    def __init__(self, groups: Groups, units: Sequence[Unit]) -> None:
        self._groups = groups
        self._ranks = groups.topology.ranks_per_node
        self._units = units
        self._mine = torch.zeros(self._ranks, dtype=torch.int64, device="cpu")
        self._theirs = torch.zeros_like(self._mine)
        self._undelivered: list[tuple[Unit, Tensor]] = []
        for index, unit in enumerate(units):
            unit.module.set_custom_all_gather(_Collective(self._run, 2 * index))
            unit.module.set_custom_reduce_scatter(_Collective(self._run, 2 * index + 1))

    def wait_for(self, phase: Phase) -> None:
        """Serve the other ranks of the node until all have reached `phase` or a later one."""
        while self._ranks > 1:
            requests = self._exchange(phase)
            if requests == [Phase.ZERO_GRAD, Phase.STEP]:
                raise RuntimeError(
                    "some ranks of this node called step() while others called zero_grad(); "
                    "all ranks must call them in the same order"
                )
            for request in requests:
                if request >= 0:
                    self._assist(request)
            if phase <= requests[0] and requests[-1] < 0:
                break
        if phase != Phase.FORWARD and self._undelivered:
            self._synchronize()
            for unit, reduced in self._undelivered:
                unit.deliver(reduced)
            self._synchronize()
            self._undelivered.clear()

    def _run(self, mine: int, output: Tensor, input: Tensor) -> None:
        for request in self._exchange(mine):
            if request != mine:
                if request >= 0:
                    self._assist(request)
            elif request % 2:
                self._reduce(output, input)
            else:
                self._gather(output, input)

    def _exchange(self, request: int) -> list[int]:
        """What the ranks of the node want, in the order in which all of them will do it."""
        with torch.inference_mode(False):
            self._mine.fill_(request)
            # An all-to-all takes one hop, where gloo's all-gather goes round a ring.
            dist.all_to_all_single(self._theirs, self._mine, group=self._groups.node_host)
        return sorted(set(self._theirs.tolist()))

    def _assist(self, request: int) -> None:
        unit = self._units[request // 2]
        with torch.inference_mode(False), torch.no_grad():
            if request % 2:
                zeros = unit.zero_gradients(self._ranks)
                reduced = zeros.new_empty(len(zeros) // self._ranks)
                self._reduce(reduced, zeros)
                self._undelivered.append((unit, reduced))
                self._synchronize()
            else:
                shard = unit.gather_input()
                self._gather(shard.new_empty(self._ranks * len(shard)), shard)

    def _gather(self, output: Tensor, input: Tensor) -> None:
        all_gather_single(output.view(torch.uint8), input.view(torch.uint8), self._groups.node)

    def _reduce(self, output: Tensor, input: Tensor) -> None:
        """The mean over the node. An all-to-all lets bf16 travel as it is and be summed in fp32."""
        parts = torch.empty_like(input)
        dist.all_to_all_single(parts, input, group=self._groups.node)
        first, *others = parts.view(self._ranks, -1)
        total = first.float()
        for part in others:
            total.add_(part)
        output.copy_(total.div_(self._ranks))

    def _synchronize(self) -> None:
        """Assistance runs on whichever stream is current, and its result is read on another."""
        if self._groups.device.type != "cpu":
            torch.accelerator.current_stream().synchronize()


class _Collective:
    """The interface that FSDP2 asks of a custom all-gather or reduce-scatter."""

    def __init__(self, run: Callable[[int, Tensor, Tensor], None], request: int) -> None:
        self._run = run
        self._request = request

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        self._run(self._request, output_tensor, input_tensor)
