"""The kernels outside Python: under sanitizers, a warp emulator, qemu and Bochs.

Each function builds in `folder`. All but `stand_in_driver` return one that does jobs in place.
"""

import itertools
import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from zpp_quant import _native

NATIVE = Path(__file__).parent / "native"
CPU_SOURCES = sorted((NATIVE.parent.parent / "csrc" / "cpu").glob("*.cpp"))
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def sanitized(folder):
    """For this processor's instruction sets and for "cuda", given as the first argument."""
    sources = [NATIVE / "cuda_on_host.cpp", NATIVE / "hosted.cpp", *CPU_SOURCES]
    program = _build(folder, "g++", sources, ["-O0", "-g1", "-Wno-unknown-pragmas", *SANITIZERS])
    return lambda backend, jobs: _run(folder, [program, backend, "jobs"], jobs)


def stand_in_driver(folder):
    """The path of a library in the place of libcuda. It reports misaligned accesses on stderr."""
    flags = ["-fPIC", "-Wno-unknown-pragmas", "-fsanitize=alignment"]
    return _build(folder, "g++", [NATIVE / "stand_in_driver.cpp"], flags, ["-shared", "-ldl"])


def on_qemu(folder):
    sources = [NATIVE / "hosted.cpp", *CPU_SOURCES]
    program = _build(folder, "aarch64-linux-gnu-g++", sources, ["-O3"], ["-static"])
    # The oldest 64-bit core, so that nothing beyond plain NEON gets through.
    qemu = ["qemu-aarch64", "-cpu", "cortex-a53"]
    return lambda backend, jobs: _run(folder, [*qemu, program, backend, "jobs"], jobs)


def on_bochs(folder):
    program_at, jobs_at = 0x100000, 0x800000
    addresses = [f"-DPROGRAM={program_at}", f"-DJOBS={jobs_at}"]
    flags = ["-O3", "-fno-pie", "-fno-stack-protector", "-U_FORTIFY_SOURCE", *addresses]
    linking = ["-static", "-nostdlib", "-lgcc", "-Wl,-N,--oformat=binary,--build-id=none,-estart"]
    sources = [NATIVE / "bare_metal.cpp", *CPU_SOURCES]
    _build(folder, "g++", sources, flags, [*linking, f"-Wl,--section-start=.init={program_at:x}"])
    _call(folder, ["g++", "-c", *addresses, NATIVE / "rom.S", "-o", "rom.o"])
    _call(folder, ["objcopy", "-O", "binary", "-j", ".text", "rom.o", "rom"])
    (folder / "bochsrc").write_text(
        f"""
        cpu: model=corei7_skylake_x, reset_on_triple_fault=0
        memory: guest=256, host=256
        romimage: file=rom
        optramimage1: file=image, address={program_at:#x}
        display_library: term
        speaker: enabled=0
        sound: driver=dummy
        magic_break: enabled=1
        panic: action=fatal
        """
    )

    def run(jobs):
        program, data = (folder / "runner").read_bytes(), _serialize(jobs)
        (folder / "image").write_bytes(program.ljust(jobs_at - program_at, b"\0") + data)
        size = len(data)
        (folder / "commands").write_text(f'continue\nwritemem "jobs" {jobs_at:#x} {size}\nquit\n')
        _run(folder, ["bochs", "-q", "-f", "bochsrc", "-rc", "commands"], jobs)

    return run


def _build(folder, compiler, sources, flags, linking=()):
    def compile_one(source):
        _call(folder, [compiler, *FLAGS, *flags, "-c", source])
        return f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    _call(folder, [compiler, *flags, *objects, *linking, "-o", "runner"])
    return folder / "runner"


def _call(folder, command):
    environ = os.environ | {"TERM": "dumb", "ASAN_OPTIONS": "detect_leaks=0"}
    result = subprocess.run(
        command, cwd=folder, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=280
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-5000:]


def _run(folder, command, jobs):
    (folder / "jobs").write_bytes(_serialize(jobs))
    _call(folder, command)
    done = torch.frombuffer(bytearray((folder / "jobs").read_bytes()), dtype=torch.uint8)
    at = 0
    for job in jobs:
        at += len(_header(job))
        for buffer in _buffers(job):
            buffer.copy_(done[at : at + len(buffer)])
            at += -(-len(buffer) // 64) * 64


def _serialize(jobs):
    parts = ([_header(job), *(_padded(b.numpy().tobytes()) for b in _buffers(job))] for job in jobs)
    return b"".join(itertools.chain.from_iterable(parts)) + bytes(512)


def _header(job):
    return _padded(struct.pack("5q", *map(len, _buffers(job))) + _native.problem(job))


def _buffers(job):
    table = gains = job.codes.new_empty(0)
    if job.balance:
        table, gains = job.balance.pieces.table, job.balance.gains
    tensors = job.values, job.codes, job.scales, table, gains
    return [tensor.view(-1).view(torch.uint8) for tensor in tensors]


def _padded(data):
    return data + bytes(-len(data) % 64)
