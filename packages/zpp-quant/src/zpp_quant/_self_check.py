"""A few milliseconds of comparison with the reference, before kernels are trusted on a device."""

from collections.abc import Callable

import torch
from torch import Tensor

from zpp_quant import _random
from zpp_quant._kernel_job import Action, KernelJob, run_reference
from zpp_quant._scheme import Scheme, always_rotates

_CPU = torch.device("cpu")
# Aligned and odd rows, short last blocks and groups, and a block wider than a warp.
_CASES = (
    (torch.bfloat16, 128, (2, 384), False, None),
    (torch.float16, 32, (3, 75), True, None),
    (torch.float32, 4096, (1, 4200), True, 7),
)


def check_kernels(run: Callable[[KernelJob], None], device: torch.device, format: str) -> None:
    fixed = always_rotates(format)
    for dtype, block_size, shape, rotate, noise_seed in _CASES:
        scheme = Scheme(format, block_size, rotate or fixed, 5 * rotate)
        # The user's random generators are left alone.
        values = ((_random.noise(1, *shape, _CPU).float() / 2**14 - 2) ** 3).to(dtype)
        codes = values.new_zeros(scheme.codes_shape(shape), dtype=torch.uint8)
        scales = values.new_zeros(scheme.scales_shape(shape), dtype=torch.float32)
        for action in Action:
            job = KernelJob(action, scheme, values, codes, scales, None if fixed else noise_seed)
            trial = job.copy_to(device)
            run(trial)
            run_reference(job)
            if not all(map(_same_bytes, trial.outputs, job.outputs)):
                raise RuntimeError(
                    f"zpp_quant's {format} kernel on {device} differs from the reference "
                    f"({action.name.lower()}, {dtype}, blocks of {block_size}), so it is not used. "
                    "Install zpp-quant again without fast-math flags, or with ZPP_CUDA=0 for a GPU"
                )


def _same_bytes(actual: Tensor, expected: Tensor) -> bool:
    return torch.equal(actual.cpu().view(torch.uint8), expected.view(torch.uint8))
