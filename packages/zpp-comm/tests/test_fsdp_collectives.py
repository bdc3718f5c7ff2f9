"""A loop that shards its own model and keeps its own optimizer."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import ranks
from zpp_comm import register_fsdp_collectives
from zpp_core import Topology, predict_world_traffic

EXACT = {"weights": "exact", "gradients": "exact"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.sometimes, self.down = nn.Linear(48, 53), nn.Linear(53, 53), nn.Linear(53, 48)
        self.frozen = nn.Linear(48, 48).requires_grad_(False)

    def forward(self, x, step):
        hidden = self.up(self.frozen(x)).tanh()
        return x + self.down(self.sometimes(hidden) if step % 2 else hidden)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(48, 30)

    def forward(self, step, rank):
        x = torch.randn(8, 48, generator=torch.Generator().manual_seed(10 * step + rank))
        x = x.to(ranks.device(), self.head.weight.dtype)
        for block in self.blocks:
            x = block(x, step)
        return (self.head(x).float() - 1).square().mean()


def sharded(shape=None, **options):
    shape = shape or (dist.get_world_size(),)
    mesh = init_device_mesh(ranks.device().type, shape, mesh_dim_names=("a", "b")[: len(shape)])
    model = Model()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def train(model, ranks_here, scale=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    for step in range(5):
        for rank in ranks_here:
            (model(step, rank) * scale / len(ranks_here)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(9, 0).item()


def by_columns(parameter):
    return Shard(1) if parameter.shape[1:] == (48,) else None


def train_sharded(formats, options, divide_by=None):
    model = sharded(**options)
    register_fsdp_collectives(model, **formats)
    if divide_by:
        for module in (*model.blocks, model):
            module.set_gradient_divide_factor(divide_by)
    return train(
        model, [dist.get_rank()], (divide_by or 1) / (dist.get_world_size() if divide_by else 1)
    )


@pytest.mark.parametrize(
    ("nodes", "options", "divide_by"),
    [
        (2, {}, None),
        (3, {}, None),
        (2, {"reshard_after_forward": 2}, None),
        (2, {"shard_placement_fn": by_columns}, None),
        (2, {}, 1.0),
    ],
)
def test_exact_collectives_train_as_one_process_would(nodes, options, divide_by):
    losses = ranks.run(nodes, 2, train_sharded, EXACT, options, divide_by)
    assert_close(losses, [train(Model(), range(2 * nodes))] * 2 * nodes, rtol=1e-5, atol=0)


def test_unequal_nodes_are_found_from_the_launcher():
    losses = ranks.run(2, (1, 2), train_sharded, EXACT, {})
    assert_close(losses, [train(Model(), range(3))] * 3, rtol=1e-5, atol=0)


def test_quantized_collectives_follow_the_loss_with_and_without_a_node_copy():
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    full, in_node = (
        ranks.run(2, 2, train_sharded, {}, {"mp_policy": policy, "reshard_after_forward": size})
        for size in (True, 2)
    )
    assert full == in_node == full[:1] * 4
    assert full[0] == pytest.approx(train(Model(), range(4)), rel=0.03)


def count_one_step():
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.bfloat16)
    model = sharded(mp_policy=policy, reshard_after_forward=2)
    exchange = register_fsdp_collectives(model)
    model(1, 0).backward()
    return exchange.take_traffic()


def test_the_bytes_are_those_that_zpp_core_predicts():
    parameters = list(Model().parameters())
    everything, trained = (
        predict_world_traffic([p.shape for p in some], Topology(2, 2))
        for some in (parameters, [p for p in parameters if p.requires_grad])
    )
    for traffic in ranks.run(2, 2, count_one_step):
        assert traffic.weight_bytes == everything.weight_bytes
        assert traffic.gradient_bytes == trained.gradient_bytes


def make_mistakes():
    model = sharded()
    last = dist.get_rank() == 3
    for given, formats, message in [
        (Model() if last else model, {}, "call fully_shard on it first"),
        (sharded((2, 2)), {}, "must be sharded over all ranks"),
        (model, {"weights": "int3"} if last else {}, "weights is 'int3'"),
        (model, {"gradients": "int8"} if last else {}, "but rank 3 .*gradients='int8'"),
    ]:
        with pytest.raises(ValueError, match=message):
            register_fsdp_collectives(given, **formats)
    register_fsdp_collectives(model)
    with pytest.raises(ValueError, match="custom collectives already"):
        register_fsdp_collectives(model)


def test_a_model_that_does_not_fit_is_refused_on_all_ranks():
    ranks.run(2, 2, make_mistakes)
