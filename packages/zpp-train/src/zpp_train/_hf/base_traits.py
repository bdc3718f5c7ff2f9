"""Recognizing frozen weights that are not stored with what was trained, such as an adapter's base.

Note [Traits]
Two *traits* of each such parameter are stored, a checksum and some samples, and neither depends on
how it is sharded. The checksum covers every value, rounded to bf16, so it shows a difference but
not its size. A few sampled values tell another model from the same one in another precision. Codes
and their scales are two parameters, and dense weights are quantized before they are compared with
them.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from zpp_quant._frozen_storage import Storage, scale_values

_logger = logging.getLogger("zpp")
_SAMPLES = 32
# Samples are this fraction of a tensor apart, so that they fall in different rows and columns.
_GOLDEN = 0.6180339887498949
_PIECE_ELEMENTS = 1 << 22
# The checksum multiplies each value by its position modulo this prime, so swapped rows change it.
_PERIOD = 8191
# Twice the error of rounding to bf16, and the smallest step of fp16.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2**-7, 2**-24
# Both are keyed by parameter name. `Parameters` is the manifest's table, whose entries have their
# traits under "base".
Traits = dict[str, dict[str, Any]]
Parameters = Mapping[str, Mapping[str, Any]]


def traits_of(values: Tensor, start: int, total: int) -> dict[str, Any]:
    """The traits of the flat `values`, which begin at `start` in a tensor of `total` elements."""
    checksum = torch.zeros((), dtype=torch.int64, device=values.device)
    count = min(len(values), _PIECE_ELEMENTS) + _PERIOD
    factors = torch.arange(1, _PERIOD + 1, dtype=torch.int32, device=values.device)
    factors = factors.repeat(count // _PERIOD + 1)
    for number, piece in enumerate(values.split(_PIECE_ELEMENTS)):
        bits = piece.bfloat16().view(torch.int16) if piece.is_floating_point() else piece.real
        own_factors = factors[(start + number * _PIECE_ELEMENTS) % _PERIOD :][: len(piece)]
        checksum += (bits * own_factors).sum(dtype=torch.int64)
    places = {int(total * (number * _GOLDEN % 1)) for number in range(1, _SAMPLES + 1)}
    own = sorted(place for place in places if start <= place < start + len(values))
    picked = values.real[[place - start for place in own]].tolist()
    samples = {str(at): float(f"{value:.5g}") for at, value in zip(own, picked, strict=True)}
    dtype = str(values.dtype).removeprefix("torch.")
    return {"dtype": dtype, "checksum": int(checksum), "samples": samples}


def joined(by_rank: Iterable[Traits]) -> Traits:
    """Combine the ranks' traits of their shards into those of whole parameters."""
    whole: Traits = {}
    for parts in by_rank:
        for name, part in parts.items():
            traits = whole.setdefault(name, part | {"checksum": 0, "samples": {}})
            traits["checksum"] += part["checksum"]
            traits["samples"] |= part["samples"]
    return whole


def as_trained(parameters: Parameters, reads: Mapping[str, Callable[[], Tensor]]) -> Traits:
    """The traits of dense weights, after casting or quantizing them as the training job did."""
    found: Traits = {}
    for name, read in reads.items():
        if "base" not in (facts := parameters[name]):
            found[name] = {}
            continue
        if codes := facts.get("codes"):
            rounded, scales = Storage.from_facts(codes).quantize(read())
            parts = {name: rounded, codes["scales"]: scale_values(scales)}
        else:
            parts = {name: read().to(getattr(torch, facts["base"]["dtype"]))}
        found |= {key: traits_of(part.flatten(), 0, part.numel()) for key, part in parts.items()}
    return found


def check(
    trained: object,
    parameters: Parameters,
    holder: object,
    found: Traits,
    *,
    unless: str | None,
    warns: bool = True,
) -> None:
    """Refuse another base, and warn of a slight difference. See Note [Traits].

    `parameters` has the traits saved with `trained`, and `found` those of the base in `holder`.
    `unless` is the error's advice on how to use another base on purpose. None means that the user
    has done so, and gets only a warning.
    """
    expected = {name: parameters[name].get("base", {}) for name in found}
    if not all(expected.values()):
        message = (
            f"{trained} is from an earlier zpp, which kept no checksum of the frozen weights that "
            f"it left out; make sure that {holder} has the base that it was trained on"
        )
    elif others := [name for name in found if _is_another(expected[name], found[name])]:
        message = (
            f"{trained} was trained on another base than that of {holder}: the checksum and the "
            f"values of {others[0]} differ"
        )
        if unless is not None:
            raise ValueError(f"{message}. Use the base that it was trained on; {unless}")
    elif others := [n for n in found if expected[n]["checksum"] != found[n]["checksum"]]:
        message = (
            f"the base of {holder} is close to the one that {trained} was trained on, but the "
            f"checksum of {others[0]} differs. That is harmless only if it is the same model in "
            f"another precision"
        )
    else:
        return
    if warns:
        _logger.warning("%s", message)


def _is_another(expected: Mapping[str, Any], found: Mapping[str, Any]) -> bool:
    pairs = [(value, found["samples"].get(at, value)) for at, value in expected["samples"].items()]
    # Codes: rounding the weights before quantizing changes up to a third of them.
    if expected["dtype"] == "uint8":
        return sum(a != b for a, b in pairs) > 0.75 * len(pairs)
    # Such rounding can also move a `rot` block's scale a lot, so a few far values prove nothing.
    far = sum(abs(a - b) > _RELATIVE_ROUNDING * abs(a) + _ABSOLUTE_ROUNDING for a, b in pairs)
    return far > 0.5 * len(pairs)
