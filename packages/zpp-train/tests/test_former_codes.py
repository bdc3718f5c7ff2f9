"""The first release had four-bit embeddings, no gains, and dense experts. Its state still loads."""

import logging
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import ranks
import zpp_quant
from former_codes_job import FOLDER, Model, prepared, step
from test_export import zpp
from test_frozen_base import warns
from zpp_train import full_state_dict, load, resume, save


def former(steps):
    """In plain PyTorch, with the weights rounded as that release did."""
    model = Model()
    for layer in (model.tokens, *model.blocks):
        layer.weight.copy_(zpp_quant.quantize(layer.weight, "nf4").dequantize())
    optimizer = torch.optim.SGD([model.adapter], 1, momentum=0.9)
    for _ in range(steps):
        step(model, optimizer)
    return model.state_dict()


def go_on(folder, settings):
    job = prepared(seed=9, **settings)
    step(*job)
    with warns(None):
        resume(FOLDER / "whole", *job)
    step(*job)
    save(folder, *job)
    again = prepared(seed=9, **settings)
    resume(folder, *again)
    step(*again)
    return full_state_dict(*job), full_state_dict(*again)


@pytest.mark.parametrize(
    ("topology", "settings"), [((2, 2), {"layout": "world"}), ((1, 2), {"stage": 2})]
)
def test_a_whole_checkpoint_goes_on_over_its_own_codes(topology, settings, tmp_path):
    states = ranks.run(*topology, go_on, tmp_path, settings)[0]
    assert_close(states, (former(2), former(3)), rtol=1e-6, atol=1e-7)


def refuse_then_resume_adapter():
    job = prepared()
    before = full_state_dict(*job)
    with mock.patch.object(logging.getLogger("zpp"), "warning") as warning:
        resume(FOLDER / "adapter", *job)
    model, optimizer = prepared()
    model.register_buffer("extra", torch.zeros(1))
    with pytest.raises(ValueError, match="buffer extra is absent"):
        load(FOLDER / "whole", model, optimizer)
    del model.extra
    assert_close(full_state_dict(model, optimizer), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="the same frozen formats"):
        load(FOLDER / "whole", *prepared(frozen_embeddings="int8"))
    return before, full_state_dict(*job), str(warning.call_args_list)


def test_an_adapter_goes_on_over_new_codes_with_a_warning_and_a_refusal_changes_nothing():
    before, after, warnings = ranks.run(1, 2, refuse_then_resume_adapter)[0]
    assert "Training goes on over today" in warnings
    assert_close(after, before | {"adapter": former(1)["adapter"]}, rtol=1e-6, atol=1e-7)


def test_an_export_has_the_former_weights(tmp_path):
    zpp("export", FOLDER / "whole", tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), former(1), rtol=1e-6, atol=1e-7)


def test_a_state_dict_loads_into_layers_that_were_quantized_by_the_same_call():
    zpp_quant.quantize_frozen(model := Model(seed=9), "nf4")
    model.load_state_dict(torch.load(FOLDER / "state.pt"))
    zpp_quant.dequantize_frozen(model)
    assert_close(model.state_dict(), former(0), rtol=0, atol=0)
    assert model.head.weight is model.tokens.weight
