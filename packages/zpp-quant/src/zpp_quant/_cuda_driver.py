"""Loads and launches kernels through the CUDA driver's API.

Note [Context]
torch works in each GPU's primary context, and its streams belong to that. The driver acts in the
calling thread's current context, which may be another GPU's, or none in a thread that has not used
CUDA yet. So each call here pushes the primary context and pops it again.
"""

import ctypes
from ctypes import byref, c_char_p, c_int, c_void_p

import torch

from zpp_quant._kernel_job import KernelError

_LIBRARY = "libcuda.so.1"
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_OUT_OF_MEMORY = 2


class Driver:
    """For the GPU that torch calls `cuda:index`.

    ctypes passes a Python int as a C int, so every handle is a `c_void_p`. Its context and modules
    are kept until the process ends.
    """

    def __init__(self, index: int) -> None:
        try:
            self._library = ctypes.CDLL(_LIBRARY)
        except OSError as error:
            raise KernelError(f"NVIDIA's driver did not load ({error}). Install it") from None
        version, device, major, minor = c_int(), c_int(), c_int(), c_int()
        self._context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDriverGetVersion", byref(version))
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDeviceGetAttribute", byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        self._call("cuDeviceGetAttribute", byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        # The newest version of CUDA that the driver supports.
        self.version = version.value // 1000, version.value % 1000 // 10
        self.architecture = 10 * major.value + minor.value

    def load(self, image: bytes, symbol: bytes) -> c_void_p:
        module, function = c_void_p(), c_void_p()
        self._call_in_context("cuModuleLoadData", byref(module), image)
        self._call_in_context("cuModuleGetFunction", byref(function), module, symbol)
        return function

    def launch(
        self, function: c_void_p, grid: int, threads: int, stream: int, argument: bytes
    ) -> None:
        """Queue a kernel that has one argument. The driver copies that before it returns."""
        shape = grid, 1, 1, threads, 1, 1, 0  # The last is the bytes of dynamic shared memory.
        arguments = byref(c_char_p(argument))
        self._call_in_context("cuLaunchKernel", function, *shape, c_void_p(stream), arguments, None)

    def _call_in_context(self, function: str, *arguments: object) -> None:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            self._call(function, *arguments)
        finally:
            self._library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if not status:
            return
        self._library.cuGetErrorString(status, byref(text := c_char_p()))
        failure = f"{function} gave CUDA error {status}, {(text.value or b'unknown').decode()}"
        # Not a KernelError: memory may be freed later, so the kernels are not given up for good.
        if status == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(
                f"{failure}. zpp-quant's kernels need a little memory outside torch's cache; call "
                "torch.cuda.empty_cache() before the first use of a format"
            )
        raise KernelError(
            f"{failure}. Unless an earlier CUDA error caused this, update NVIDIA's driver"
        )
