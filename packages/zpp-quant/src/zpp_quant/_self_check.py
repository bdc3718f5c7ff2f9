"""A few milliseconds of comparison with the reference, before kernels are trusted on a device."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from zpp_quant import _random
from zpp_quant._kernel_job import Action, Balance, KernelError, KernelJob, run_reference
from zpp_quant._pieces import Pieces
from zpp_quant._scheme import Scheme, always_rotates

_CPU = torch.device("cpu")
# Aligned and odd rows, short last blocks and groups, a block wider than a warp, and gains.
_CASES = (
    (torch.bfloat16, 128, (2, 384), False, None, None),
    (torch.float16, 32, (3, 75), True, None, None),
    (torch.float32, 4096, (1, 4200), True, 7, None),
    (torch.float32, 128, (1, 2048), True, 7, Pieces([(0, 1700, 50, 7), (1792, 200, 200, 0)])),
)


def check_kernels(run: Callable[[KernelJob], None], device: torch.device, format: str) -> None:
    for job in _jobs(format):
        trial = job.copy_to(device)
        run(trial)
        run_reference(job)
        if not all(map(_same_bytes, trial.outputs, job.outputs)):
            cure = "Install zpp-quant again without fast-math flags"
            if device.type == "cuda":
                cure = "Please report this, with the output of `python -m torch.utils.collect_env`"
            raise KernelError(
                f"zpp_quant's {format} kernel on {device} differs from the reference "
                f"({job.action.name.lower()}, {job.values.dtype}, blocks of "
                f"{job.scheme.block_size}), so it is not used. {cure}"
            )


def _jobs(format: str) -> Iterator[KernelJob]:
    """Yield the trial jobs. Each reads what the reference wrote in the job before it."""
    fixed = always_rotates(format)
    for dtype, block_size, shape, rotate, noise_seed, pieces in _CASES:
        scheme = Scheme(format, block_size, rotate or fixed, 5 * rotate)
        # The user's random generators are left alone.
        values = ((_random.noise(1, *shape, _CPU).float() / 2**14 - 2) ** 3).to(dtype)
        codes = values.new_zeros(scheme.codes_shape(shape), dtype=torch.uint8)
        scales = values.new_zeros(scheme.scales_shape(shape), dtype=torch.float32)
        actions, balance = [Action.ENCODE, Action.DECODE, Action.ADD], None
        if pieces:
            scales, balance = scales.bfloat16(), Balance(pieces, codes.new_zeros(pieces.gain_count))
            actions.insert(0, Action.MEASURE)
        noise_seed = None if fixed else noise_seed
        for action in actions:
            yield KernelJob(action, scheme, values, codes, scales, noise_seed, balance)


def _same_bytes(actual: Tensor, expected: Tensor) -> bool:
    return torch.equal(actual.cpu().view(torch.uint8), expected.view(torch.uint8))
