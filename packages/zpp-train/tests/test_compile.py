"""torch.compile of the model or of its blocks, before or after `prepare`."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
import zpp_train
from loops import EXACT, sgd, weights
from models import WIDTH, Block, Plain

# It traces forward and backward as Inductor does, and builds no kernels.
BACK_END = "aot_eager"


def the_model(model, backend, stage):
    return torch.compile(model, backend=backend, fullgraph=stage < 3)


def wrapped_blocks(model, backend, stage):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend=backend)
    return model


def whole_blocks(model, backend, stage):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend=backend, fullgraph=True)
    return model


def blocks_in_place(model, backend, stage):
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def trained(before=None, after=None, stage=None, folder=None):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(BACK_END)(graph, inputs)

    torch.compiler.reset()
    torch.manual_seed(0)
    model, batches = Plain(), torch.randn(2, 5, WIDTH)
    optimizer = sgd(model)
    if stage is not None:
        model = before(model, counting, stage) if before else model
        model, optimizer = zpp_train.prepare(
            model, optimizer, zpp_train.Config(stage=stage, **EXACT)
        )
        model = after(model, counting, stage) if after else model
        batches = batches[dist.get_rank(), None]
    for _ in range(2):
        for rows in (5, 3):  # The second size is compiled while zpp holds gradients.
            (sum(model(x[:rows], None) for x in batches) / len(batches)).backward()
        optimizer.step()
        model.zero_grad()
    if stage is not None:
        assert any("linear" in graph.code for graph in graphs)
        zpp_train.save(folder, model, optimizer)
        zpp_train.resume(folder, model, optimizer)
    return list(weights(model).values())


@pytest.mark.parametrize(
    ("before", "after", "stage"),
    [
        (the_model, None, 3),
        (None, the_model, 3),
        (None, the_model, 2),
        (whole_blocks, None, 3),
        (None, wrapped_blocks, 3),
        (None, blocks_in_place, 3),
    ],
)
def test_it_trains_and_resumes_as_the_eager_model(before, after, stage, tmp_path):
    actual = ranks.run(1, 2, trained, before, after, stage, tmp_path, backend="gloo")
    assert_close(actual, [trained()] * 2)


def hooked_layers():
    graphs, calls = [], []
    torch.compiler.reset()
    model = torch.nn.Sequential(*(Block() for _ in range(4)))
    model[1].up.register_forward_hook(lambda *_: calls.append(1))
    model, _ = zpp_train.prepare(model, sgd(model))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.ones(2, WIDTH, dtype=torch.bfloat16, requires_grad=True) + 1)
    return len(calls), sum("linear" in graph.code for graph in graphs)


def test_blocks_share_one_graph_unless_their_hooks_differ():
    assert ranks.run(1, 1, hooked_layers, backend="gloo") == [(1, 2)]
