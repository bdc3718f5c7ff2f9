"""The engine, the Trainer and the Accelerator on a node of two ranks and a node of one."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DataLoader

import ranks
import test_engine
import zpp_train
from example_runs import fresh_accelerate
from loops import EXACT, sgd, weights
from models import Place, Plain, batch
from test_accelerator import maker
from test_trainer import trainer_of
from zpp_train import Config

SAMPLES = 1, 1, 3


def own_loss(model, step, rank):
    place = Place(step, 0, rank)
    return model(batch(place, ranks.device())[: SAMPLES[rank]], place)


def with_own_loaders():
    rank, found = dist.get_rank(), []
    with pytest.raises(ValueError, match="train_micro_batch_size_per_gpu"):
        test_engine.initialize(
            model=(model := Plain()),
            optimizer=sgd(model),
            config={"train_micro_batch_size_per_gpu": SAMPLES[rank]},
        )
    torch.manual_seed(0)
    config = {"gradient_clipping": 0, **test_engine.STAGE_3}
    engine, optimizer, *_ = zpp_train.initialize(None, model := Plain(), sgd(model), config=config)
    optimizer.set_batch_size(SAMPLES[rank])
    for step in range(2):
        engine.backward(own_loss(engine, step, rank))
        engine.step()
    found.append(weights(model))

    with fresh_accelerate():
        accelerator = maker(zpp_train.Accelerator)(zpp_config=Config(stage=0, **EXACT))
        with pytest.raises(ValueError, match="a prepared loader's batch_size"):
            accelerator.prepare(DataLoader(range(20), SAMPLES[rank]))
        torch.manual_seed(0)
        model, optimizer = accelerator.prepare(model := Plain(), sgd(model))
        optimizer.set_batch_size(SAMPLES[rank])
        for step in range(2):
            accelerator.backward(own_loss(model, step, rank))
            optimizer.step()
            optimizer.zero_grad()
        return [*found, weights(model)]


def test_different_batch_sizes_are_weighted_when_declared_and_refused_where_zpp_cuts_the_data():
    torch.manual_seed(0)
    optimizer = sgd(model := Plain())
    for step in range(2):
        inputs = [batch(Place(step, 0, rank))[:count] for rank, count in enumerate(SAMPLES)]
        model(torch.cat(inputs), Place(step, 0, 0)).backward()
        optimizer.step()
        optimizer.zero_grad()
    found = ranks.run(2, (2, 1), with_own_loaders)
    assert_close(found, [[weights(model)] * 2] * 3, rtol=1e-5, atol=1e-5)


def with_the_trainer(folder):
    """A plain outer step after each step of SGD is a synchronous step, if the weights are right."""
    with pytest.raises(ValueError, match="per_device_train_batch_size"):
        trainer_of(folder, None, per_device_train_batch_size=SAMPLES[dist.get_rank()])
    options = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 1, "warmup_steps": 0}
    options |= {"eval_strategy": "no", "save_strategy": "no", "learning_rate": 1}
    local = Config(**EXACT, stage=2, local_steps=1, outer_lr=1, outer_momentum=0)
    found = []
    for config in (Config(**EXACT), local):
        trainer = trainer_of(folder, config, **options)
        full = [{"input_ids": row["input_ids"]} for row in trainer.train_dataset]
        trainer.train_dataset = [row | {"labels": row["input_ids"]} for row in full]
        trainer.train()
        # The changes of the hidden matrices are evened out.
        found.append({name: p for name, p in weights(trainer.model).items() if "proj" not in name})
    return found


def test_the_trainer_scales_each_nodes_loss_by_its_own_ranks(tmp_path):
    for synchronous, local in ranks.run(2, (2, 1), with_the_trainer, tmp_path):
        assert_close(local, synchronous, rtol=1e-5, atol=1e-5)
