"""Running a model that is on the meta device, and counting the bytes that its tensors would take.

Note [Dry run]
Models branch on integers: they look at a mask, or loop over the experts that got a token. So small
tensors of integers and booleans are real, on the CPU. Where one is computed from floats, as a
router's choice is, random numbers stand in for those floats.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from zpp_train._base.torch_internals import (
    TorchDispatchMode,
    aliases_an_argument,
    tree_leaves,
    tree_map_only,
)

_REAL_ELEMENTS = 1 << 22
_MAX_OPERATIONS = 400_000
_aten = torch.ops.aten


class DryRun(TorchDispatchMode):
    """See Note [Dry run]. This mode counts the bytes of the tensors made under it.

    Attributes:
        peak_bytes: the most that `live_bytes` has been since the caller last set it.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = self.peak_bytes = self._operations = 0
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        # Results are cached, since meta kernels are slow Python and every block calls them with the
        # same shapes.
        self._results: dict[object, Any] = {}
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self._operations += 1
        if self._operations > _MAX_OPERATIONS:
            raise RuntimeError(f"a micro-batch has over {_MAX_OPERATIONS:,} operations")
        kwargs = kwargs or {}
        if aliases_an_argument(function):
            is_real = isinstance(args[0], Tensor) and not args[0].is_meta
            return (self._for_real if is_real else _on_meta)(function, args, kwargs)
        leaves = tree_leaves((args, kwargs))
        result = self._new(function, args, kwargs, leaves)
        given = {id(each.untyped_storage()) for each in _tensors(leaves)}
        for tensor in _tensors(tree_leaves(result)):
            # An op such as `_unsafe_view` returns its input's storage.
            if id(storage := tensor.untyped_storage()) not in given:
                self._count(storage)
        return result

    def _new(self, function: Any, args: Sequence[Any], kwargs: Any, leaves: list[Any]) -> Any:
        key = (function, *kwargs, *map(_signature, leaves))
        if (known := self._results.get(key)) is not None:
            return tree_map_only(Tensor, _another, known)
        inputs = _tensors(leaves)
        can_be_real = all(map(_can_be_real, inputs))
        try:
            result = _on_meta(function, args, kwargs)
        except (RuntimeError, NotImplementedError):  # The result or its shape depends on values.
            if not can_be_real:
                raise
            return tree_map_only(Tensor, _meta_if_float, self._for_real(function, args, kwargs))
        outputs = _tensors(tree_leaves(result))
        if can_be_real and any(map(_should_be_real, outputs)):
            return tree_map_only(Tensor, _meta_if_float, self._for_real(function, args, kwargs))
        if not any(a.untyped_storage() is b.untyped_storage() for a in outputs for b in inputs):
            self._results[key] = tree_map_only(Tensor, _another, result)
        return result

    def _for_real(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        def real(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor
            return torch.rand(tensor.shape, generator=self._generator).to(tensor.dtype)

        args, kwargs = tree_map_only(Tensor, real, (args, kwargs))
        if function is _aten.histc.default:  # On the CPU, histc refuses integers.
            return function(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        return function(*args, **_on(kwargs, "cpu"))

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._storages:
            release = functools.partial(self._release, key, storage.nbytes())
            self._storages[key] = weakref.ref(storage, release)
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _release(self, key: int, nbytes: int, _: object) -> None:
        del self._storages[key]
        self.live_bytes -= nbytes


@contextmanager
def as_on_a_device(*, on_gpu: bool) -> Iterator[None]:
    """Patch attention and dropout to hold what a real device's kernels hold.

    On the meta device, torch would keep each head's scores, and dropout's mask as floats.
    """
    attend, drop = functional.scaled_dot_product_attention, functional.dropout

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if dropout_p and not on_gpu:
            return attend(query, key, value, attn_mask, dropout_p, *args, **kwargs)
        mask = None if attn_mask is None else attn_mask.to(query.dtype)
        apply: Callable[..., Tensor] = _FusedAttention.apply
        return apply(query, key, value, mask)

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        is_fused = on_gpu and training and 0 < p < 1 and not inplace
        return torch.native_dropout(x, p, True)[0] if is_fused else drop(x, p, training, inplace)

    class Autocast(torch.autocast):
        """torch's autocast refuses the meta device, even with `enabled=False`."""

        def __init__(self, device_type: str, *args: Any, **kwargs: Any) -> None:
            super().__init__("cpu" if device_type == "meta" else device_type, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch, "autocast", Autocast))
        for name, kernel in (("scaled_dot_product_attention", attention), ("dropout", dropout)):
            stack.enter_context(mock.patch.object(functional, name, kernel))
        yield


class _FusedAttention(torch.autograd.Function):
    """The tensors that a fused kernel makes and keeps."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        *batch, heads, tokens, _ = query.shape
        result = query.new_empty(*batch, tokens, heads, value.shape[-1]).transpose(-2, -3).detach()
        log_sums = query.new_empty(*batch, heads, tokens, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, result, log_sums)
        return result

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors[:4], ctx.needs_input_grad, strict=True)
        return tuple(torch.empty_like(each) if is_needed else None for each, is_needed in inputs)


def _on_meta(function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda t: t if t.is_meta else _another(t), (args, kwargs))
    if function is _aten._grouped_mm.default:  # Its meta kernel takes only bf16.
        narrow = [_another(each, torch.bfloat16) for each in args[:2]]
        return function(*narrow, *args[2:], **kwargs).to(args[0].dtype)
    return function(*args, **_on(kwargs, "meta"))


def _on(kwargs: dict[str, Any], device: str) -> dict[str, Any]:
    return kwargs | {"device": torch.device(device)} if "device" in kwargs else kwargs


def _another(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or tensor.dtype
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")


def _meta_if_float(tensor: Tensor) -> Tensor:
    return _another(tensor) if _is_float(tensor) else tensor


def _can_be_real(tensor: Tensor) -> bool:
    """Whether `tensor` has values or can get random ones.

    Integers on meta, such as codes, cannot.
    """
    return not tensor.is_meta or (_is_float(tensor) and tensor.numel() <= _REAL_ELEMENTS)


def _should_be_real(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32, torch.bool) and (
        tensor.numel() <= _REAL_ELEMENTS
    )


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _signature(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.is_meta
    return type(leaf), leaf
