"""What one micro-batch holds, moment by moment, found by a dry run of its forward and backward."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from torch import Tensor, nn

from zpp_train._base.torch_internals import is_in_backward, tree_leaves
from zpp_train._cli.plan.dry_run import DryRun, as_on_a_device
from zpp_train._cli.plan.peak import Event, Moment


def trace(
    units: Mapping[nn.Module, Sequence[Tensor]], loss: Callable[[], Tensor], *, on_gpu: bool
) -> list[Moment]:
    """`units` maps each unit to its parameters, with the whole model first."""
    model, run, moments = next(iter(units)), DryRun(), list[Moment]()
    run.live_bytes = sum(buffer.nbytes for buffer in model.buffers())

    def note(event: Event, unit: int, gradient_bytes: int = 0) -> None:
        if moments:
            moments[-1].peak_bytes = run.peak_bytes
        run.peak_bytes = run.live_bytes
        moments.append(Moment(event, unit, run.live_bytes, gradient_bytes=gradient_bytes))

    def begin(unit: int, *_: object) -> None:
        if not is_in_backward():  # Activation checkpointing reruns a block's forward in backward.
            note(Event.FORWARD, unit)

    def end(unit: int, _: nn.Module, args: object, output: object) -> None:
        if not is_in_backward():
            note(Event.FORWARD_END, unit)
            results = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]
            for result in results[:1]:
                result.register_hook(lambda _: note(Event.BACKWARD, unit))

    def take(unit: int, parameter: Tensor) -> None:
        parameter.grad = None
        note(Event.GRADIENT, unit, parameter.nbytes)

    with ExitStack() as stack:
        for at, (module, parameters) in enumerate(units.items()):
            stack.enter_context(module.register_forward_pre_hook(functools.partial(begin, at)))
            stack.enter_context(module.register_forward_hook(functools.partial(end, at)))
            for parameter in (each for each in parameters if each.requires_grad):
                hook = functools.partial(take, at)
                stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        with as_on_a_device(on_gpu=on_gpu), run:
            loss().backward()
    moments[-1].peak_bytes = run.peak_bytes
    return moments
