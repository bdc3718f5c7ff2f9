"""One-hop collectives on real processes, against sums in one process."""

import pytest
import torch
import torch.distributed as dist

import quant_cases
import ranks
from quant_cases import DTYPES, ERRORS, assert_same
from zpp_quant import QuantizedTensor, all_gather, all_reduce, quantize, reduce_scatter

LIMITS = {format: 1.6 * error for format, error in ERRORS.items()} | {"exact": 1e-6}
world_sizes = pytest.mark.parametrize("world_size", [1, 2, 3])


def randn(*shape, **options):
    return quant_cases.randn(*shape, **options).to(ranks.device())


def ones(*shape):
    return torch.ones(shape, device=ranks.device())


def error(actual, expected):
    assert actual.shape == expected.shape
    return (actual.float() - expected.float()).norm() / expected.float().norm()


def assert_identical(results):
    assert all(all(map(torch.equal, result, results[0])) for result in results)


def run_each_format():
    rank, size, shared = dist.get_rank(), dist.get_world_size(), []
    inputs = torch.stack([randn(size, 2305, seed=r) for r in range(size)])
    for format, limit in LIMITS.items():
        x, gathered, mine = inputs[rank].clone(), torch.empty_like(inputs), ones(2305)
        assert all_gather(gathered, x, format) is None
        reduce_scatter(mine, x, format)
        assert torch.equal(x, inputs[rank])
        all_reduce(x, format)
        assert limit / 2 * (format != "exact") <= error(gathered, inputs) < limit
        assert error(mine, inputs.sum(0)[rank]) < limit
        assert error(x, inputs.sum(0)) < limit
        shared += [gathered, x]
    return shared


@world_sizes
@pytest.mark.usefixtures("each_backend")
def test_results_are_within_the_error_of_the_format_and_identical_on_all_ranks(world_size):
    assert_identical(ranks.run(world_size, 1, run_each_format))


def run_awkward_tensors():
    rank, size, shared = dist.get_rank(), dist.get_world_size(), []
    for dtype in DTYPES:
        for shape in [(), (0,), (1,), (2,), (129,), (50, 7)]:
            inputs = torch.stack([randn(*shape, seed=r) + 5 for r in range(size)]).to(dtype)
            x = inputs[rank].clone().t().requires_grad_()
            gathered = ones(size, *shape, 2)[..., 0]
            all_gather(gathered, inputs[rank], "int8", 32, rounding="stochastic")
            all_reduce(x, "int8", op=dist.ReduceOp.AVG, rotate=True, rounding="stochastic")
            assert torch.allclose(gathered, inputs.float(), atol=0.1)
            assert torch.allclose(x.float(), inputs.float().mean(0).t(), atol=0.5)
            exact = inputs[rank].clone()
            all_reduce(exact, "exact")
            assert torch.allclose(exact, inputs.sum(0))
            shared += [gathered, x]
    # In place, as NCCL allows; and with a sum that only fp32 can hold.
    x = 60000 * ones(size, 100).half()
    reduce_scatter(x[rank], x, "int8", op=dist.ReduceOp.AVG)
    all_gather(x, x[rank], "int8")
    assert (x == 60000).all()
    return shared


@world_sizes
def test_any_size_dtype_and_layout_works(world_size):
    assert_identical(ranks.run(world_size, 1, run_awkward_tensors))


def reduce_an_infinity():
    x = ones(1024)
    x[700] = torch.inf if dist.get_rank() == 1 else 1
    all_reduce(x, "int4")
    return x


def test_an_infinity_on_one_rank_reaches_all_in_its_own_block():
    for x in ranks.run(3, 1, reduce_an_infinity):
        assert x.isnan().nonzero().view(-1).tolist() == list(range(640, 768))


def reduce_equal_inputs(options):
    torch.manual_seed(0)
    x, out = randn(4, 4096), ones(4096)
    reduce_scatter(out, x, "int4", **options)
    alone = quantize(x, "int4", **options).dequantize() - x
    return (out - 4 * x[dist.get_rank()]).norm() / alone[0].norm()


@pytest.mark.parametrize(
    "options", [{"rotate": True}, {"rounding": "stochastic"}, {"rounding": "stochastic", "seed": 1}]
)
def test_the_errors_of_different_senders_are_independent(options):
    assert ranks.run(4, 1, reduce_equal_inputs, options) == [pytest.approx(3**0.5, rel=0.1)] * 4


def gather_codes():
    rank, size = dist.get_rank(), dist.get_world_size()
    whole = quantize(randn(2 * size, 131).half(), "rot3", seed=7)
    joined = QuantizedTensor.empty(whole.shape, "rot3", device=ranks.device())
    stacked = QuantizedTensor.empty((size, 131), "rot3", device=ranks.device())
    all_gather(joined, whole.chunk(size)[rank])
    all_gather(stacked, whole[rank])
    assert_same(joined, whole)
    assert_same(stacked, whole[:size])


@world_sizes
def test_quantized_tensors_are_gathered_as_they_are(world_size):
    ranks.run(world_size, 1, gather_codes)


def overlap():
    def launch(**options):
        tensors = [randn(3, 1024, seed=3 * dist.get_rank() + i) for i in range(4)]
        handles = [
            all_reduce(tensors[0], "int4", **options),
            all_reduce(tensors[1], "int4", **options),
            reduce_scatter(tensors[2][0], randn(3, 1024), "int4", **options),
            all_gather(tensors[3], randn(1024), "int4", **options),
        ]
        return tensors, handles

    (expected, _), (tensors, handles) = launch(), launch(async_op=True)
    # In an order of each rank's own, with another collective in between.
    for index in range(4):
        if index == dist.get_rank():
            dist.barrier()
        assert handles[(index + dist.get_rank()) % 4].wait()
    assert all(handle.wait() for handle in handles)
    assert all(map(torch.equal, tensors, expected))
    return [handle.sent_bytes for handle in handles]


def test_handles_can_be_waited_for_in_any_order_and_count_their_bytes():
    message = 1024 * 4.25 / 8
    assert ranks.run(3, 1, overlap) == [[4 * message] * 2 + [2 * message] * 2] * 3


def launch_before_the_peer():
    other, out = dist.new_group(), ones(2, 128)
    if dist.get_rank() == 1:
        dist.barrier(other)
    handle = all_gather(out, ones(128), "int8", async_op=True, check=False)
    if dist.get_rank() == 0:
        dist.barrier(other)
    handle.wait()
    assert torch.allclose(out, ones())


def test_an_unchecked_launch_does_not_wait_for_peers():
    ranks.run(2, 1, launch_before_the_peer, backend="gloo")  # NCCL forbids these orders.


def use_a_subgroup():
    group, x = dist.new_group([1, 2]), dist.get_rank() * ones(300)
    if dist.get_rank() == 0:
        with pytest.warns(UserWarning, match="not in the group"):
            all_reduce(x, "int8", group=group)
    else:
        all_reduce(x, "int8", group=group)
    return x.mean().item()


def test_a_subgroup_leaves_other_ranks_alone():
    assert ranks.run(3, 1, use_a_subgroup) == pytest.approx([0, 3, 3])


def disagree():
    x, out, q = ones(300), ones(900), quantize(ones(100), "int8")
    for call, message in [
        (lambda: all_reduce(x[:299], "int8"), "rank 0 .* 300 elements.* rank 1 .* 299 elements"),
        (lambda: all_reduce(x, "int4"), "as int8.*as int4"),
        (lambda: all_reduce(x, "int8", rotate=True), "rotate=False.*rotate=True"),
        (lambda: all_reduce(x, "int8", op=dist.ReduceOp.AVG), "for the mean"),
        (lambda: all_gather(out, x, "int8"), "called all_reduce.*called all_gather"),
        (lambda: all_reduce(x, "int5"), "format is 'int5'"),
        (lambda: all_reduce(x, "exact", rotate=True), "have no effect"),
        (lambda: all_reduce(x, "int8", op=dist.ReduceOp.MAX), "must be ReduceOp.SUM or"),
        (lambda: all_reduce(x.long(), "int8"), "x is torch.int64"),
        (lambda: all_reduce(None, "int8"), "x is a NoneType"),
        (lambda: all_reduce(x.to("meta"), "int8"), "x is on meta"),
        (lambda: all_reduce(x[:1].expand(300), "int8"), "expanded view"),
        (lambda: all_gather(out, x), "format is missing"),
        (lambda: all_gather(out[1:], x, "int8"), "out has 899 elements"),
        (lambda: all_gather(out, q), "out must be one too"),
        (lambda: all_gather(quantize(x, "int8"), q), "whole blocks"),
        (lambda: reduce_scatter(x[1:], out, "int8"), "3 times the 299"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call() if dist.get_rank() == 1 else all_reduce(x, "int8")
        assert (x == 1).all()
    all_reduce(x, "int8")
    assert torch.allclose(x, 3 * ones())


def test_a_mistake_on_one_rank_raises_on_all_and_the_group_still_works():
    ranks.run(3, 1, disagree)
