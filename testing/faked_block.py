"""One block of `world` on a faked job of 2×8 ranks, whose messages go nowhere.

The block is so small that its arithmetic takes about as long as a GPU's launches would.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # It registers the back end.
from torch.utils._python_dispatch import TorchDispatchMode

from zpp_core import Topology
from zpp_train import Config
from zpp_train._base.sizes import Sizes
from zpp_train._job.groups import Lease, ModelGroups
from zpp_train._layouts.world import WorldLayout
from zpp_train._parameters.bundles import Bundle
from zpp_train._parameters.reductions import Reductions
from zpp_train._parameters.votes import Kind, Votes

TOPOLOGY, WIDTH = Topology(2, 8), 64
_NORM = [(WIDTH,)] * 2
_LINEARS = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
_ATTENTION, _MLP = (
    [shape for matrix in half for shape in (matrix, matrix[:1])]
    for half in (_LINEARS[:2], _LINEARS[2:])
)
SHAPES = [*_NORM, *_ATTENTION, *_NORM, *_MLP]


class _Groups(ModelGroups):
    def _connect(self) -> None:
        """The group for saves would be a real one."""


class _Lease(Lease):
    def __init__(self, groups: ModelGroups) -> None:
        """A real one would ask the other ranks which groups to close."""
        self.groups, self.number = groups, 0


class Block:
    """A transformer block in bf16. Each method is a step's first micro-batch, the dearest."""

    def __init__(self, *, hpz: bool) -> None:
        groups = _Groups(TOPOLOGY, torch.device("cpu"), None)
        self._layout = layout = WorldLayout(
            SHAPES, (), Config(layout="world", hpz=hpz), groups, Sizes()
        )
        self._tensors = [torch.randn(s, dtype=torch.bfloat16, requires_grad=True) for s in SHAPES]
        self._link = layout.link(self._tensors)
        self._bundle = Bundle(SHAPES, range(len(SHAPES)), torch.bfloat16, self._link, layout)
        self._votes, self._reductions = (
            Votes(layout, _Lease(groups)),
            Reductions(layout.sharers, overlaps=True),
        )
        self._votes.voter = self
        self._shards = torch.randn(self._bundle.row_size, dtype=torch.bfloat16)
        self._whole = self._shards.repeat(TOPOLOGY.world_size)

    def serve(self, *_: object) -> None:
        """The methods below do what the votes ask."""

    settle = serve

    def collectives(self) -> None:
        """The gathers for forward and backward, and the reduction."""
        self._layout.drop_copies()
        for _ in range(2):
            self._link.gather(self._whole, self._shards)
        self._link.reduce(self._shards, self._whole)

    def everything(self) -> None:
        """Also the three votes, packing the gradients, and adding their mean to the step's."""
        self._layout.drop_copies()
        for _ in range(2):
            self._votes.ask(Kind.GATHER)
            self._link.gather(self._whole, self._shards)
        for position, gradient in enumerate(self._tensors):
            self._bundle.add(position, gradient)
        self._votes.ask(Kind.REDUCE)
        self._reductions.start(self._bundle)
        self._reductions.finish()


@contextmanager
def faked_job() -> Iterator[None]:
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=TOPOLOGY.world_size)
    try:
        with torch.no_grad():
            yield
    finally:
        dist.destroy_process_group()


class PostedMessages(TorchDispatchMode):
    """Counts each send, each receive and each collective, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.counts[operator.__name__] += 1
        return operator(*args, **kwargs or {})
