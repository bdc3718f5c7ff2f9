import copy
import pickle
import struct
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from quant_cases import DTYPES, ROTATING, assert_same, formats, randn
from zpp_quant import QuantizedTensor, quantize
from zpp_quant._formats import FORMATS

unpack = QuantizedTensor.unpack


@given(
    st.sampled_from(list(FORMATS)),
    st.lists(st.integers(0, 5) | st.just(131), max_size=3),
    st.sampled_from(DTYPES),
    st.integers(5, 12),
    st.none() | st.integers(0, 2**64 - 1),
    st.integers(0, 3),
)
def test_unpacking_gives_what_was_packed_at_any_alignment(
    format, shape, dtype, power, seed, offset
):
    rotate = seed is not None or format in ROTATING
    q = quantize(randn(*shape).to(dtype), format, 1 << power, rotate=rotate, seed=seed)
    packed = q.pack()
    assert (packed.dtype, packed.ndim) == (torch.uint8, 1)
    moved = torch.frombuffer(
        bytearray(offset) + packed.numpy().tobytes(), dtype=torch.uint8, offset=offset
    )
    for buffer in (
        moved,
        packed.repeat_interleave(2)[::2],
        torch.cat((packed[:offset], packed))[offset:],
    ):
        assert_same(unpack(buffer), q)


def test_it_survives_safetensors_and_pickle(tmp_path):
    tensors = {format: quantize(randn(3, 131).half(), format) for format in FORMATS}
    save_file({name: q.pack() for name, q in tensors.items()}, tmp_path / "file")
    for name, buffer in load_file(tmp_path / "file").items():
        assert torch.equal(unpack(buffer).dequantize(), tensors[name].dequantize())
    q = tensors["rot2"][1:]
    assert_same(pickle.loads(pickle.dumps(q)), q)
    assert_same(copy.deepcopy(q), q)


def test_torch_load_needs_only_the_public_class_allowed(tmp_path):
    q = quantize(randn(3, 131), "rot2", seed=1)
    torch.save(q, tmp_path / "file")
    assert b"zpp_quant._" not in (tmp_path / "file").read_bytes()
    with torch.serialization.safe_globals([QuantizedTensor]):
        assert_same(torch.load(tmp_path / "file"), q)


def test_an_unpacked_tensor_cannot_get_a_seed_that_its_header_lacks():
    x, packed = randn(3, 128), quantize(randn(3, 128, seed=1), "rot3", seed=1).pack()
    with pytest.raises(ValueError, match="must keep its rotation"):
        quantize(x, "rot3", seed=2, out=unpack(packed))
    quantize(x, "rot3", seed=1, out=unpack(packed))
    assert_same(unpack(packed), quantize(x, "rot3", seed=1))


@formats
def test_version_1_still_opens_and_decodes_to_the_same_values(format):
    """The file is never regenerated. It holds what a release wrote, and what that decoded to."""
    stored = load_file(Path(__file__).parent / "packed_v1.safetensors")
    for name in (format, f"{format}, rotated"):
        assert torch.equal(unpack(stored[name]).dequantize(), stored[f"{name}, decoded"])


def test_every_cut_is_noticed():
    packed = quantize(randn(2, 40), "int4").pack()
    for size in range(len(packed)):
        with pytest.raises(ValueError, match=f"cut short: it has {size} bytes"):
            unpack(packed[:size])


def test_every_flipped_bit_of_the_header_is_noticed():
    packed = quantize(randn(2, 40), "int4").pack()
    for bit in range(8 * 64):
        damaged = packed.clone()
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ValueError, match=r"not a packed|damaged|cut short"):
            unpack(damaged)


def rewritten(packed, at, data):
    header = bytearray(packed[:60].tolist())
    header[at : at + len(data)] = data
    header += struct.pack("<I", zlib.crc32(header))
    return torch.cat((torch.tensor(list(header), dtype=torch.uint8), packed[64:]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda packed: packed.flip(0), "not a packed QuantizedTensor"),
        (lambda packed: torch.cat((packed, packed[:3])), "3 bytes after"),
        (lambda packed: packed.float(), "buffer is torch.float32"),
        (lambda packed: packed.to("meta"), "on the meta device"),
        (lambda packed: packed.view(2, -1), "must have one dimension"),
        (lambda packed: bytes(packed.tolist()), "buffer is a bytes"),
        (lambda packed: rewritten(packed, 4, b"\2"), "format version 2"),
        (lambda packed: rewritten(packed, 8, b"int2"), "newer release.*format is 'int2'"),
        (lambda packed: rewritten(packed, 40, b"\xff" * 16), "cut short"),
    ],
)
def test_a_foreign_buffer_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        unpack(change(quantize(randn(2, 40), "int4").pack()))


def with_header(shape, format=b"int8", block_size=128, dtype=0, rotate=0, seed=0, body=0):
    fields = b"ZPPQ", 1, len(shape), format, seed, block_size, dtype, rotate
    header = struct.pack(f"<4sHH16sQIBB2x{len(shape)}Q", *fields, *shape)
    header += bytes(-(len(header) + 4) % 16)
    header += struct.pack("<I", zlib.crc32(header))
    return torch.frombuffer(bytearray(header + bytes(body)), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2**64 - 1,) * 65535, "needs more than any buffer has"),
        ((2**62,) * 65534 + (0,), "no tensor can have its shape"),
        ((0, 2**64 - 1), "no tensor can have its shape"),
        ((2**62, 2**62, 0), "no tensor can have its shape"),
    ],
    ids=["huge", "huge and empty", "too wide", "too many rows"],
)
def test_an_absurd_shape_is_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        unpack(with_header(shape))


@pytest.mark.parametrize("shape", [(0, 2**62), (2**62, 0), (2**31, 0, 2**31), (1,) * 100])
def test_an_odd_shape_that_can_be_packed_opens(shape):
    assert unpack(QuantizedTensor.empty(shape, "int4").pack()).shape == shape


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([0, 0, 1, 2, 2**31, 2**62, 2**63 - 1, 2**63, 2**64 - 1]), max_size=4),
    st.sampled_from([name.encode() for name in FORMATS] + [b"", b"\xff"]),
    st.sampled_from([32, 128, 4096, 0]),
    st.integers(0, 3),
    st.sampled_from([1, 1, 0, 255]),
    st.sampled_from([0, 2**64 - 1]),
    st.sampled_from([0, 0, 0, 17, 18]),
)
def test_any_header_with_a_valid_checksum_gives_a_tensor_or_a_value_error(
    shape, format, block_size, dtype, rotate, seed, body
):
    try:
        q = unpack(with_header(shape, format, block_size, dtype, rotate, seed, body))
    except ValueError:
        return
    assert q.shape == torch.empty(shape, device="meta").shape
    assert unpack(q.pack()).shape == q.shape
