"""Stage 0: this process holds whole masters, and finds the gradients in `.grad`."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from zpp_optim._guards import take
from zpp_optim._parallel import sum_over
from zpp_optim._torch_internals import foreach_copy
from zpp_optim._watch import UNFROZEN, Watch, adopt


class LocalTransport:
    """A master has its parameter's shape. That of an fp32 parameter is the parameter's memory."""

    def __init__(self, model_groups: Sequence[dist.ProcessGroup], *, scaled: bool) -> None:
        self.masters: list[Tensor] = []
        self._model_groups = model_groups
        self._watch = Watch(guarded=scaled)
        self._halves: dict[object, tuple[list[Tensor], list[Tensor]]] = {}

    def add(self, parameters: Sequence[Tensor]) -> None:
        self._watch.add(parameters)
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
            vars(master).update(vars(parameter))  # Some optimizers read marks on parameters.
            self.masters.append(master.requires_grad_(parameter.requires_grad))

    def ranges(self) -> list[list[list[int]]]:
        return [[[0, master.numel()]] if master.numel() else [] for master in self.masters]

    def backward(self, loss: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
        with self._watch.backward():
            loss.backward(gradient, retain_graph)

    def has_plain_gradients(self) -> bool:
        return self._watch.has_plain_gradients()

    def adopt_edits(self) -> None:
        for index in self._watch.edited():
            parameter, master = self._watch.parameters[index], self.masters[index]
            if parameter.dtype == master.dtype:
                master.data = parameter.detach()
            else:
                adopt(master, parameter)

    def reduce(self) -> list[Tensor | None]:
        if self._watch.has_unfrozen():
            raise RuntimeError(UNFROZEN)
        return [
            gradient.to(master.dtype).coalesce()
            if gradient is not None and gradient.is_sparse
            else gradient
            for master, gradient in zip(
                self.masters, map(take, self._watch.parameters), strict=True
            )
        ]

    def sum(self, values: Tensor) -> Tensor:
        return sum_over(self._model_groups, values)

    def publish(self) -> None:
        for parameters, masters in self._halves.values():
            foreach_copy(parameters, masters)
        self._watch.accept()

    def clear(self) -> None:
        self._watch.clear()
