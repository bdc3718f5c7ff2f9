"""Keeping the values of new parameters in scratch files, in the place of this process's memory.

Note [Scratch files]
A large parameter becomes a mapping of its own file, which has no name and ends with the parameter.
It is still a plain tensor, so any code that builds or edits a model gives the values that it always
does. The kernel can evict its pages, and zpp unmaps them as soon as that code turns to another one.
"""

import ctypes
import inspect
import logging
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from zpp_train._base.torch_internals import has_storage, sharer_count, tree_leaves
from zpp_train._loading import pages
from zpp_train._loading.shards import return_free_memory

_logger = logging.getLogger("zpp")
# Smaller parameters stay in memory: a mapping takes whole pages, and Linux allows a process only
# 65,530 mappings.
_LEAST_BYTES = 1 << 16
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__


@contextmanager
def parameters_in_scratch_files() -> Iterator[None]:
    """Keep the parameters that are registered in this block in files. See Note [Scratch files]."""
    # /tmp is often in memory, and /var/tmp hardly ever.
    scratch = _Scratch(Path(os.environ.get("TMPDIR") or "/var/tmp"))
    with scratch, register_module_parameter_registration_hook(scratch.on_registration):
        yield
    scratch.move_waiting()
    scratch.turn_to([])


class _Scratch(TorchFunctionMode):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._is_in_memory, self._is_usable = folder, _is_in_memory(folder), True
        self._waiting: list[weakref.ref[Tensor]] = []
        self._in_use: list[UntypedStorage] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        storages = (t.untyped_storage() for t in tree_leaves((args, kwargs)) if _is_plain(t))
        if mapped := [storage for storage in storages if storage.filename is not None]:
            self.turn_to(mapped)
        # A module's casts and `deepcopy` give a parameter new memory without registering it.
        if func == _SET_DATA and _is_plain(args[0]) and args[0].untyped_storage() in mapped:
            self.move_waiting()
            self._waiting.append(weakref.ref(args[0]))
        result = func(*args, **kwargs or {})
        if mapped and func is Tensor.clone and _is_movable(result):
            self._move(result)
        return result

    def on_registration(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if parameter is not None and _is_plain(parameter):
            self._waiting.append(weakref.ref(parameter))
            if not (storage := parameter.untyped_storage()).resizable() and not storage.filename:
                pages.borrowed.add(storage)
        self.move_waiting()

    def move_waiting(self) -> None:
        """Move the waiting parameters to files, except those whose memory another tensor shares.

        A later write through that tensor would be lost.
        """
        waiting, self._waiting = self._waiting, []
        for reference in waiting:
            if (parameter := reference()) is not None and _is_movable(parameter):
                if sharer_count(parameter) == 1:
                    self._move(parameter)
                else:
                    self._waiting.append(reference)

    def turn_to(self, storages: list[UntypedStorage]) -> None:
        """Mark `storages` as in use, and unmap the earlier ones, whose files keep the values."""
        for storage in self._in_use:
            if storage not in storages:
                pages.unmap(storage)
        self._in_use = storages

    def _move(self, tensor: Tensor) -> None:
        if self._is_usable and self._is_in_memory:
            self._give_up("that folder is in memory too")
        if not self._is_usable:
            return
        old = tensor.untyped_storage()
        try:
            with tempfile.NamedTemporaryFile(prefix="zpp-", dir=self._folder) as file:
                # On a full disk this raises, where a write to the mapping would kill the process.
                file.write((ctypes.c_char * old.nbytes()).from_address(old.data_ptr()))
                file.flush()
                new: Any = UntypedStorage.from_file(file.name, True, old.nbytes())
        except OSError as error:
            self._give_up(error.strerror)
        else:
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.new_empty(0).set_(new, *layout)
            del old
            return_free_memory()

    def _give_up(self, cause: object) -> None:
        self._is_usable = False
        _logger.warning(
            "zero.Init cannot keep the model in %s (%s), so it stays in memory; set TMPDIR to a "
            "folder on a local disk with room for one copy for each rank of the node",
            *(self._folder, cause),
        )


def _is_plain(value: object) -> bool:
    is_tensor = type(value) in (Tensor, nn.Parameter)
    return is_tensor and isinstance(value, Tensor) and value.is_cpu and has_storage(value)


def _is_movable(tensor: Tensor) -> bool:
    """Whether to move `tensor` to a file. Unresizable memory is mapped already, or is numpy's."""
    if not _is_plain(tensor) or tensor.is_quantized:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() >= _LEAST_BYTES


def _is_in_memory(folder: Path) -> bool:
    mounts = Path("/proc/self/mounts")
    lines = mounts.read_text(errors="replace").splitlines() if mounts.exists() else []
    kinds = {Path(place): kind for _, place, kind, *_ in map(str.split, lines)}
    found = (kinds[each] for each in (folder.resolve(), *folder.resolve().parents) if each in kinds)
    return next(found, None) in ("tmpfs", "ramfs")
