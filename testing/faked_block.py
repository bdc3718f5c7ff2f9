"""Parts of a step on a faked job of nodes with eight ranks, whose messages go nowhere.

The tensors are so small that their arithmetic takes about as long as a GPU's launches would.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # It registers the back end.
from torch.utils._python_dispatch import TorchDispatchMode

from zpp_core import Partition, Topology
from zpp_train import Config
from zpp_train._base.sizes import Sizes
from zpp_train._job.groups import ModelGroups
from zpp_train._layouts.node import NodeLayout
from zpp_train._layouts.world import WorldLayout
from zpp_train._parameters.bundles import Bundle
from zpp_train._parameters.reductions import Reductions

RANKS_PER_NODE, WIDTH = 8, 64
_NORM = [(WIDTH,)] * 2
_LINEARS = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
_ATTENTION, _MLP = (
    [shape for matrix in half for shape in (matrix, matrix[:1])]
    for half in (_LINEARS[:2], _LINEARS[2:])
)
SHAPES = [*_NORM, *_ATTENTION, *_NORM, *_MLP]


class _Groups(ModelGroups):
    def __init__(self) -> None:
        topology = Topology(dist.get_world_size() // RANKS_PER_NODE, RANKS_PER_NODE)
        super().__init__(topology, torch.device("cpu"), None)

    def _connect(self) -> None:
        """The group for saves would be a real one."""

    def _by_node(self, mine: torch.Tensor, *args: object) -> torch.Tensor:
        """Nothing arrives, and what the buffers hold would steer the step. So all nodes agree."""
        return super()._by_node(mine, *args).copy_(mine)


class Block:
    """A block of `world` in bf16. It runs a step's first micro-batch, the dearest."""

    def __init__(self, *, hpz: bool) -> None:
        self._layout = layout = WorldLayout(
            SHAPES, (), Config(layout="world", hpz=hpz), _Groups(), Sizes()
        )
        self._tensors = [torch.randn(s, dtype=torch.bfloat16, requires_grad=True) for s in SHAPES]
        self._link = layout.link(self._tensors)
        self._bundle = Bundle(SHAPES, range(len(SHAPES)), torch.bfloat16, self._link, layout)
        self._reductions = Reductions(layout.sharers, overlaps=True)
        self._shards = torch.randn(self._bundle.row_size, dtype=torch.bfloat16)
        self._whole = self._shards.repeat(dist.get_world_size())

    def everything(self) -> None:
        """Both gathers, packing and reducing the gradients, and adding their mean to the step's."""
        self._layout.drop_copies()
        for _ in range(2):
            self._link.gather(self._whole, self._shards)
        for position, gradient in enumerate(self._tensors):
            self._bundle.add(position, gradient)
        self._reductions.start(self._bundle)
        self._reductions.finish()


def _llama(width: int) -> list[tuple[int, ...]]:
    """The shapes of Llama 3 8B, at a `width` of 4,096."""
    attention = [(width, width), (width // 4, width)] * 2
    mlp = [(7 * width // 2, width)] * 2 + [(width, 7 * width // 2)]
    return [*(attention + mlp + [(width,)] * 2) * 32, *[(501 * width // 16, width)] * 2]


class NodeStep:
    """What `node` sends between nodes for a narrow Llama, in as many buckets as for the real."""

    def __init__(self) -> None:
        groups, shapes = _Groups(), _llama(4 * WIDTH)
        real = Partition(_llama(4096), groups.topology).buckets[0]
        sizes = Sizes(sum(chunk.size for chunk in real.chunks) // (4096 // (4 * WIDTH)) ** 2)
        layout = NodeLayout(shapes, (), Config(), groups, sizes)
        self._exchange, self._shards = layout.exchange, []
        for index, shard in enumerate(layout.partition.shards):
            self._shards.append(torch.randn(shard.stop - shard.start, dtype=torch.bfloat16))
            self._exchange.track(index, self._shards[-1])

    def everything(self) -> None:
        for index, shard in enumerate(self._shards):
            self._exchange.add_gradient(index, shard)
        self._exchange.reduce()
        self._exchange.publish()
        self._exchange.clear()


@contextmanager
def faked_job(nodes: int = 2) -> Iterator[None]:
    dist.init_process_group(
        "fake", store=dist.HashStore(), rank=0, world_size=nodes * RANKS_PER_NODE
    )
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
