"""Compiles the CUDA kernels with NVRTC, the compiler that every CUDA build of torch brings."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import torch

from zpp_quant._kernel_job import KernelError

_PACKAGE = Path(__file__).resolve().parent
# A wheel has the source inside the package, and a clone has it beside src/.
_SOURCE = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent.parent / "csrc"
# A fused multiply-add rounds once where the reference rounds twice.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


@dataclass(frozen=True)
class Target:
    """An architecture, such as 90. The driver compiles PTX further, for that or any newer one."""

    architecture: int
    is_ptx: bool = False

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.architecture}"


class Nvrtc:
    """The library of one major version of CUDA."""

    def __init__(self, major: int) -> None:
        self._library = _load(major)
        self._library.nvrtcGetErrorString.restype = c_char_p
        first, second, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(first), byref(second))
        self.version = first.value, second.value
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        self._call("nvrtcGetSupportedArchs", known := (c_int * count.value)())
        self._architectures: list[int] = list(known)

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    def target(self, architecture: int) -> Target:
        """Machine code if this version knows the GPU, and else the newest PTX that the GPU runs."""
        usable = [each for each in self._architectures if each <= architecture]
        if not usable:
            raise KernelError(
                f"this GPU is sm_{architecture}, and {self} compiles only for "
                f"sm_{min(self._architectures)} and newer. Install torch for an older CUDA"
            )
        return Target(max(usable), is_ptx=architecture not in usable)

    def compile(self, kernel: str, target: Target) -> tuple[bytes, bytes]:
        """A module with the kernel of this C++ name, and the kernel's symbol in it."""
        program, symbol, name = c_void_p(), c_char_p(), kernel.encode()
        source = b"#include <cuda/kernels.cuh>\n"  # Quotes would look in the working folder first.
        options = (*_OPTIONS, f"--gpu-architecture={target}", f"--include-path={_SOURCE}")
        argv = (c_char_p * len(options))(*map(os.fsencode, options))
        self._call("nvrtcCreateProgram", byref(program), source, b"zpp.cu", 0, None, None)
        try:
            self._call("nvrtcAddNameExpression", program, name)
            if status := self._library.nvrtcCompileProgram(program, len(argv), argv):
                log = self._output(program, "ProgramLog").decode(errors="replace").strip("\0\n")
                raise KernelError(
                    f"{self} cannot compile the kernels for {target}. Install torch and zpp-quant "
                    f"again, and report this if it remains. {self._explain(status)}: {log[:1000]}"
                )
            self._call("nvrtcGetLoweredName", program, name, byref(symbol))
            return self._output(program, "PTX" if target.is_ptx else "CUBIN"), symbol.value or b""
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        self._call(f"nvrtcGet{kind}Size", program, byref(size := c_size_t()))
        self._call(f"nvrtcGet{kind}", program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise KernelError(f"{function} gave {self._explain(status)}. Install torch again")

    def _explain(self, status: int) -> str:
        return str(self._library.nvrtcGetErrorString(status).decode())


def _load(major: int) -> ctypes.CDLL:
    name = f"libnvrtc.so.{major}"
    for folder in _folders(major):
        # Where a wheel bundles the library, its name may have a hash in it.
        for path in (folder / name, *_files(folder, f"libnvrtc-{'[0-9a-f]' * 8}.so.{major}")):
            with contextlib.suppress(OSError):
                library = ctypes.CDLL(str(path))
                # NVRTC opens its second library by name, and not every build looks beside itself.
                for builtins in _files(folder, f"libnvrtc-builtins.so.{major}.*"):
                    ctypes.CDLL(str(builtins))
                return library
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        package = "nvidia-cuda-nvrtc-cu12" if major == 12 else f"'nvidia-cuda-nvrtc=={major}.*'"
        raise KernelError(
            f"NVRTC, which compiles the kernels, did not load ({error}). Run `pip install "
            f"{package}`, or set CUDA_HOME to a toolkit of CUDA {major}"
        ) from None


def _files(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:  # Such as another user's folder on sys.path.
        return []


def _folders(major: int) -> Iterator[Path]:
    """Folders to search for NVRTC. pip's and conda's come first, since torch uses their copy."""
    torch_folder = Path(torch.__file__).parent
    for site in (torch_folder.parent, *map(Path, sys.path)):
        yield site / "nvidia" / f"cu{major}" / "lib"
        yield site / "nvidia" / "cuda_nvrtc" / "lib"
    yield torch_folder / "lib"
    yield Path(sys.base_prefix, "lib")
    for toolkit in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if toolkit:
            yield Path(toolkit, "lib64")
