"""A message that is not balanced has the bytes that zpp-comm 0.1.0 sent."""

import hashlib

import pytest
import torch

from zpp_quant._wire import Encoding

VALUES = (torch.arange(301) * 37 % 101 - 50) / 16


def written(encoding, spare_bytes=0):
    size = encoding.message_bytes(len(VALUES), torch.float32) + spare_bytes
    message = torch.full((size,), 255, dtype=torch.uint8)
    encoding.for_stream(5).write(message, VALUES, torch.float32)
    return bytes(message.tolist())


@pytest.mark.parametrize(
    ("encoding", "digest"),
    [
        (Encoding(), "970462de24b11726"),
        (Encoding("int8"), "1233f94b1bc8fc52"),
        (Encoding("int4", rotate=True, seed=0), "92a8e17cc46e84b5"),
        (Encoding("int4", 32, rounding="stochastic", seed=2**64 - 1), "7012293b09043e7e"),
        (Encoding("rot3", seed=1 << 63), "84c013b67104f316"),
    ],
    ids=str,
)
def test_a_message_has_the_released_bytes_and_zeros_after_them(encoding, digest):
    assert hashlib.sha256(written(encoding)).hexdigest()[:16] == digest
    assert written(encoding, spare_bytes=8) == written(encoding) + bytes(8)


def test_encodings_have_the_same_text_only_if_their_messages_have_the_same_signs():
    assert str(Encoding("rot3")) == str(Encoding("rot3", rotate=True, seed=0))
    unseeded, seeded = (Encoding("int4", 128, True, "stochastic", seed) for seed in (None, 0))
    assert unseeded.for_stream(1).scheme() != seeded.for_stream(1).scheme()
    assert str(unseeded) != str(seeded)
