"""With nothing quantized, zpp is plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import models
import ranks
from loops import (
    EXACT,
    Recipe,
    assert_equals_one_process,
    loss_at,
    prepared,
    sgd,
    take_step,
    weights,
    with_plain_torch,
)
from models import Place
from zpp_train import Config, prepare


@pytest.mark.parametrize("topology", [(1, 1), (1, 2), (2, 1), (2, 2), (3, 2)], ids=str)
@pytest.mark.parametrize(
    "recipe",
    [Recipe(models.Plain), Recipe(models.Plain, sgd, overlap=False, max_grad_norm=None)],
    ids=["adamw-clipped", "sgd"],
)
def test_any_topology_trains_rank_zeros_weights_as_one_process_would(topology, recipe):
    history = assert_equals_one_process(*topology, recipe)[0]
    assert history[0]["norm"] > 0.5  # so clipping had something to do


@pytest.mark.parametrize(
    "model",
    [
        models.BlockOnOneRank,
        models.BlockInLastMicroBatch,
        models.BlockNeverUsed,
        models.BlockCalledThreeTimes,
        models.BranchesInsideBlocks,
        models.RandomRoutes,
        models.Checkpointed,
        models.CheckpointedReentrant,
        models.DictOutputs,
        models.NoneOutputs,
        models.NoneFromTheRoot,
        models.AuxiliaryLosses,
        models.LossOnAnInnerActivation,
        models.InPlaceOnViews,
        models.TinyParameters,
        models.Tied,
        models.PartlyFrozen,
        models.Convolutional,
    ],
)
def test_awkward_models_train_as_one_process_would(model):
    assert_equals_one_process(2, 2, Recipe(model))


@pytest.mark.parametrize("model", [models.TinyParameters, models.RandomRoutes])
@pytest.mark.parametrize("topology", [(1, 4), (4, 1)], ids=str)
def test_empty_shards_and_diverging_ranks_work_on_four_ranks(model, topology):
    assert_equals_one_process(*topology, Recipe(model, sgd))


@pytest.mark.parametrize("model", [models.RandomRoutes, models.NoneFromTheRoot])
def test_plain_backward_works_too(model):
    assert_equals_one_process(2, 2, Recipe(model, plain_backward=True, overlap=False))


@pytest.mark.parametrize("topology", [(1, 1), (2, 2)], ids=str)
def test_extra_forwards_leave_no_stale_weights(topology):
    assert_equals_one_process(*topology, Recipe(models.Plain, evaluate=True))


def test_one_node_quantizes_nothing_by_default():
    assert_equals_one_process(1, 2, Recipe(models.Plain, config={"precision": "fp32"}))


ONE_STEP = Recipe(models.RandomRoutes, sgd, steps=1)


def discard_then_step():
    model, optimizer = prepared(ONE_STEP)
    loss_at(model, Place(7, 0, dist.get_rank())).backward()
    if dist.get_rank() == 0:
        loss_at(model, Place(8, 0, 0))  # the other ranks are in zero_grad() by now
    optimizer.zero_grad()
    take_step(model, optimizer, 0, micro_batches=2)
    return weights(model)


def scheduler_from_before_prepare():
    torch.manual_seed(0)
    model = ONE_STEP.model()
    inner = torch.optim.SGD(model.parameters(), lr=0.4, momentum=0.9, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.25)
    model, optimizer = prepare(model, inner, Config(max_grad_norm=0.5, **EXACT))
    optimizer.step()  # with no gradients, it must change nothing
    scheduler.step()
    take_step(model, optimizer, 0, micro_batches=2)
    return weights(model)


def uneven_micro_batches():
    model, optimizer = prepared(Recipe(ONE_STEP.model, sgd, overlap=False))
    places = [Place(0, micro_batch, rank) for rank in range(4) for micro_batch in range(2)]
    for place in (places[:5], [], places[5:6], places[6:])[dist.get_rank()]:
        optimizer.backward(loss_at(model, place))
    optimizer.step()
    return weights(model)


@pytest.mark.parametrize(
    "loop", [discard_then_step, scheduler_from_before_prepare, uneven_micro_batches]
)
def test_unusual_loops_take_the_same_step(loop):
    expected = with_plain_torch(ONE_STEP, 4)[0][0]["weights"]
    assert_close(ranks.run(2, 2, loop), [expected] * 4, rtol=0, atol=1e-6)


def evaluate_unevenly():
    model, optimizer = prepared(Recipe(models.Plain))
    count = torch.zeros(())
    with torch.no_grad():
        for step in range(dist.get_rank()):
            count += loss_at(model, Place(step, 0, 0)).isfinite()
    optimizer.zero_grad()
    dist.all_reduce(count)
    return count.item()


def test_zero_grad_waits_for_ranks_with_more_to_evaluate():
    assert ranks.run(2, 2, evaluate_unevenly) == [6] * 4


def penalize_a_sharded_weight():
    recipe = Recipe(models.Plain, sgd, max_grad_norm=None)
    model, optimizer = prepared(recipe)
    before = weights(model)["head.weight"]
    optimizer.backward(model.head.weight.square().sum().full_tensor() / 2)
    optimizer.step()
    assert_close(weights(model)["head.weight"], before * (1 - 0.1 * 1.01))


def test_a_loss_on_the_sharded_parameters_themselves_is_not_lost():
    ranks.run(2, 2, penalize_a_sharded_weight)


class HuggingFace(torch.nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=models.WIDTH,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=2,
            num_attention_heads=2,
            tie_word_embeddings=True,
        )
        self.llama = transformers.LlamaForCausalLM(config)

    def forward(self, x, place):
        return self.llama(x.argmax(-1), labels=x.argmax(-1)).loss


def test_a_hugging_face_model_trains_as_one_process_would():
    pytest.importorskip("transformers")
    assert_equals_one_process(2, 2, Recipe(HuggingFace, sgd, steps=2))
