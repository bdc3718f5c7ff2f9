"""Several prepared models in one loss, on ranks that take different paths through them."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ranks
from loops import EXACT, SMALL, sgd, weights
from models import Place, RandomRoutes, batch, error
from zpp_train import Config, gathered, prepare, resume, save
from zpp_train._runtime.prepare import prepare_with


class Part(RandomRoutes):
    def forward(self, x, place):
        for index in self.route(place):
            x = self.blocks[index](x)
        return self.stem(x)


def adversarial(first, second, place):
    return error(second(first(batch(place), place), place._replace(micro_batch=7)))


def interleaved(first, second, place):
    """The ranks call the models in different orders, and one leaves a model out."""
    x = batch(place)
    order = [[first, second, first], [second, first], [first], [second, second, first]][place.rank]
    for number, model in enumerate(order):
        x = model(x, place._replace(micro_batch=number))
    return error(x)


def trained(loss_of, ways=None):
    torch.manual_seed(0)
    models = [Part(), Part()]
    optimizers = [sgd(model) for model in models]
    own = range(4) if ways is None else [dist.get_rank()]
    for at, (layout, stage) in enumerate(ways or ()):
        config = Config(layout=layout, stage=stage, accumulation_steps=1, **EXACT)
        optimizers[at] = prepare_with(models[at], optimizers[at], config, SMALL)[1]
    for step in range(4):
        loss = sum(loss_of(*models, Place(step, 0, rank)) for rank in own) / len(own)
        optimizers[0].backward(loss) if ways and step % 2 else loss.backward()
        if ways and loss_of is adversarial:
            dist.all_reduce(loss.detach())
        optimizers[0].step()
        if step != 1:  # As in a GAN, the second model drops that step's gradients.
            optimizers[1].step()
        for model in models:
            model.zero_grad()
    return [weights(model) for model in models]


@pytest.mark.parametrize(
    ("loss_of", "ways"),
    [
        (adversarial, [("node", 3), ("node", 3)]),
        (adversarial, [("node", 3), ("node", 2)]),
        (adversarial, [("node", 2), ("world", 3)]),
        (adversarial, [("world", 3), ("node", 3)]),
        (interleaved, [("node", 3), ("node", 3)]),
        (interleaved, [("node", 2), ("node", 2)]),
        (interleaved, [("node", 0), ("node", 3)]),
        (interleaved, [("world", 3), ("world", 3)]),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(f"{a}{b}" for a, b in value),
)
def test_they_train_as_in_one_process(loss_of, ways):
    assert_close(ranks.run(2, 2, trained, loss_of, ways), [trained(loss_of)] * 4)


def steps_in_another_order():
    models = [Part(), Part()]
    optimizers = [prepare_with(m, sgd(m), Config(**EXACT), SMALL)[1] for m in models]
    with pytest.raises(RuntimeError, match="for another model"):
        optimizers[dist.get_rank()].step()


def test_ranks_that_step_different_models_raise():
    ranks.run(1, 2, steps_in_another_order)


def frozen_in_turn(folder, stage=None):
    torch.manual_seed(0)
    models = [Part(), Part()]
    optimizers = [sgd(model) for model in models]
    own = range(2) if stage is None else [dist.get_rank()]
    for at in range(2) if stage else ():
        optimizers[at] = prepare(models[at], optimizers[at], Config(stage=stage, **EXACT))[1]
    for step in range(5):
        for at, model in enumerate(models):
            model.requires_grad_(at == step % 2)
        (sum(adversarial(*models, Place(step, 0, rank)) for rank in own) / len(own)).backward()
        optimizers[step % 2].step()
        models[step % 2].zero_grad()
        if stage and step == 2:  # Its momentum must be saved, although it is frozen just now.
            with gathered(models[1], optimizers[1]):
                assert models[1].stem.weight.dtype == torch.float32
            save(folder, models[1], optimizers[1])
            resume(folder, models[1], optimizers[1])
    return [weights(model) for model in models]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_whole_model_can_be_frozen_while_the_other_trains(stage, tmp_path):
    assert_close(ranks.run(1, 2, frozen_in_turn, tmp_path, stage), [frozen_in_turn(None)] * 2)
