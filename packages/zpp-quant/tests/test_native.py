"""Every back end gives the reference's bytes, also where this machine can only emulate it."""

import platform
import shutil

import pytest
from hypothesis import given, settings

import runners
from quant_cases import CPU_KERNELS, assert_same_result, jobs, need_instruction_set, solved
from zpp_quant import _native
from zpp_quant._formats import FORMATS


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not installed: {', '.join(missing)}")


@pytest.mark.parametrize("instruction_set", CPU_KERNELS)
def test_cpu_kernels_give_the_bytes_of_the_reference(instruction_set):
    need_instruction_set(instruction_set)
    for format in FORMATS:

        @given(jobs(format))
        def check(job):
            expected = solved(job)
            _native.run_cpu(instruction_set, job)
            assert_same_result(job, expected)

        check()


def check_in_one_batch(run, examples):
    """Emulators start too slowly to be run once for each example, so there is no shrinking."""
    batch = []
    for format in FORMATS:

        @settings(max_examples=examples)
        @given(jobs(format))
        def collect(job):
            batch.append(job)

        collect()
    expected = list(map(solved, batch))
    run(batch)
    for job, solution in zip(batch, expected, strict=True):
        assert_same_result(job, solution)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    need("g++")
    return runners.sanitized(tmp_path_factory.mktemp("sanitized"))


@pytest.mark.parametrize("instruction_set", CPU_KERNELS)
def test_cpu_kernels_pass_under_asan_and_ubsan(sanitized, instruction_set):
    need_instruction_set(instruction_set)
    check_in_one_batch(lambda batch: sanitized(instruction_set, batch), 50)


def test_cuda_kernels_pass_under_the_warp_emulator_with_asan_and_ubsan(sanitized):
    check_in_one_batch(lambda batch: sanitized("cuda", batch), 50)


def test_neon_kernels_pass_under_qemu(tmp_path):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    run = runners.on_qemu(tmp_path)
    for backend in ("neon", "portable"):
        check_in_one_batch(lambda batch, backend=backend: run(backend, batch), 50)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_avx512_kernels_pass_under_bochs(tmp_path):
    need("g++", "bochs")
    check_in_one_batch(runners.on_bochs(tmp_path), 50)
