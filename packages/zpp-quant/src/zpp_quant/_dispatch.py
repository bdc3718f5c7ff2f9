"""Hands checked, contiguous tensors to the fastest back end for their device."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from zpp_quant import _core, _reference
from zpp_quant._scheme import Scheme

CPU_BACKEND = _core.instruction_sets()[0]


def encode(scheme: Scheme, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    if values.numel() == 0:
        return
    if _is_native(values):
        _core.encode(CPU_BACKEND, _settings(scheme), _addresses(values, codes, scales))
        increment_version((codes, scales))
    else:
        _reference.encode(scheme, *_matrices(values, codes, scales))


def decode(scheme: Scheme, values: Tensor, codes: Tensor, scales: Tensor, accumulate: bool) -> None:
    if values.numel() == 0:
        return
    if _is_native(values):
        _core.decode(CPU_BACKEND, _settings(scheme), _addresses(values, codes, scales), accumulate)
        # Autograd cannot see a write through a pointer, and must know that saved values changed.
        increment_version(values)
    else:
        _reference.decode(scheme, *_matrices(values, codes, scales), accumulate)


def _is_native(values: Tensor) -> bool:
    return values.is_cpu and CPU_BACKEND != "reference"


def _settings(scheme: Scheme) -> tuple[int, int, bool, int]:
    return scheme.bits, scheme.block_size, scheme.rotate, scheme.key


def _rows(values: Tensor) -> int:
    return values.shape[:-1].numel()


def _addresses(
    values: Tensor, codes: Tensor, scales: Tensor
) -> tuple[int, int, int, bool, int, int]:
    rows = _rows(values)
    pointers = values.data_ptr(), codes.data_ptr(), scales.data_ptr()
    return *pointers, values.dtype == torch.bfloat16, rows, values.numel() // rows


def _matrices(values: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows = _rows(values)
    return values.detach().view(rows, -1), codes.view(rows, -1), scales.view(rows, -1)
