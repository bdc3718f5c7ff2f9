"""The parts of `torch.cuda` that would call the driver, in terms of the simulated device."""

import os
import time
import types
from typing import Any

import torch

_DEVICES, _MEMORY_BYTES = 8, 80 << 30


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, *_: object, **__: object) -> "Event":
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(stream)
        self._seconds = time.perf_counter()

    def elapsed_time(self, later: "Event") -> float:
        """torch's own refuses a subclass."""
        return 1000 * (later._seconds - self._seconds)


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = Event() if event is None else event
        event.record(self)
        return event


def install() -> None:
    accelerator, native = torch.accelerator, torch.ops.strict
    properties = types.SimpleNamespace(
        name="Simulated GPU", major=9, minor=0, total_memory=_MEMORY_BYTES, multi_processor_count=1
    )
    properties.memory_clock_rate, properties.memory_bus_width = 2_619_000, 5120  # kHz and bits
    replacements = {
        "_lazy_init": lambda: None,
        "_initialized": True,
        "_is_in_bad_fork": lambda: False,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: int(os.environ.get("ZPP_STRICT_GPUS", _DEVICES)),
        "get_device_properties": lambda device=None: properties,
        "current_device": accelerator.current_device_index,
        "set_device": lambda device: accelerator.set_device_index(_index(device)),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "Event": Event,
        "Stream": Stream,
        "current_stream": _current_stream,
        "default_stream": lambda device=None: _stream(0, _index(device)),
        "set_stream": lambda stream: stream is None or accelerator.set_stream(stream),
        "synchronize": lambda device=None: accelerator.synchronize(_index(device)),
        "manual_seed": _seed,
        "manual_seed_all": _seed,
        "get_rng_state": lambda device="cuda": native.random_state(),
        "set_rng_state": lambda state, device="cuda": native.set_random_state(state),
        "_sleep": lambda cycles: None,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device=None: (_MEMORY_BYTES - _memory(2), _MEMORY_BYTES),
        "memory_allocated": lambda device=None: _memory(0),
        "max_memory_allocated": lambda device=None: _memory(1),
        "memory_reserved": lambda device=None: _memory(2),
        "max_memory_reserved": lambda device=None: _memory(3),
        "reset_peak_memory_stats": lambda device=None: native.memory(True),
    }
    for name, value in replacements.items():
        assert hasattr(torch.cuda, name), name
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if hasattr(module, name):
                setattr(module, name, value)
    torch.cuda.nccl.version = lambda: ("simulated",)
    torch.get_device_module.cache_clear()
    torch.UntypedStorage.resize_ = _resize_storage
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)


def _index(device: Any) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.cuda.current_device() if index is None else index


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous = torch.cuda.current_device()
    torch.cuda.set_device(index)
    return previous


def _stream(number: int, index: int) -> Stream:
    return Stream(stream_id=number, device_index=index, device_type=1)


def _current_stream(device: Any = None) -> Stream:
    return _stream(torch.accelerator.current_stream(_index(device)).stream_id, _index(device))


def _seed(seed: int) -> None:
    """A GPU draws other numbers from a seed than the CPU does."""
    torch.ops.strict.seed((seed + 0x9E3779B9) % 2**63)


def _memory(at: int) -> int:
    return torch.ops.strict.memory(False)[at]


def _new_storage(cls: type, *args: Any, **options: Any) -> torch.UntypedStorage:
    """Copying a tensor deeply makes one, and so does unpickling it."""
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **options)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, nbytes)
    # Dispatch modes see no operator in the real one.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        torch.ops.strict.resize_storage(tensor, nbytes)
    return storage
