"""A trial of all that zpp relies on in FSDP2, on a tiny model and without any message.

A torch that has changed one of these things could otherwise train a wrong model in silence.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from zpp_train._base.slots import Slot
from zpp_train._fsdp import internals
from zpp_train._fsdp.unit import Member, Unit

# The mesh size, rank and device of each trial that this process has passed.
_passed: set[tuple[int, int, torch.device]] = set()


def check_fsdp(mesh: DeviceMesh, device: torch.device) -> None:
    if (place := (mesh.size(), mesh.get_local_rank(), device)) in _passed:
        return
    try:
        with torch.inference_mode(False), torch.enable_grad():
            _Trial(mesh, device).run()
    except Exception as error:
        raise RuntimeError(
            f"FSDP2 in torch {torch.__version__} does not work as zpp expects ({error}); install "
            f"a torch from 2.11 to 2.16, or choose Config(stage=2), which does not use FSDP2"
        ) from error
    _passed.add(place)


class _Block(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        self.wholes = {name: p.detach().clone() for name, p in self.named_parameters()}
        self.side_exit = x * self.get_parameter("trained").square().sum()
        return x + 1


class _Trial:
    """An `Owner` that fakes the other ranks, by filling each gather with known values."""

    def __init__(self, mesh: DeviceMesh, device: torch.device) -> None:
        self._mesh, self._device = mesh, device
        self._ranks, self._rank = mesh.size(), mesh.get_local_rank()
        self._block = _Block()
        self._padded: dict[str, Tensor] = {}
        self._gradients: list[Tensor] = []

    def run(self) -> None:
        block, root = self._block, nn.Sequential(self._block)
        values = self._add("old", torch.uint8) | self._add("trained", torch.float32)
        unit = Unit(block, "block", self._mesh, values, self, offloads=False)
        Unit(root, "", self._mesh, {}, self, offloads=False)
        self._pass(root, unit)
        del block.old
        unit.follow_freezing(self._add("new", torch.uint8))
        self._pass(root, unit)

    def _add(self, name: str, dtype: torch.dtype) -> dict[Slot, Tensor]:
        """Add a meta parameter whose last shard is short, and return this rank's padded shard."""
        shape, first = (2 * self._ranks - 1, 3), len(self._padded) + 1
        meta = torch.empty(shape, dtype=torch.float32, device="meta")
        setattr(self._block, name, nn.Parameter(meta, dtype.is_floating_point))
        whole = (torch.arange(6 * self._ranks, device=self._device) % 100 + first).to(dtype)
        whole[-3:] = 0
        self._padded[name] = whole.view(self._ranks, 2, 3)
        return {(self._block, name): self._padded[name][self._rank]}

    def _pass(self, root: nn.Module, unit: Unit) -> None:
        root(torch.ones((), dtype=torch.float32, device=self._device, requires_grad=True))
        expected = {name: self._padded[name].view(-1, 3)[:-1] for name in self._block.wholes}
        if not all(torch.equal(self._block.wholes[name], expected[name]) for name in expected):
            raise ValueError("it gathered other values than the shards")
        if unit.is_gathered:
            raise ValueError("it did not free a unit after its forward")
        # Popped to avoid a reference cycle: the hooks of this tensor's graph refer to the block.
        side_exit = vars(self._block).pop("side_exit")
        side_exit.register_hook(lambda _: self._enter(unit))
        side_exit.backward()
        if [each.tolist() for each in self._gradients] != [(2 * expected["trained"]).tolist()]:
            raise ValueError("a hook on a gathered parameter did not get its gradient")
        if unit.is_gathered or any(member.shard.grad is not None for member in unit.members):
            raise ValueError("it did more or less than free a unit after its backward")
        self._gradients.clear()
        internals.forget_pass(root)
        unit.release()

    def _enter(self, unit: Unit) -> None:
        unit.enter_backward()
        if not unit.is_gathered:
            raise ValueError("it did not gather a unit for its backward")

    def before_gather(self, unit: Unit) -> None:
        pass

    def allocate(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)

    def gather(self, unit: Unit, whole: Tensor, shards: Tensor) -> None:
        if not torch.equal(shards.view(torch.uint8), unit.gather_input()):
            raise ValueError("its buffer does not hold the padded shards end to end")
        parts = [self._padded[member.slot[1]].flatten(1) for member in unit.members]
        whole.view(torch.uint8).copy_(torch.cat([p.view(torch.uint8) for p in parts], 1).view(-1))

    def take_gradient(self, unit: Unit, member: Member, gradient: Tensor) -> None:
        self._gradients.append(gradient)
        unit.leave_backward()
        if unit.is_gathered:
            raise ValueError("it did not free a unit that backward had left")
