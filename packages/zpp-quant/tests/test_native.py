"""Every back end gives the reference's bytes, also where this machine can only emulate it."""

import dataclasses
import functools
import itertools
import platform
import shutil

import pytest
import torch
from hypothesis import given, note, settings

import runners
from quant_cases import (
    CPU_KERNELS,
    assert_same_result,
    balanced_jobs,
    formats,
    jobs,
    need_instruction_set,
    randn,
    shifted,
    solved,
)
from zpp_quant import _core, _native
from zpp_quant._formats import FORMATS
from zpp_quant._kernel_job import Action, Balance, KernelJob
from zpp_quant._pieces import Pieces
from zpp_quant._scheme import Scheme


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not installed: {', '.join(missing)}")


def copy_of(job):
    """At the same alignment."""
    return job.with_tensors(lambda tensor: shifted(tensor, tensor.storage_offset()))


@formats
@pytest.mark.parametrize("kind", [jobs, balanced_jobs], ids=["plain", "balanced"])
def test_this_processors_kernels_give_the_bytes_of_the_reference(kind, format):
    # Drawing a job and solving it take far longer than the kernels do, so all of them share it.
    @given(kind(format))
    def check(job):
        expected = solved(job)
        for instruction_set in _core.instruction_sets():
            note(instruction_set)
            _native.run_cpu(instruction_set, actual := copy_of(job))
            assert_same_result(actual, expected)

    check()


def wide_jobs():
    """Two matrices with too many columns for their gains to be kept, around one that has few."""
    pieces = Pieces([(0, 51000, 8300, 8000), (51200, 640, 40, 0), (51840, 9000, 8200, 0)])
    scheme, size = Scheme("int4", 128, True, 1), 60928
    values = randn(size) * randn(size, seed=1).exp()
    values[8600:16900] = 0  # A whole row, among others that are added up with it.
    codes, gains = (torch.zeros(n, dtype=torch.uint8) for n in (size // 2, pieces.gain_count))
    scales = torch.zeros(size // 128, dtype=torch.bfloat16)
    job = KernelJob(Action.MEASURE, scheme, values, codes, scales, 1, Balance(pieces, gains))
    for action in (Action.MEASURE, Action.ENCODE, Action.ADD):
        yield (job := dataclasses.replace(job, action=action))
        job = solved(job)


@functools.cache
def solved_batch():
    batch = list(wide_jobs())
    kinds = [(jobs, 45), (functools.partial(jobs, plain=True), 10), (balanced_jobs, 20)]
    for format, (kind, count) in itertools.product(FORMATS, kinds):

        @settings(max_examples=count)
        @given(kind(format))
        def collect(job):
            batch.append(job)

        collect()
    return batch, list(map(solved, batch))


def check_in_one_batch(run):
    """Emulators start too slowly to be run once for each example, so there is no shrinking."""
    batch, expected = solved_batch()
    run(batch := list(map(copy_of, batch)))
    for job, solution in zip(batch, expected, strict=True):
        assert_same_result(job, solution)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    need("g++")
    return runners.sanitized(tmp_path_factory.mktemp("sanitized"))


@pytest.mark.parametrize("instruction_set", CPU_KERNELS)
def test_cpu_kernels_pass_under_asan_and_ubsan(sanitized, instruction_set):
    need_instruction_set(instruction_set)
    check_in_one_batch(lambda batch: sanitized(instruction_set, batch))


def test_cuda_kernels_pass_under_the_warp_emulator_with_asan_and_ubsan(sanitized):
    check_in_one_batch(lambda batch: sanitized("cuda", batch))


def test_neon_kernels_pass_under_qemu(tmp_path):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    run = runners.on_qemu(tmp_path)
    for backend in ("neon", "portable"):
        check_in_one_batch(lambda batch, backend=backend: run(backend, batch))


def with_ties_to_even(run, batch):
    """Bochs 2.7 rounds ties away from zero when it converts to fp16, which no processor does."""
    halves = [j for j in batch if j.values.dtype == torch.float16 and j.action != Action.ENCODE]
    unrounded = [solved(dataclasses.replace(j, values=j.values.float())).values for j in halves]
    run(batch)
    for job, exact in zip(halves, unrounded, strict=True):
        found, even = job.values, exact.half()
        is_other_neighbour = (found != even) & (found.double() + even == 2 * exact.double())
        found[is_other_neighbour] = even[is_other_neighbour]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_avx512_kernels_pass_under_bochs(tmp_path):
    need("g++", "bochs")
    check_in_one_batch(functools.partial(with_ties_to_even, runners.on_bochs(tmp_path)))
