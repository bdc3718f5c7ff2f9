"""Strict mode: a simulated GPU and NCCL, on which CPUs run the code that GPUs would run.

After `install`, torch has a `cuda` device whose memory is the host's and whose kernels are the
CPU's, and an "nccl" back end whose bytes gloo moves. Both raise where the real ones would fail, or
might. docs/development.md lists the rules.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from strict import cuda_module, native, nccl_module, quantizer
from strict.launch_order import Message, check_order


@dataclass(frozen=True)
class Record:
    """What one rank has done since the record before."""

    violations: list[str]
    messages: list[Message]


def install() -> None:
    """Give this process the simulated GPU, for good. It must come before the first backward."""
    torch.ops.load_library(native.built())
    torch.ops.strict.install()
    cuda_module.install()
    nccl_module.install()
    quantizer.install()


def is_installed() -> bool:
    return hasattr(torch.ops.strict, "install")


def take_record() -> Record:
    violations, lines = torch.ops.strict.settle()
    return Record(violations, [Message.parse(line) for line in lines])


def check(records: list[Record]) -> None:
    """Raise an AssertionError if the ranks of a job have broken a rule."""
    for rank, record in enumerate(records):
        assert not record.violations, f"rank {rank}: {record.violations[0]}"
    check_order([record.messages for record in records])


@contextmanager
def host_waits() -> Iterator[list[str]]:
    """Afterwards, the list names each call in the block that made the host wait for the device."""
    before, waits = len(torch.ops.strict.waits()), list[str]()
    yield waits
    waits += torch.ops.strict.waits()[before:]


@contextmanager
def messages() -> Iterator[list[Message]]:
    """Afterwards, the list has what this rank has launched on NCCL in the block."""
    before, found = len(torch.ops.strict.launches()), list[Message]()
    yield found
    found += map(Message.parse, torch.ops.strict.launches()[before:])
