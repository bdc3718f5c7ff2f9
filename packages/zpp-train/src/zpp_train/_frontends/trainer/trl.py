"""What TRL's trainers do that the original Trainer does not. Their private names are all here.

Nothing here imports TRL, or touches a Trainer that is not one of TRL's.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from zpp_train._base.config import Config
from zpp_train._hf.buffers import narrowed_buffers
from zpp_train._job.failures import waiting_for
from zpp_train._runtime.interface import Prepared
from zpp_train._runtime.optimizer import PreparedOptimizer
from zpp_train._weights.gathering import whole_values


def check(trainer: Any, config: Config) -> None:
    """Refuse the options that would fail later, or compute something else."""
    if not _is_from_trl(type(trainer)):
        return
    refused: dict[str, str] = {}
    if config.precision in ("bf16", "fp16"):
        refused["cast_lm_head_to_fp32"] = f"zpp keeps the head in {config.precision}; remove it"
    if config.frozen is not None:
        why = "it would read the codes of Config.frozen as weights; remove one of them"
        refused |= dict.fromkeys(("use_vllm", "sync_ref_model"), why)
    if config.stage == 3:
        why = "it needs whole weights on each rank; give zpp_config=Config(stage=2)"
        names = "use_vllm", "use_transformers_continuous_batching", "activation_offloading"
        refused |= dict.fromkeys(names, why)
    for name, why in refused.items():
        if getattr(trainer.args, name, False):
            raise ValueError(f"zpp's Trainer cannot use {name}: {why}")


def before_init_ends(trainer: Any, make_runnable: Callable[[], None]) -> None:
    """Shard first if `precompute_ref_log_probs` runs the models inside the constructor."""
    if not (_is_from_trl(type(trainer)) and hasattr(trainer, "_precompute_ref_logps")):
        return
    precompute = trainer._precompute_ref_logps

    def runnable_first(*args: Any, **kwargs: Any) -> Any:
        make_runnable()
        return precompute(*args, **kwargs)

    trainer._precompute_ref_logps = runnable_first


def after_prepare(trainer: Any, optimizer: PreparedOptimizer) -> None:
    if not _is_from_trl(type(trainer)):
        return
    prepared = optimizer._prepared
    reference = getattr(trainer, "ref_model", None)
    # The losses subtract the reference's log-probabilities, so it must round as the model does.
    is_castable = reference is not None and not getattr(reference, "is_quantized", False)
    if is_castable and prepared.dtype != torch.float32:
        _cast(trainer.ref_model, prepared.dtype)
    offloader: Any = getattr(trainer, "maybe_activation_offload_context", None)
    if hasattr(offloader, "update_model_params"):
        # The offloader tells weights from activations by their addresses, which `prepare` has
        # changed.
        offloader.update_model_params(prepared.model)
    for callback in trainer.callback_handler.callbacks:
        if _is_from_trl(type(callback)) and hasattr(callback, "sync_target_model"):
            mix = callback._sync_target_model
            callback.sync_target_model = functools.partial(_sync_reference, prepared, mix)
    for name in ("_tool_call_loop", "rollout_func"):
        if (rollouts := getattr(trainer, name, None)) is not None:
            inner = rollouts.inner if isinstance(rollouts, _Rollouts) else rollouts
            setattr(trainer, name, _Rollouts(inner, prepared))


def _is_from_trl(kind: type) -> bool:
    return any(base.__module__.startswith("trl.") for base in kind.__mro__)


def _cast(reference: nn.Module, dtype: torch.dtype) -> None:
    """Cast `reference` as `prepare` casts the model, leaving the same buffers in fp32."""
    for tensor in (*narrowed_buffers(reference, dtype), *reference.parameters()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)


@waiting_for("the weights for the reference model")
def _sync_reference(
    prepared: Prepared, mix: Callable[..., None], _: nn.Module, reference: nn.Module, alpha: float
) -> None:
    """TRL's `mix` reads only `parameters()`, and gets the masters whole, one at a time."""
    prepared.pause()
    prepared.synchronize()
    wholes = (whole_values(entry, prepared.together) for entry in prepared.entries())
    mix(SimpleNamespace(parameters=lambda: wholes), reference, alpha)


class _Rollouts:
    """Waits for all ranks' forwards after a rollout, before TRL starts a collective of its own.

    Ranks generate different numbers of turns, and in stage 3 each forward needs the other ranks.
    """

    def __init__(self, inner: Callable[..., Any], prepared: Prepared) -> None:
        self.inner, self._prepared = inner, prepared

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.inner(*args, **kwargs)
        self._prepared.wait_for_forwards()
        return result
