"""Small models. Each is called with its input and a `Place`, and returns the loss."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 40


class Place(NamedTuple):
    step: int
    micro_batch: int
    rank: int


def batch(place, device="cpu"):
    seed = 1000 * place.step + 100 * place.micro_batch + place.rank
    return torch.randn(3, 4, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device)


def error(output):
    return (output.float() - 1).square().mean()


class Block(nn.Module):
    def __init__(self, hidden=53):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Plain(nn.Module):
    block = Block

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        # The first two have one size, so that mixing them up would raise nothing.
        self.blocks = nn.ModuleList(self.block(hidden) for hidden in (53, 53, 31))
        self.head = nn.Linear(WIDTH, 7)

    def route(self, place):
        return [0, 1, 2]

    def call(self, block, x, place):
        return block(x)

    def forward(self, x, place):
        x = self.stem(x)
        for index in self.route(place):
            x = self.call(self.blocks[index], x, place)
        return error(self.head(x))


class Deep(Plain):
    def __init__(self, depth, hidden=53):
        super().__init__()
        self.blocks = nn.ModuleList(Block(hidden) for _ in range(depth))

    def route(self, place):
        return range(len(self.blocks))


class BlockOnOneRank(Plain):
    def route(self, place):
        return [0, 1, 2] if place.rank == 1 else [0, 2]


class BlockInLastMicroBatch(Plain):
    def route(self, place):
        return [0, 1, 2] if place.micro_batch == 1 and place.step != 1 else [0, 2]


class BlockNeverUsed(Plain):
    def route(self, place):
        return [0, 2]


class BlockCalledThreeTimes(Plain):
    def route(self, place):
        return [0, 1, 1, 2, 1]


class RandomRoutes(Plain):
    def route(self, place):
        generator = torch.Generator().manual_seed(hash(tuple(place)) % 2**32)
        length = torch.randint(5, (), generator=generator).item()
        return torch.randint(3, (length,), generator=generator).tolist()


class Checkpointed(RandomRoutes):
    reentrant = False

    def call(self, block, x, place):
        return checkpoint(block, x, use_reentrant=self.reentrant)


class CheckpointedReentrant(Checkpointed):
    reentrant = True


class BranchingBlock(Block):
    def __init__(self, hidden):
        super().__init__(hidden)
        self.one_rank, self.last, self.never = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, place):
        if place.rank == 1:
            x = x + self.one_rank(x)
        if place.micro_batch == 1 and place.step != 0:
            x = x + self.last(x)
        return super().forward(x)


class BranchesInsideBlocks(Plain):
    block = BranchingBlock

    def call(self, block, x, place):
        return block(x, place)


class DictBlock(Block):
    def forward(self, x):
        return {"hidden": super().forward(x), "cache": None}


class DictOutputs(Plain):
    block = DictBlock

    def call(self, block, x, place):
        return block(x)["hidden"]


class SilentBlock(Block):
    def forward(self, x):
        self.result = super().forward(x)


class NoneOutputs(BlockCalledThreeTimes):
    block = SilentBlock

    def call(self, block, x, place):
        block(x)
        return block.result


class NoneFromTheRoot(NoneOutputs):
    def forward(self, x, place):
        self.result = super().forward(x, place)


class BlockWithAuxiliaryLoss(Block):
    def forward(self, x):
        output = super().forward(x)
        self.auxiliary = error(self.up(output * self.norm.weight))
        return output


class AuxiliaryLosses(Plain):
    block = BlockWithAuxiliaryLoss

    def forward(self, x, place):
        return super().forward(x, place) + sum(block.auxiliary for block in self.blocks)


class LossOnAnInnerActivation(Plain):
    def forward(self, x, place):
        caught = []
        with self.blocks[place.rank % 3].up.register_forward_hook(lambda *a: caught.append(a[2])):
            super().forward(x, place)
        return error(caught[0])


@dataclass
class Weights:
    bias: torch.Tensor
    row: torch.Tensor
    frozen: torch.Tensor


class BlockThatReturnsWeights(Block):
    def __init__(self, hidden):
        super().__init__(hidden)
        self.norm.requires_grad_(False)

    def forward(self, x):
        return super().forward(x), Weights(self.down.bias, self.up.weight[0], self.norm.weight)


class WeightsInOutputs(Plain):
    block = BlockThatReturnsWeights

    def call(self, block, x, place):
        x, own = block(x)
        return (x + own.bias) * own.frozen + x * own.row


class InPlaceOnViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(WIDTH, 50), nn.ELU(inplace=True), nn.Linear(50, 50), nn.ELU(inplace=True)
        )

    def forward(self, x, place):
        return error(self.layers(x))


class TinyParameters(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.three = nn.Parameter(torch.randn(1)), nn.Parameter(torch.randn(3))
        self.scalar, self.rare, self.never = (nn.Parameter(torch.randn(())) for _ in range(3))
        self.empty = nn.Parameter(torch.zeros(0, 4))

    def forward(self, x, place):
        x = (x[..., :3] * self.three + self.one) * self.scalar
        return error(x + self.rare if place.rank == 3 else x)


class Tied(Plain):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(33, WIDTH)
        self.head = nn.Linear(WIDTH, 33, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks[1].up.weight = self.blocks[0].up.weight

    def forward(self, x, place):
        return super().forward(self.embedding(x[..., :33].argmax(-1)), place) / 50


class PartlyFrozen(BlockOnOneRank):
    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)
        self.blocks[1].up.requires_grad_(False)
        self.blocks[1].counts = nn.Parameter(torch.arange(5), requires_grad=False)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(4, 32, 3, bias=False), nn.BatchNorm2d(32), nn.Conv2d(32, 5, 3)
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def forward(self, x, place):
        return error(self.layers(x.view(3, 4, 5, 8)))


AWKWARD = [
    BlockOnOneRank,
    BlockInLastMicroBatch,
    BlockNeverUsed,
    BlockCalledThreeTimes,
    BranchesInsideBlocks,
    RandomRoutes,
    Checkpointed,
    CheckpointedReentrant,
    DictOutputs,
    NoneOutputs,
    NoneFromTheRoot,
    AuxiliaryLosses,
    LossOnAnInnerActivation,
    WeightsInOutputs,
    InPlaceOnViews,
    TinyParameters,
    Tied,
    PartlyFrozen,
    Convolutional,
]
