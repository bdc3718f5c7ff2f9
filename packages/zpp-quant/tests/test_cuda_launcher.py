"""A GPU's path from `_backends` to the driver, with the real NVRTC and a stand-in for libcuda."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings

import runners
from quant_cases import (
    assert_same_result,
    balanced_jobs,
    formats,
    jobs,
    randn,
    shifted,
    solved,
)
from zpp_quant import _backends, _cuda, _cuda_driver, _cuda_launches, _native, _nvrtc
from zpp_quant._cuda_launches import launches
from zpp_quant._kernel_job import Action, Balance, KernelError, KernelJob
from zpp_quant._nvrtc import Target
from zpp_quant._pieces import Pieces
from zpp_quant._scheme import Scheme

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux")

GPU = torch.device("cuda", 1)
STREAM = 0x7F12_3456_7890  # More than 32 bits.
NEWER_THAN_NVRTC = 990  # It gets PTX, which compiles in a third of the time.


class OnGpu(torch.Tensor):
    """In the host's memory, where the stand-in finds it."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = GPU

    def get_device(self):
        return GPU.index


def on_gpu(job):
    return job.with_tensors(lambda each: shifted(each, each.storage_offset()).as_subclass(OnGpu))


def assert_right(there, job):
    assert_same_result(there.with_tensors(torch.Tensor.detach), solved(job))


def encoding(size=256, pieces=None):
    scales = torch.zeros(size // 128, dtype=torch.bfloat16 if pieces else torch.float32)
    balance = pieces and Balance(pieces, torch.full((pieces.gain_count,), 160, dtype=torch.uint8))
    tensors = randn(size), torch.zeros(size // 2, dtype=torch.uint8), scales
    return KernelJob(Action.ENCODE, Scheme("int4", 128, False, 0), *tensors, None, balance)


def nvrtc(*majors):
    """Of the first of these versions of CUDA that is installed."""
    for major in majors:
        with contextlib.suppress(KernelError):
            return _cuda._compiler(major)
    pytest.skip(f"no NVRTC of CUDA {' or '.join(map(str, majors))}; noxfile.py names its package")


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    return str(runners.stand_in_driver(tmp_path_factory.mktemp("driver")))


@pytest.fixture
def driver(stand_in, monkeypatch):
    """The stand-in's variables. Also replaces the few things that a torch without CUDA lacks."""
    compiler, library = nvrtc(13, 12), ctypes.CDLL(stand_in)
    numbers = "version architecture load_status modules ptx_modules launches last_device"
    state = SimpleNamespace(
        **{name: ctypes.c_int.in_dll(library, name) for name in numbers.split()},
        last_stream=ctypes.c_void_p.in_dll(library, "last_stream"),
        stack_depth=library.stack_depth,
        compiler=compiler,
        stream=STREAM,
        is_capturing=False,
        uploads=[],
    )
    for name in numbers.split():
        getattr(state, name).value = 0
    state.version.value, state.architecture.value = 99_000, NEWER_THAN_NVRTC

    def pin_memory(tensor):
        def to(device, *, non_blocking=False):
            state.uploads.append((device, state.stream, non_blocking))
            return tensor.clone()

        return SimpleNamespace(to=to)

    def copy_to(job, device, copy_to=KernelJob.copy_to):
        return on_gpu(job) if device == GPU else copy_to(job, device)

    def stream_of(index):
        return state.stream if index == GPU.index else 0

    monkeypatch.delenv("ZPP_CUDA", raising=False)
    monkeypatch.setattr(_cuda_driver, "_LIBRARY", stand_in)
    monkeypatch.setattr(torch.version, "cuda", "{}.{}".format(*compiler.version))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", stream_of, raising=False)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_capturing)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(KernelJob, "copy_to", copy_to)
    for module, name in (_cuda, "_gpu"), (_backends, "_backend"), (_backends, "_warn_once"):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    return state


@formats
def test_the_launcher_gives_the_bytes_of_the_reference(format, driver, capfd):
    for kind in jobs(format), jobs(format, plain=True), balanced_jobs(format):

        @settings(max_examples=5)
        @given(kind)
        def check(job):
            _cuda.run_cuda(there := on_gpu(job))
            assert_right(there, job)

        check()
    assert "misaligned" not in capfd.readouterr().err


@pytest.mark.parametrize("odd", ["values", "codes"])
def test_one_odd_address_is_enough_to_need_the_general_kernel(odd, driver, capfd):
    job = encoding()
    assert launches(job)[0].kernel.endswith("true>")
    job = job.with_tensors(lambda each: shifted(each, int(each is getattr(job, odd))))
    _cuda.run_cuda(there := on_gpu(job))
    assert_right(there, job)
    assert "misaligned" not in capfd.readouterr().err


@pytest.mark.parametrize("trait", ["a short block", "rotation", "noise", "gains"])
def test_one_trait_is_enough_to_need_the_general_kernel(trait, driver):
    plain = encoding()
    job = {
        "a short block": replace(plain, values=plain.values[:200], codes=plain.codes[:100]),
        "rotation": replace(plain, scheme=replace(plain.scheme, rotate=True)),
        "noise": replace(plain, noise_seed=1),
        "gains": encoding(pieces=Pieces([(0, 256, 64, 0)])),
    }[trait]
    there = on_gpu(job)
    assert launches(there)[0].kernel.endswith("false>")
    _cuda.run_cuda(there)
    assert_right(there, job)


def test_thread_blocks_take_turns_beyond_the_largest_grid(driver, monkeypatch):
    job = encoding(5 * 4096 + 128)
    assert launches(job)[0].grid == 6
    monkeypatch.setattr(_cuda_launches, "_MAX_GRID", 4)
    _cuda.run_cuda(there := on_gpu(job))
    assert_right(there, job)


@pytest.mark.parametrize("architecture", [90, NEWER_THAN_NVRTC])
def test_a_gpu_gets_kernels_without_nvcc_and_all_are_loaded_before_the_first_job(
    architecture, driver, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    driver.architecture.value = architecture
    line = "CUDA kernels for int4 match the reference"
    assert _backends.describe(GPU, ["exact", "int4", "int4"]) == (True, line)
    modules = driver.modules.value
    assert driver.ptx_modules.value == (0 if architecture == 90 else modules)

    @settings(max_examples=12)
    @given(jobs("int4") | jobs("int4", plain=True) | balanced_jobs("int4"))
    def check(job):
        before = driver.launches.value
        _backends.run(there := on_gpu(job))
        assert driver.launches.value == before + len(launches(there))
        assert_right(there, job)

    with warnings.catch_warnings(action="error", category=UserWarning):
        check()
    assert driver.modules.value == modules


def test_any_thread_launches_on_the_tensors_gpu_and_its_stream_and_keeps_its_context(driver):
    def launch():
        _cuda.run_cuda(there := on_gpu(encoding()))
        assert_right(there, encoding())
        return driver.last_device.value, driver.last_stream.value, driver.stack_depth()

    assert launch() == (GPU.index, STREAM, 0)
    driver.stream += 8
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(launch).result() == (GPU.index, STREAM + 8, 0)


def test_each_stream_gets_the_pieces_once_without_waiting_and_a_graph_gets_its_own(driver):
    job = encoding(pieces=Pieces([(0, 250, 50, 0)]))
    turns = [(1, False), (2, False), (1, False), (3, True), (3, False), (3, False)]
    for driver.stream, driver.is_capturing in turns:
        _cuda.run_cuda(there := on_gpu(job))
        assert_right(there, job)
    assert driver.uploads == [(GPU, stream, True) for stream in (1, 2, 3, 3)]


def without_nvrtc(driver, patch):
    patch.setattr(torch.version, "cuda", "98.0")


def without_a_driver(driver, patch):
    patch.setattr(_cuda_driver, "_LIBRARY", "/missing/libcuda.so.1")


def with_an_old_driver(driver, patch):
    driver.version.value, driver.architecture.value = 11_040, 80


def with_a_driver_too_old_for_the_ptx(driver, patch):
    driver.version.value = 1000 * driver.compiler.version[0]
    patch.setattr(driver.compiler, "version", (driver.compiler.version[0], 8))


def with_an_old_gpu(driver, patch):
    driver.architecture.value = 35


def with_a_driver_that_refuses_the_module(driver, patch):
    driver.load_status.value = 222


def without_the_source(driver, patch):
    patch.setattr(_nvrtc, "_SOURCE", Path("/missing"))
    patch.setattr(_cuda, "_compiled", _cuda._compiled.__wrapped__)


def with_kernels_that_are_wrong(driver, patch):
    patch.setattr(_cuda, "run_cuda", lambda job: None)


def on_rocm(driver, patch):
    patch.setattr(torch.version, "cuda", None)


def turned_off(driver, patch):
    patch.setenv("ZPP_CUDA", "0")


@pytest.mark.parametrize(
    ("fault", "cause_and_cure"),
    [
        (without_nvrtc, r"NVRTC.* did not load .*pip install 'nvidia-cuda-nvrtc==98\.\*'"),
        (without_a_driver, "driver did not load .*Install it"),
        (with_an_old_driver, r"supports CUDA 11\.4, and the kernels need 1[23]\.0\. Update"),
        (with_a_driver_too_old_for_the_ptx, r"CUDA 1[23]\.0, and the kernels need 1[23]\.8\. Upd"),
        (with_an_old_gpu, "this GPU is sm_35.*Install torch for an older CUDA"),
        (with_a_driver_that_refuses_the_module, "cuModuleLoadData gave CUDA error 222.*update"),
        (without_the_source, "cannot compile the kernels .*Install .*kernels.cuh"),
        (with_kernels_that_are_wrong, "differs from the reference .*report this"),
        (on_rocm, "need an NVIDIA GPU"),
        (turned_off, "ZPP_CUDA is 0.*Unset it"),
    ],
)
def test_the_reference_takes_over_with_one_warning_of_the_cause_and_the_cure(
    fault, cause_and_cure, driver, monkeypatch
):
    fault(driver, monkeypatch)
    with warnings.catch_warnings(record=True, action="always") as caught:
        is_fast, line = _backends.describe(GPU, ["int4"])
        for _ in range(2):
            _backends.run(there := on_gpu(encoding()))
            assert_right(there, encoding())
    assert not is_fast
    assert re.search(f"much slower: .*{cause_and_cure}", line)
    assert [str(each.message) for each in caught] == [line]
    assert driver.stack_depth() == 0


def test_a_full_gpu_is_an_error_and_the_kernels_load_once_there_is_room(driver):
    driver.load_status.value = 2
    with pytest.raises(torch.OutOfMemoryError, match="empty_cache"):
        _backends.run(on_gpu(encoding()))
    driver.load_status.value = 0
    assert _backends.describe(GPU, ["int4"])[0]


def test_a_first_use_inside_a_graph_is_refused_before_it_spoils_the_capture(driver):
    driver.is_capturing = True
    with pytest.raises(RuntimeError, match="once before capturing a CUDA graph"):
        _backends.run(on_gpu(encoding()))
    assert driver.modules.value == 0


@pytest.mark.parametrize(
    ("major", "architecture"),
    [(12, 70), (12, 80), (12, 100), (12, 120), (13, 75), (13, 100), (13, 120)],
)
def test_nvrtc_makes_machine_code_for_old_and_new_gpus(major, architecture):
    compiler = nvrtc(major)
    if architecture >= 100 and compiler.version < (12, 8):
        pytest.skip(f"{compiler} is older than sm_{architecture}")
    assert compiler.target(architecture) == Target(architecture)
    for kernel in "encode<zpp::cuda::Table<4>, true>", "decode<zpp::cuda::Integer<8>, false>":
        image, symbol = compiler.compile(f"zpp::cuda::{kernel}", Target(architecture))
        assert image.startswith(b"\x7fELF")
        assert b".text." + symbol in image


@pytest.mark.parametrize("major", [12, 13])
def test_a_gpu_that_nvrtc_does_not_know_gets_the_newest_ptx_that_it_can_run(major):
    compiler = nvrtc(major)
    assert compiler.target(99) == Target(90, is_ptx=True)
    target = compiler.target(NEWER_THAN_NVRTC)
    ptx, symbol = compiler.compile("zpp::cuda::decode<zpp::cuda::Float<8>, true>", target)
    assert f".target sm_{target.architecture}\n".encode() in ptx
    assert b".entry " + symbol in ptx


def test_headers_in_the_working_folder_do_not_replace_the_kernels(tmp_path, monkeypatch):
    (tmp_path / "cuda").mkdir()
    for header in _nvrtc._SOURCE.rglob("*.*h"):
        for folder in tmp_path, tmp_path / "cuda":
            (folder / header.name).write_text("#error a header of the user's\n")
    monkeypatch.chdir(tmp_path)
    image, symbol = nvrtc(13, 12).compile("zpp::cuda::measure_rows<true>", Target(90))
    assert b".text." + symbol in image


def test_the_search_for_nvrtc_passes_over_a_folder_that_cannot_be_read(monkeypatch):
    compiler, folders = nvrtc(13, 12), _nvrtc._folders
    unreadable = Path("/", "x" * 300)  # Permissions would not stop root, but this name does.
    monkeypatch.setattr(_nvrtc, "_folders", lambda major: [unreadable, *folders(major)])
    assert _nvrtc.Nvrtc(compiler.version[0]).version == compiler.version


@pytest.mark.parametrize("kernel", ["encode", "decode"])
def test_nvrtc_keeps_each_rounding_and_takes_the_problem_as_python_packs_it(kernel):
    """The emulator shows neither, since another compiler builds its kernels."""
    compiler, name = nvrtc(13, 12), f"zpp::cuda::{kernel}<zpp::cuda::Integer<4>, false>"
    ptx = _cuda._compiled(compiler, name, compiler.target(NEWER_THAN_NVRTC))[0].decode()
    # Without a rounding mode, the driver may fuse two of these.
    modes = set(re.findall(r"\b(?:add|sub|mul|div|rcp|sqrt)((?:\.\w+)*)\.f32\b", ptx))
    assert modes == {".rn"}
    assert re.findall(r"\.b8 \w+_param_0\[(\d+)\]", ptx) == [str(len(_native.problem(encoding())))]


def test_a_clone_without_the_extension_compiles_kernels_and_warns_on_the_cpu():
    program = f"""
import torch, zpp_quant
from zpp_quant import _backends, _nvrtc
_nvrtc.Nvrtc({nvrtc(13, 12).version[0]}).compile("zpp::cuda::measure_columns<>", _nvrtc.Target(90))
assert not _backends.describe(torch.device("cpu"), ["int8"])[0]
assert zpp_quant.QuantizedTensor.empty((1 << 25,), "int8").codes.nbytes == 32 << 20
assert zpp_quant.quantize(torch.ones(64), "int8").codes.eq(127).all()
"""
    # -S keeps the editable install, and with it the extension, out of sight.
    path = os.pathsep.join([str(Path(__file__).parent.parent / "src"), *sys.path])
    command, environ = [sys.executable, "-S", "-c", program], os.environ | {"PYTHONPATH": path}
    result = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert "its extension is not built" in result.stderr
