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
from zpp_quant._checks import VALUE_DTYPES, check_dtype
from zpp_quant._hops import Handle, Hop
from zpp_quant._torch_internals import divides_by_active_ranks
from zpp_quant._wire import Encoding


class Hook:
    """Averages each bucket of gradients. `sent_bytes` is what this rank has sent so far."""

    def __init__(self, encoding: Encoding, model: DistributedDataParallel) -> None:
        self.sent_bytes = 0
        self._encoding = encoding
        self._group = model.process_group
        self._model = weakref.proxy(model)
        # In the first step of a static graph, DDP calls no bucket the last. So none is left in
        # flight until one has been.
        self._has_seen_a_last = False
        self._buckets_sent = 0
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
        sizes = [parameter.numel() for parameter in bucket.parameters()]
        newest = Handle(self._average(buffer, sizes))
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

    def _average(self, buffer: Tensor, sizes: list[int]) -> Iterator[Hop]:
        # No block spans two parameters: one with small gradients would drown in the other's noise.
        block_size = self._encoding.block_size
        zeros = buffer.new_zeros(block_size)
        pieces = [
            piece
            for each in buffer.split(sizes)
            for piece in (each, zeros[: -len(each) % block_size])
        ]
        padded = torch.cat(pieces)
        self._buckets_sent += 1
        yield from _hops.reduce_all(
            padded, self._encoding.for_stream(self._buckets_sent), True, self._group
        )
        torch.cat(padded.split([len(piece) for piece in pieces])[::2], out=buffer)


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

    Every rank calls this with the same options, which are those of `quantize`. Each message of each
    step derives its own seed from `seed`.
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
