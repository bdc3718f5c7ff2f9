"""Quantized gradients for DistributedDataParallel."""

import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from zpp_quant import _hops
from zpp_quant._agreement import agreed
from zpp_quant._balanced import Balanced
from zpp_quant._checks import VALUE_DTYPES, check_dtype
from zpp_quant._hops import Handle, Hop
from zpp_quant._pieces import Pieces, matrix_columns
from zpp_quant._torch_internals import divides_by_active_ranks
from zpp_quant._wire import Encoding

# The size and the columns of each gradient in a bucket.
_Matrices = tuple[tuple[int, int], ...]


class Hook:
    """Averages each bucket of gradients. `sent_bytes` is what this rank has sent so far."""

    def __init__(self, encoding: Encoding, model: DistributedDataParallel) -> None:
        self.sent_bytes = 0
        self._encoding = encoding
        self._group = model.process_group
        self._model = weakref.proxy(model)
        # In the first step of a static graph, DDP marks no bucket as the last. So each bucket is
        # finished at once, until the hook has seen one that is marked.
        self._has_seen_a_last = False
        self._buckets_sent = 0
        self._wires: dict[_Matrices, list[Balanced]] = {}
        self._in_flight: list[tuple[Handle, Future[Tensor], Tensor]] = []

    def _on_bucket(self, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
        if divides_by_active_ranks(self._model):
            raise ValueError(
                "DDP does not tell a hook how many ranks have joined, so the quantized one cannot "
                "honour divide_by_initial_world_size=False; leave it True"
            )
        # A bucket's second hop starts when the next bucket comes: see Note [Launch order].
        buffer = bucket.buffer()
        future: Future[Tensor] = Future(devices=[] if buffer.is_cpu else [buffer.device])
        newest = Handle(self._average(buffer, tuple(map(_as_matrix, bucket.parameters()))))
        if self._in_flight:
            self._in_flight[-1][0]._advance()
        self._in_flight.append((newest, future, buffer))
        self._has_seen_a_last |= bucket.is_last()
        if bucket.is_last() or not self._has_seen_a_last:
            newest._advance()
            in_flight, self._in_flight = self._in_flight, []
            for handle, promised, result in in_flight:
                handle.wait()
                self.sent_bytes += handle.sent_bytes
                promised.set_result(result)
        return future

    def _average(self, buffer: Tensor, matrices: _Matrices) -> Iterator[Hop]:
        # No block spans two parameters: one with small gradients would drown in the other's noise.
        block_size = self._encoding.block_size
        zeros = buffer.new_zeros(block_size, dtype=torch.float32)
        runs = [
            run
            for each in buffer.split([size for size, _ in matrices])
            for run in (each, zeros[: -len(each) % block_size])
        ]
        padded = torch.cat(runs)
        ranges = _hops.ranges(len(padded), self._encoding, self._group)
        if matrices not in self._wires:
            self._wires[matrices] = [
                Balanced(self._encoding, _pieces(matrices, block_size, each)) for each in ranges
            ]
        self._buckets_sent += 1
        wires = [wire.for_stream(self._buckets_sent) for wire in self._wires[matrices]]
        yield from _hops.reduce_all([padded[each] for each in ranges], wires, True, self._group)
        torch.cat(padded.split([len(run) for run in runs])[::2], out=buffer)


def _as_matrix(parameter: Tensor) -> tuple[int, int]:
    """The size and columns of a gradient, which a bucket holds in its parameter's memory order."""
    dimensions = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
    return parameter.numel(), matrix_columns([parameter.shape[at] for at in dimensions])


def _pieces(matrices: _Matrices, block_size: int, within: slice) -> Pieces:
    """The pieces of `matrices` that lie in one rank's range. Each matrix begins a block."""
    places, start = [], 0
    for size, columns in matrices:
        low, high = max(start, within.start), min(start + size, within.stop)
        if low < high:
            places.append((low - within.start, high - low, columns, low - start))
        start += size + -size % block_size
    return Pieces(places)


def register_ddp_hook(
    model: DistributedDataParallel,
    format: str,
    block_size: int = 128,
    *,
    rotate: bool = True,
    rounding: str = "nearest",
    seed: int = 0,
) -> Hook:
    """Make `model` average its gradients in `format`, over its own process group.

    Every rank calls this with the same options. The error of each row and column of a gradient
    follows its own scale, and one that is zero on all ranks stays zero.

    Args:
        model: the DDP model, before any `torch.compile`.
        format: the format in which gradients are sent. It cannot be "exact".
        block_size: as in `zpp_quant.quantize`.
        rotate: as in `zpp_quant.quantize`.
        rounding: as in `zpp_quant.quantize`.
        seed: the seed from which each message of each step derives its own.

    Returns:
        The hook, whose `sent_bytes` is what this rank has sent so far.

    Raises:
        TypeError: `model` is not a DDP model, or a trained parameter is not fp32, bf16 or fp16.
        ValueError: an option is invalid or differs between ranks, or the model has sparse gradients
            or `skip_all_reduce_unused_params`.
    """
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a DistributedDataParallel, before any "
            "torch.compile"
        )

    def prepare() -> tuple[Encoding, str]:
        encoding = Encoding(format, block_size, rotate, rounding, seed).seeded()
        encoding.scheme()  # This checks the options, and refuses "exact".
        _check_model(model)
        return encoding, f"register_ddp_hook with {encoding}"

    hook = Hook(agreed(model.process_group, prepare, check=True), model)
    model.register_comm_hook(hook, Hook._on_bucket)
    return hook


def _check_model(model: DistributedDataParallel) -> None:
    if model.skip_all_reduce_unused_params:
        raise ValueError(
            "skip_all_reduce_unused_params may skip the last bucket, which finishes the others; "
            "leave it off"
        )
    for name, module in model.module.named_modules():
        embeds = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
        if embeds and module.sparse and module.weight.requires_grad:
            raise ValueError(f"{name or 'the model'} has sparse gradients; they must be dense")
    for name, parameter in model.module.named_parameters():
        if parameter.requires_grad:
            check_dtype(name, parameter.dtype, VALUE_DTYPES)
