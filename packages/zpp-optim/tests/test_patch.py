"""On stand-ins with the real classes' names and members. `nox -s deepspeed` has the real one."""

import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ranks
from zpp_optim import patch_fp16_optimizer

pytestmark = pytest.mark.filterwarnings("error")


def with_gradient(*values, **marks):
    parameter = nn.Parameter(torch.zeros(len(values), device=ranks.device()))
    parameter.grad = parameter.new_tensor(values) if values else None
    vars(parameter).update(marks)
    return parameter


class FP16_Optimizer:
    def __init__(self, parameters):
        self.fp16_groups, self.fp32_from_fp32_groups = [parameters[:1]], [parameters[1:]]
        self.optimizer, self.overflow = torch.optim.SGD(parameters), False

    def _check_overflow(self):
        raise AssertionError("not patched")

    def clip_master_grads(self, max_norm, norm_type=2):
        return "unpatched"


class DeepSpeedZeroOptimizer:
    def __init__(self, parameters, model_group=None):
        self.bit16_groups = [parameters]
        self.averaged_gradients = {0: [parameter.grad for parameter in parameters]}
        self.dp_process_group = dist.new_subgroups(1)[0]
        self.model_parallel_group, self.model_parallel_rank = model_group, dist.get_rank()

    def has_overflow_serial(self, params):
        raise AssertionError("not patched")

    def has_overflow_partitioned_grads_serial(self):
        raise AssertionError("not patched")

    def get_grad_norm_direct(
        self, gradients, params, norm_type=2, process_group=None, expert_parallel_group=None
    ):
        return "unpatched"


def test_a_megatron_subclass_clips_without_model_parallelism_and_with_none_gradients():
    parameters = [with_gradient(3), with_gradient(), with_gradient(4)]
    optimizer = type("Mine", (FP16_Optimizer,), {})(parameters)
    assert patch_fp16_optimizer(patch_fp16_optimizer(optimizer)) is optimizer
    optimizer._check_overflow()
    assert optimizer.clip_master_grads(1) == 5
    assert [parameters[0].grad.item(), parameters[2].grad.item()] == pytest.approx([0.6, 0.8])
    assert optimizer.clip_master_grads(1, norm_type=math.inf) == "unpatched"
    parameters[2].grad.fill_(math.nan)
    optimizer._check_overflow()
    assert (optimizer.overflow, optimizer.clip_master_grads(1)) == (True, -1)


def test_a_patched_method_that_ran_out_of_memory_can_be_called_again():
    parameters = [with_gradient(3), with_gradient(4)]
    optimizer = patch_fp16_optimizer(FP16_Optimizer(parameters))
    for call in (optimizer._check_overflow, lambda: optimizer.clip_master_grads(1)):
        failure = mock.patch.object(torch, "stack", side_effect=torch.OutOfMemoryError)
        with failure, pytest.raises(torch.OutOfMemoryError):
            call()
        call()
    assert [parameter.grad.item() for parameter in parameters] == pytest.approx([0.6, 0.8])


def split_and_whole():
    """The whole model's gradient is (1, 2) split over two ranks, and 2 on both."""
    split = with_gradient(1 + dist.get_rank(), model_parallel=True)
    return [split, with_gradient(2), with_gradient(), with_gradient(9, ds_pipe_replicated=True)]


def megatron_in_parallel(source):
    mpu = SimpleNamespace(
        get_model_parallel_rank=dist.get_rank, get_model_parallel_group=lambda: dist.group.WORLD
    )
    optimizer = FP16_Optimizer(parameters := split_and_whole())
    with pytest.warns(UserWarning, match="neither tensor_group nor mpu"):
        patch_fp16_optimizer(optimizer)
    assert optimizer.clip_master_grads(1) == "unpatched"
    if source == "module":
        sys.modules[__name__].mpu = mpu
    options = {"group": {"tensor_group": dist.group.WORLD}, "mpu": {"mpu": mpu}}.get(source, {})
    patch_fp16_optimizer(optimizer, **options)
    assert optimizer.clip_master_grads(100) == 3
    parameters[1].grad.fill_(math.inf if dist.get_rank() else 0)
    optimizer._check_overflow()
    assert optimizer.overflow


@pytest.mark.parametrize("source", ["group", "mpu", "module"])
def test_megatrons_norm_and_overflow_span_the_model_parallel_group(source):
    ranks.run(1, 2, megatron_in_parallel, source, fresh=True)


def deepspeed_in_parallel(is_older):
    if is_older:
        DeepSpeedZeroOptimizer.get_grad_norm_direct = lambda self, gradients, params, norm_type=2: (
            "unpatched"
        )
    parameters = split_and_whole()
    optimizer = patch_fp16_optimizer(DeepSpeedZeroOptimizer(parameters, dist.group.WORLD))
    gradients = optimizer.averaged_gradients[0]
    for norm, overflow in ((3, False), (-1, True)):
        assert optimizer.get_grad_norm_direct(gradients, parameters) == norm
        assert optimizer.has_overflow_serial(parameters).tolist() == [overflow]
        assert optimizer.has_overflow_partitioned_grads_serial().tolist() == [overflow]
        gradients[0].fill_(math.inf)
    assert optimizer.get_grad_norm_direct(gradients, parameters, 1) == "unpatched"
    with pytest.raises(ValueError, match="knows its groups"):
        patch_fp16_optimizer(optimizer, tensor_group=dist.group.WORLD)


@pytest.mark.parametrize("is_older", [False, True])
def test_deepspeeds_norm_counts_each_parameter_once(is_older):
    ranks.run(1, 2, deepspeed_in_parallel, is_older, fresh=True)


class OtherSignature(FP16_Optimizer):
    def clip_master_grads(self, max_norm, norm_type=2, scale=1):
        return "unpatched"


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (OtherSignature, r"clip_master_grads\(max_norm, norm_type=2, scale=1\)"),
        (torch.optim.SGD, "neither"),
    ],
)
def test_what_is_not_known_comes_back_unchanged_with_a_warning(kind, message):
    optimizer = kind([with_gradient(1)])
    before = dict(vars(optimizer))
    with pytest.warns(UserWarning, match=message):
        assert patch_fp16_optimizer(optimizer) is optimizer
    assert vars(optimizer) == before


def test_a_subclass_keeps_its_own_method():
    class Mine(FP16_Optimizer):
        def clip_master_grads(self, max_norm, norm_type=2):
            return "mine"

    with pytest.warns(UserWarning, match="Mine has its own clip_master_grads"):
        optimizer = patch_fp16_optimizer(Mine([with_gradient(math.inf)]))
    optimizer._check_overflow()
    assert (optimizer.overflow, optimizer.clip_master_grads(1)) == (True, "mine")
