"""What the plug-in reads from FSDP2's internals is right on this torch, or else it is refused."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import ranks
from zpp_comm import register_fsdp_collectives

MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Model(nn.Module):
    """The vectors have small gradients, which would drown in a block of a matrix's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Parameter(torch.randn(65))
        self.matrix = nn.Parameter(torch.randn(63, 64))
        self.frozen = nn.Parameter(torch.randn(64, 64).bfloat16(), requires_grad=False)
        self.last = nn.Parameter(torch.randn(33))

    def forward(self, names):
        generator = torch.Generator().manual_seed(dist.get_rank())
        used = [getattr(self, name).float() for name in names]
        noises = [torch.randn(p.shape, generator=generator).to(p.device) for p in used]
        return sum((p * noise).sum() * 1e3**p.ndim for p, noise in zip(used, noises, strict=True))


def sharded(model, **options):
    return fully_shard(model, mesh=init_device_mesh(ranks.device().type, (2,)), **options)


def train_plainly(model):
    model(["first", "matrix", "last"]).backward()


def accumulate(model):
    model.set_requires_gradient_sync(False)
    model(["first", "matrix"]).backward()
    model.set_requires_gradient_sync(True)
    model(["matrix"]).backward()


def reduce_unused(model):
    model.set_reduce_scatter_unused_params(True)
    model(["matrix", "last"] if dist.get_rank() else ["first"]).backward()


def divide_by_three(model):
    model.set_gradient_divide_factor(3)
    train_plainly(model)


def gradients_of(train, *, plugs_in, narrow=False, **options):
    model = Model()
    if narrow:
        model.matrix.grad_dtype = torch.bfloat16
    sharded(model, **options)
    if plugs_in:
        register_fsdp_collectives(model, gradients="int8")
    else:
        model.set_force_sum_reduction_for_comms(True)  # gloo cannot multiply while it sums.
    train(model)
    return {n: p.grad.full_tensor() for n, p in model.named_parameters() if p.grad is not None}


def by_columns(parameter):
    return Shard(parameter.ndim - 1)


def compare_with_fsdp2():
    cases = [
        (train_plainly, {"narrow": True}),
        (train_plainly, {"shard_placement_fn": by_columns}),
        (accumulate, {"mp_policy": MIXED}),
        (divide_by_three, {}),
    ]
    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        cases.append((reduce_unused, {}))
    for train, options in cases:
        ours, theirs = (gradients_of(train, plugs_in=each, **options) for each in (True, False))
        error = (ours.pop("matrix") - theirs["matrix"]).norm() / theirs.pop("matrix").norm()
        assert error < 0.02, (train, options)
        assert_close(ours, theirs, rtol=1e-6, atol=0)


def test_vectors_stay_exact_and_matrices_close_however_fsdp2_packs_them():
    ranks.run(2, 1, compare_with_fsdp2)


@contextmanager
def reversing(name, lists):
    """FSDP2's function of this name gets its first `lists` arguments in reverse order."""
    original = getattr(_fsdp_param_group, name)

    def changed(*args, **kwargs):
        return original(*(each[::-1] for each in args[:lists]), *args[lists:], **kwargs)

    with mock.patch.object(_fsdp_param_group, name, changed):
        yield


@contextmanager
def reversing_weights():
    with reversing("foreach_all_gather", 1):
        original = _fsdp_param_group.foreach_all_gather_copy_out

        def copy_out(result, members, *args, **kwargs):
            return original(result, members[::-1], *args, **kwargs)

        with mock.patch.object(_fsdp_param_group, "foreach_all_gather_copy_out", copy_out):
            yield


@contextmanager
def renaming_the_state():
    original = FSDPModule._get_fsdp_state
    del FSDPModule._get_fsdp_state
    try:
        yield
    finally:
        FSDPModule._get_fsdp_state = original


def meet_other_torches():
    model = sharded(Model())
    for change, reason in [
        (reversing("foreach_reduce", 2), "buffer of gradients has another layout"),
        (reversing_weights(), "buffer of weights has another layout"),
        (renaming_the_state(), "_get_fsdp_state"),
    ]:
        with change, pytest.raises(RuntimeError, match=f"{reason}.*use a torch from 2.11"):
            register_fsdp_collectives(model)
    state = torch.get_rng_state()
    with torch.inference_mode():
        register_fsdp_collectives(model)
    assert torch.equal(state, torch.get_rng_state())


def test_an_fsdp2_with_other_internals_is_refused_and_the_model_is_left_as_it_was():
    ranks.run(2, 1, meet_other_torches)


def register_with_an_extension():
    model = sharded(Model())
    model.matrix._local_tensor.fsdp_pre_all_gather = None
    with pytest.raises(ValueError, match="define their own all-gather"):
        register_fsdp_collectives(model)


def test_weights_with_an_all_gather_of_their_own_are_refused():
    ranks.run(2, 1, register_with_an_extension)
