"""From `TrainingArguments`, and a ds_config.json if there is one, to a `Config`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import transformers

from zpp_train._base.config import Config, refuse_coordinator
from zpp_train._base.files import parse_json
from zpp_train._frontends.ds_config.keys import (
    ACCUMULATION,
    BATCH,
    HALF_RATES,
    MICRO_BATCH,
    SCHEDULERS,
)
from zpp_train._frontends.ds_config.reader import DsConfig
from zpp_train._frontends.ds_config.settings import filled

_REFUSED = {
    "deepspeed": "import TrainingArguments from zpp_train, or give the file as zpp_config=",
    "fsdp": "remove it, since zpp shards the model",
    "parallelism_config": "remove it, since zpp has no model parallelism",
    "auto_find_batch_size": "give per_device_train_batch_size",
    "bf16_full_eval": "remove it, since evaluation runs in the precision of training",
    "fp16_full_eval": "remove it, since evaluation runs in the precision of training",
    "save_on_each_node": "give an output_dir that all nodes share",
}
_REGIONAL = "ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"
_IS_CLAIMED = "_has_zpp_trainer"
# Arguments that zpp reads only once, for the Config and for the optimizer. A later change raises.
OF_CONFIG = ("max_grad_norm", "bf16", "fp16", "ddp_timeout")
OF_OPTIMIZER = (
    *("learning_rate", "weight_decay", "optim", "optim_args"),
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
)


@dataclasses.dataclass
class TrainingArguments(transformers.TrainingArguments):  # type: ignore[misc]
    """Keeps `deepspeed=` for zpp's Trainer, where the original would start DeepSpeed."""

    def __post_init__(self) -> None:
        source = vars(self)["deepspeed"]
        # Hide the source from the original, which would start DeepSpeed. It then goes back into its
        # field, so that dataclasses.replace copies it.
        self.deepspeed = None
        super().__post_init__()
        is_json = isinstance(source, str) and source.lstrip().startswith("{")
        self.deepspeed = parse_json(source, Path("--deepspeed")) if is_json else source

    @property
    def deepspeed_plugin(self) -> Any:
        """Raises a ValueError if `deepspeed` is set and the reader is not zpp's Trainer.

        Every Trainer reads this as it starts, and the original would then drop the config.
        """
        if self.deepspeed and not vars(self).get(_IS_CLAIMED):
            raise ValueError(
                "only zpp's Trainer reads deepspeed= from zpp_train.TrainingArguments; import "
                "Trainer from zpp_train too"
            )
        return vars(self).get("deepspeed_plugin")

    @deepspeed_plugin.setter
    def deepspeed_plugin(self, plugin: Any) -> None:
        self.__dict__["deepspeed_plugin"] = plugin


def source_in(args: Any) -> Any:
    return args.deepspeed or None if isinstance(args, TrainingArguments) else None


def claim(argument: object) -> None:
    """If it is zpp's `TrainingArguments`, note that zpp's Trainer will read its `deepspeed`."""
    if source_in(argument):
        vars(argument)[_IS_CLAIMED] = True


def check_arguments(args: Any, ranks: int) -> None:
    claim(args)
    for name, fix in _REFUSED.items():
        if getattr(args, name, None) and not (name == "deepspeed" and source_in(args)):
            raise ValueError(f"zpp's Trainer cannot use TrainingArguments.{name}; {fix}")
    if getattr(args, "deepspeed_plugin", None) is not None:
        raise ValueError("Accelerate is set up for DeepSpeed; start the job with torchrun")
    if args.torch_compile and os.environ.get(_REGIONAL, "").lower() in ("1", "true", "yes", "on"):
        raise ValueError(
            f"with {_REGIONAL}, Accelerate would compile copies of the prepared modules; unset "
            f"it, and call compile() on each block"
        )
    if args.n_gpu > 1:
        raise ValueError(f"this process sees {args.n_gpu} GPUs; start one for each with torchrun")
    if args.world_size != ranks:
        raise ValueError(
            f"the job has {ranks} ranks, but TrainingArguments sees {args.world_size}; on CPUs, "
            f"set use_cpu=True"
        )


def batch_facts(args: Any) -> dict[str, int]:
    """Each rank cuts all of the data into batches, and keeps every n-th. So sizes must agree."""
    names = (ACCUMULATION, "per_device_train_batch_size", "per_device_eval_batch_size")
    return {name: getattr(args, name) for name in names}


def own_config(config: Config | None, args: Any) -> Config:
    """Check `config` against `args`, which decide the clipping and the accumulation."""
    half = _half(args)
    config = config or Config(precision=half or "fp32")
    refuse_coordinator(config, "the Trainer")
    if half not in (None, config.precision):
        raise ValueError(
            f"TrainingArguments has {half}, but Config.precision is {config.precision}"
        )
    norm = args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None
    for ours, name, value in (
        (config.max_grad_norm, "max_grad_norm", norm),
        (config.accumulation_steps, ACCUMULATION, args.gradient_accumulation_steps),
    ):
        if ours not in (None, value):
            raise ValueError(
                f"TrainingArguments.{name} is {value}, but the Config has {ours}; set it in "
                f"TrainingArguments alone"
            )
    return dataclasses.replace(config, max_grad_norm=norm, accumulation_steps=None)


def with_timeout(config: Config, args: Any) -> Config:
    """Use `ddp_timeout` only if the user set it, so that a script's own group keeps its timeout."""
    if config.timeout is not None or args.ddp_timeout == transformers.TrainingArguments.ddp_timeout:
        return config
    return dataclasses.replace(config, timeout=args.ddp_timeout)


def with_arguments(file: DsConfig, args: Any) -> DsConfig:
    micro, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
    given = {
        MICRO_BATCH: ("per_device_train_batch_size", micro),
        ACCUMULATION: (ACCUMULATION, steps),
        BATCH: ("batch size over all ranks", micro * steps * args.world_size),
        "gradient_clipping": ("max_grad_norm", max(args.max_grad_norm or 0, 0)),
    }
    if half := _half(args):
        given[f"{half}.enabled"] = half, True
    if "optimizer.type" in file.values:
        given["optimizer.params.lr"] = "learning_rate", args.learning_rate
    optional = {
        "optimizer.params.betas": ("(adam_beta1, adam_beta2)", (args.adam_beta1, args.adam_beta2)),
        "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
    }
    is_adam = file.values.get("optimizer.type") in ("Adam", "AdamW")
    given |= {key: each for key, each in optional.items() if is_adam or _has(file, key)}
    return filled(file, _named(given))


def with_schedule(file: DsConfig, args: Any, steps: int) -> DsConfig:
    given = {
        "warmup_max_lr": ("learning_rate", args.learning_rate),
        "warmup_num_steps": ("warmup_steps", max(1, args.get_warmup_steps(steps))),
        "total_num_steps": ("count of steps", steps),
    }
    if file.values.keys() & HALF_RATES:  # Each group then peaks at its own rate.
        del given["warmup_max_lr"]
        file = dataclasses.replace(file, auto=file.auto | {"scheduler.params.warmup_max_lr"})
    taken = given.keys() & SCHEDULERS[file.values["scheduler.type"]].keys()
    return filled(file, _named({f"scheduler.params.{key}": given[key] for key in sorted(taken)}))


def _has(file: DsConfig, key: str) -> bool:
    return key in file.values or key in file.auto


def _half(args: Any) -> str | None:
    return args.mixed_precision if args.mixed_precision in ("bf16", "fp16") else None


def _named(given: dict[str, tuple[str, Any]]) -> dict[str, tuple[str, Any]]:
    return {key: (f"TrainingArguments' {name}", value) for key, (name, value) in given.items()}
