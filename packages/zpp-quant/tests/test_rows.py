"""Quantized data can be cut and joined along dimension 0."""

import numpy as np
import pytest
import torch

from quant_cases import assert_same, formats, randn
from zpp_quant import QuantizedTensor, _backends, quantize

ROWS = [
    2,
    -1,
    np.int64(3),
    slice(1, 4),
    slice(None, None, 2),
    slice(4, 2),
    [4, 0, 0, -2],
    [],
    range(3),
    np.array([1, 3]),
    torch.tensor(1),
    torch.tensor([[1, 2], [6, 1]]).t(),
    torch.tensor([3, 1], dtype=torch.int32),
    torch.arange(7) > 3,
]


@formats
@pytest.mark.parametrize("shape", [(7, 201), (7, 2, 33)])
def test_chosen_rows_decode_to_the_rows_of_the_whole(format, shape):
    q = quantize(randn(*shape).bfloat16(), format, 64)
    for rows in ROWS:
        expected = q.dequantize()[rows]
        assert torch.equal(q[rows].dequantize(), expected)
        assert torch.equal(
            q.dequantize(rows=rows, out=torch.empty_like(expected).contiguous()), expected
        )


def test_only_the_rows_asked_for_are_decoded(monkeypatch):
    q, sizes = quantize(randn(1000, 128), "nf4"), []
    monkeypatch.setattr(_backends, "run", lambda job: sizes.append(job.values.numel()))
    q.dequantize(rows=torch.tensor([5, 900]))
    assert sizes == [256]


@formats
def test_cutting_and_joining_commute_with_quantizing(format):
    x = randn(7, 201)
    q = quantize(x, format)
    for cut in (
        lambda t: t.chunk(3),
        lambda t: torch.chunk(t, 3, dim=0),
        lambda t: torch.split(t, [1, 0, 6]),
    ):
        for part, values in zip(cut(q), cut(x), strict=True):
            assert_same(part, quantize(values, format))
        assert_same(torch.cat(cut(q)), q)
    assert [row.shape for row in q] == [(201,)] * 7


@pytest.mark.parametrize("format", ["int8", "nf4", "fp6_e3m2"])
def test_one_dimension_is_cut_and_joined_at_blocks(format):
    q = quantize(randn(301), format, 64)
    assert torch.equal(q[128:199].dequantize(), q.dequantize()[128:199])
    assert_same(torch.cat(q.split(128)), q)


def test_a_slice_shares_memory_and_follows_a_new_seed():
    x, whole = randn(4, 128), quantize(randn(4, 128, seed=1), "rot2", seed=1)
    view, copy = whole[1:][:2], whole[[1, 2]]
    before = copy.dequantize()
    quantize(x, "rot2", seed=2, out=whole)
    assert torch.equal(view.dequantize(), whole.dequantize()[1:3])
    assert torch.equal(copy.dequantize(), before)
    quantize(-x[1:3], "rot2", seed=2, out=view)
    assert_same(whole[1:3], quantize(-x[1:3], "rot2", seed=2))
    with pytest.raises(ValueError, match=r"out is a view .* must keep its rotation"):
        quantize(x[1:3], "rot2", seed=3, out=view)


def test_an_empty_tensor_can_be_filled_piece_by_piece():
    x, options = randn(6, 100).bfloat16(), {"rotate": True, "seed": 3}
    whole = QuantizedTensor.empty(x.shape, "int4", dtype=x.dtype, **options)
    for values, piece in zip(x.split(4), whole.split(4), strict=True):
        quantize(values, "int4", out=piece, **options)
    assert_same(whole, quantize(x, "int4", **options))


def other(*shape, format="int4", **options):
    return quantize(randn(*shape), format, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: q[:, :128], "only dimension 0"),
        (lambda q: q[...], "only dimension 0"),
        (lambda q: q[True], "only dimension 0"),
        (lambda q: q[4], "out of bounds"),
        (lambda q: q.dequantize(rows=[0, 4]), "out of bounds"),
        (lambda q: q.dequantize(rows=[0.5]), "rows is torch.float32"),
        (lambda q: q[torch.ones(4, 128, dtype=torch.bool)], "must have one dimension"),
        (lambda q: q.chunk(2, dim=1), "only along 0"),
        (lambda q: other()[0], "has no rows"),
        (lambda q: q[0][64:], "multiple of its block size, 128"),
        (lambda q: q[0].dequantize(rows=[1]), "has no rows"),
        (lambda q: other(256, rotate=True)[128:], "signs depend on the position"),
        (lambda q: torch.cat([q, q], dim=1), "only along 0"),
        (lambda q: torch.cat([q, q.dequantize()]), "a Tensor cannot be joined"),
        (lambda q: torch.cat([q, other(4, 255)]), "differ in no other"),
        (lambda q: torch.cat([q, other(4, 256, format="nf4")]), "format int4 and another nf4"),
        (lambda q: torch.cat([other(1, 8, rotate=True, seed=s) for s in (1, 2)]), "seed 1 and"),
        (lambda q: torch.cat([other(100), other(128)]), "whole blocks of 128"),
        (lambda q: torch.cat([other(128, rotate=True)] * 2), "not rotated"),
    ],
)
def test_what_would_need_quantizing_again_is_refused(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(other(4, 256))
