"""What DDP does for a model besides averaging its gradients: it keeps the ranks' copies alike."""

import functools
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from zpp_optim._checks import parameters_of
from zpp_optim._inner import is_wrapped
from zpp_train._base.fingerprints import checksums
from zpp_train._checkpoint.rank_state import buffers_of
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import groups_of


class Replication:
    """All ranks, or all of a given group, call its methods together."""

    def __init__(self, device: torch.device, *, shares_buffers: bool) -> None:
        self._device, self._shares_buffers = device, shares_buffers
        self._buffers: list[tuple[nn.Module, str]] = []

    @waiting_for("the other ranks in accelerator.prepare()")
    def add(self, model: nn.Module, settled: Collection[Tensor]) -> None:
        """Give all ranks rank 0's values, except those that zpp's `prepare` has `settled`."""
        if groups_of(model) is None:
            named = dict([*model.named_parameters(), *model.named_buffers()])
            with agreement() as facts:
                facts.update((name, f"{t.dtype} {tuple(t.shape)}") for name, t in named.items())
            for tensor in named.values():
                if tensor not in settled:
                    self._take_from_rank_0([tensor])
            _replicated().update((p, name) for name, p in model.named_parameters())
        if self._shares_buffers:
            self._buffers += [(model, name) for name in buffers_of(model)]

    @waiting_for("the other ranks' buffers")
    def share_buffers(self, group: dist.ProcessGroup | None = None) -> None:
        """Copy the buffers of `group`'s first rank to all.

        Equal ones, such as masks, are not sent.
        """
        buffers = [model.get_buffer(name) for model, name in self._buffers]
        sums = checksums(buffer.contiguous() for buffer in buffers)
        self._take_from_rank_0([buffers[at] for at in differing(sums, self._device, group)], group)

    def _take_from_rank_0(
        self, tensors: Sequence[Tensor], group: dist.ProcessGroup | None = None
    ) -> None:
        # Through `.data`, since a graph that has saved a buffer may still run backward.
        if not (data := [tensor.data for tensor in tensors if tensor.numel()]):
            return
        parts = [each.flatten().contiguous().view(torch.uint8).to(self._device) for each in data]
        dist.broadcast(message := torch.cat(parts), group=group, group_src=0)
        for each, own, part in zip(data, parts, message.split([*map(len, parts)]), strict=True):
            # `copy_` refuses an expanded tensor, so skip one that is equal already.
            if 0 not in each.stride() or not torch.equal(own, part):
                each.copy_(part.clone().view(each.dtype).view(each.shape))


def differing(
    numbers: Sequence[int], device: torch.device, group: dist.ProcessGroup | None
) -> list[int]:
    """The indices at which the ranks of `group` have different `numbers`, which are int64."""
    if not numbers:
        return []
    extremes = torch.tensor([numbers, [~number for number in numbers]], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return [at for at, pair in enumerate(extremes.T.tolist()) if pair[0] != ~pair[1]]


@functools.cache
def _replicated() -> WeakIdKeyDictionary:
    """The names of parameters whose gradients the script expects to be averaged."""
    names = WeakIdKeyDictionary()

    def check(optimizer: Optimizer, *_: object) -> None:
        held = () if is_wrapped(optimizer) else parameters_of(optimizer.param_groups)
        if name := next((names[p] for p in held if p in names), None):
            raise RuntimeError(
                f"this {type(optimizer).__name__} would update {name} from one rank's gradient; "
                f"pass it to accelerator.prepare(), and step the optimizer that this returns"
            )

    register_optimizer_step_pre_hook(check)
    return names
