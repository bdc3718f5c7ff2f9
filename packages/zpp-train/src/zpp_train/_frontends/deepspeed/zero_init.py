"""Building a model in its dtype, and outside the memory of the ranks."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from zpp_train._base.config import DTYPES
from zpp_train._frontends.ds_config import reader
from zpp_train._frontends.ds_config.settings import config_arguments
from zpp_train._loading.scratch import parameters_in_scratch_files

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_chosen: weakref.WeakKeyDictionary[nn.Module, torch.dtype] = weakref.WeakKeyDictionary()


@contextmanager
def Init(
    *,
    dtype: torch.dtype | None = None,
    config_dict_or_path: reader.Source | None = None,
    config: reader.Source | None = None,
    enabled: bool = True,
    remote_device: str | None = None,
    pin_memory: bool = False,
    mem_efficient_linear: bool = True,
) -> Iterator[None]:
    """Keep the parameters of modules that are built in a `with` block out of the ranks' memory.

    They are plain tensors whose values wait in files under TMPDIR, or else /var/tmp, until
    `initialize` shards them.

    Args:
        dtype: the dtype that the modules get, by default the config's. `initialize` checks it.
        config_dict_or_path: a ds_config.json, as a path or a dict.
        config: another name for `config_dict_or_path`.
        enabled: False makes the block do nothing.
        remote_device: is ignored, unless it is "nvme".
        pin_memory: is ignored.
        mem_efficient_linear: is ignored.

    Raises:
        ValueError: `remote_device` is "nvme", `dtype` is not fp32, bf16 or fp16, or the config is
            invalid.
    """
    if not enabled:
        yield
        return
    if remote_device == "nvme":
        raise ValueError("remote_device is 'nvme'; zpp lacks that, and the nearest is 'cpu'")
    if dtype is None and (source := config_dict_or_path or config) is not None:
        file = reader.read(source)
        precision = config_arguments(file, ranks=1)["precision"]
        dtype = None if precision == "fp32" else DTYPES[precision]
    if dtype is not None and dtype not in DTYPES.values():
        raise ValueError(f"dtype is {dtype!r}; it must be torch.float32, bfloat16 or float16")

    def note(module: nn.Module, *_: object) -> None:
        if dtype is not None:
            _chosen[module] = dtype

    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        with (
            register_module_parameter_registration_hook(note),
            parameters_in_scratch_files(),
            _loading_in_turn(),
        ):
            yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _loading_in_turn() -> Iterator[None]:
    """Turn off `from_pretrained`'s threads, which convert all weights before any is registered."""
    is_ours = _NO_THREADS not in os.environ
    os.environ.setdefault(_NO_THREADS, "1")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_NO_THREADS, None)


def chosen_dtypes(model: nn.Module) -> set[torch.dtype]:
    return {_chosen[module] for module in model.modules() if module in _chosen}
