"""Stage 0: this process holds whole masters, and finds the gradients in `.grad`."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_optim._guards import take
from zpp_optim._interruptions import Refusal
from zpp_optim._monitor import UNFROZEN, ParameterMonitor, adopt
from zpp_optim._parallel import sum_over
from zpp_optim._torch_internals import foreach_copy


class LocalTransport:
    """Each master has its parameter's shape.

    An fp32 parameter shares its memory with its master.
    """

    def __init__(
        self, model_groups: Sequence[dist.ProcessGroup], static_scale: float | None
    ) -> None:
        self.masters: list[Tensor] = []
        self._model_groups = model_groups
        self._monitor = ParameterMonitor(static_scale, guarded=static_scale != 1)
        self._halves: dict[object, tuple[list[Tensor], list[Tensor]]] = {}

    def add(self, parameters: Sequence[Tensor]) -> None:
        self._monitor.add(parameters)
        for parameter in parameters:
            if not parameter.requires_grad:
                master = parameter.new_empty(0, dtype=torch.float32)
            elif parameter.element_size() >= 4:
                master = parameter.detach()
            else:
                master = parameter.detach().float()
                halves = self._halves.setdefault((parameter.device, parameter.dtype), ([], []))
                halves[0].append(parameter)
                halves[1].append(master)
            # Some optimizers read custom attributes of parameters.
            vars(master).update(vars(parameter))
            self.masters.append(master.requires_grad_(parameter.requires_grad))

    def ranges(self) -> list[list[list[int]]]:
        return [[[0, master.numel()]] if master.numel() else [] for master in self.masters]

    def backward(self, loss: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
        with self._monitor.backward():
            loss.backward(gradient, retain_graph)

    def has_plain_gradients(self) -> bool:
        return self._monitor.has_misscaled()

    def adopt_edits(self) -> None:
        for index in self._monitor.edited():
            parameter, master = self._monitor.parameters[index], self.masters[index]
            if parameter.dtype == master.dtype:
                master.data = parameter.detach()
            else:
                adopt(master, parameter)

    def reduce(self) -> list[Tensor | None]:
        if self._monitor.has_unfrozen():
            raise Refusal(UNFROZEN)
        gradients = list(map(take, self._monitor.parameters))
        spans = []
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            if gradient.is_sparse:
                gradients[index] = gradient.to(self.masters[index].dtype).coalesce()
            else:
                spans.append((gradient.data_ptr(), index, gradient))
        # Autograd gives both terms of `a.view(-1) + b.view(-1)` one piece of memory as their
        # gradient, which would be unscaled twice.
        end = 0
        for start, index, gradient in sorted(spans):
            if start < end:
                gradients[index] = gradient.clone()
            else:
                end = start + gradient.nbytes
        return gradients

    def sum(self, values: Tensor) -> Tensor:
        return sum_over(self._model_groups, values)

    def publish(self) -> None:
        for parameters, masters in self._halves.values():
            foreach_copy(parameters, masters)
        self._monitor.accept()

    def clear(self) -> None:
        self._monitor.clear()
