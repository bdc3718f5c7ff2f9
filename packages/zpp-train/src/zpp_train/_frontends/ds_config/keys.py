"""The keys of a ds_config.json, by their dotted paths in lower case."""

from zpp_train._base.choices import LAYOUTS, PRECISIONS, WIRE_FORMATS
from zpp_train._frontends.ds_config.values import (
    Parser,
    flag,
    flag_or_size,
    name,
    number,
    one_of,
    pair,
    per_group,
    text,
    whole,
)

BATCH, MICRO_BATCH = "train_batch_size", "train_micro_batch_size_per_gpu"
ACCUMULATION, ZERO = "gradient_accumulation_steps", "zero_optimization"


def _within(section: str, names: str) -> list[str]:
    return [f"{section}.{each}" for each in names.split()]


def _each(names: str, parser: Parser) -> dict[str, Parser]:
    return dict.fromkeys(names.split(), parser)


OPTIMIZERS = (
    *("Adam", "AdamW", "Muon", "SGD"),
    *("Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop"),
)
# The separate rates of Muon's two halves: the hidden matrices, and Adam's parameters.
HALF_RATES = ("optimizer.params.muon_lr", "optimizer.params.adam_lr")
_OPTIMIZER_PARAMS = (
    _each("lr eps weight_decay momentum dampening alpha rho lr_decay momentum_decay", number)
    | _each("adam_w_mode torch_adam amsgrad maximize nesterov centered", flag)
    | _each("initial_accumulator_value muon_lr adam_lr", number)
    | {"betas": pair}
)
_START = {"last_batch_iteration": lambda value: -1 if value in (-1, "-1") else whole(0)(value)}
_WARM_UP = _START | {"warmup_num_steps": whole(1), "warmup_type": one_of(("log", "linear"))}
_RATES, _TOTAL = _each("warmup_min_lr warmup_max_lr", per_group), {"total_num_steps": whole(1)}
SCHEDULERS: dict[str, dict[str, Parser]] = {
    "WarmupLR": _WARM_UP | _RATES,
    "WarmupDecayLR": _WARM_UP | _RATES | _TOTAL,
    "WarmupCosineLR": _WARM_UP | _TOTAL | _each("warmup_min_ratio cos_min_ratio", number),
    "OneCycle": _START
    | _each("cycle_min_lr cycle_max_lr cycle_min_mom cycle_max_mom", per_group)
    | _each("decay_lr_rate decay_mom_rate decay_step_size", number)
    | _each("cycle_second_step_size cycle_first_stair_count cycle_second_stair_count", whole(0))
    | {"cycle_first_step_size": whole(1), "cycle_momentum": flag},
}
_OWN = {
    "layout": one_of(LAYOUTS),
    "precision": one_of(PRECISIONS),
    "stage": whole(0, 3),
    "hpz": flag_or_size,
    **_each("count_zero_gradients overlap", flag),
    **_each("timeout outer_lr outer_momentum", number),
    **_each("weights gradients", one_of(WIRE_FORMATS)),
    **_each("frozen frozen_embeddings", name),
    **_each("drift_check_steps ranks_per_node local_steps", whole(1)),
}
_DEVICE = one_of(("none", "cpu"))
_PLACE = {"output_path": "the folder above the job's", "job_name": "the job's folder"}
# The settings of each monitor, beside `enabled`.
MONITORS = {
    "tensorboard": _PLACE,
    "csv_monitor": _PLACE,
    "wandb": {"project": "W&B's project", "group": "W&B's group", "team": "W&B's entity"},
}

# Each key that has an effect: how to read it, and what it means.
USED: dict[str, tuple[Parser, str]] = {
    BATCH: (whole(1), "samples in a step, over all ranks"),
    MICRO_BATCH: (whole(1), "samples in one rank's micro-batch"),
    ACCUMULATION: (whole(1), "micro-batches in a step"),
    "gradient_clipping": (number, "the most that the global norm may be; 0 is no limit"),
    "dataloader_drop_last": (flag, "whether the loader drops a short last batch"),
    "bf16.enabled": (flag, "whether the precision is bf16"),
    "fp16.enabled": (flag, "whether the precision is fp16"),
    "fp16.loss_scale": (number, "in fp16, a static loss scale; 0 is dynamic"),
    "fp16.initial_scale_power": (whole(0, 127), "log2 of the first dynamic scale"),
    "fp16.loss_scale_window": (whole(1), "clean steps before a dynamic scale doubles"),
    "fp16.hysteresis": (whole(0), "overflows before a dynamic scale halves"),
    "fp16.consecutive_hysteresis": (flag, "whether those must come in a row"),
    "fp16.min_loss_scale": (number, "the least dynamic scale"),
    "optimizer.type": (one_of(OPTIMIZERS), "torch's optimizer; Adam is AdamW by default"),
    **{f"optimizer.params.{k}": (v, "for the optimizer") for k, v in _OPTIMIZER_PARAMS.items()},
    "scheduler.type": (one_of(SCHEDULERS), "the schedule of the learning rate"),
    **{
        f"scheduler.params.{key}": (parser, "for the schedule")
        for params in SCHEDULERS.values()
        for key, parser in params.items()
    },
    f"{ZERO}.stage": (whole(0, 3), "3 is the world layout; 0 to 2 are stage 2 of the node layout"),
    f"{ZERO}.zero_quantized_weights": (flag, "whether weights travel quantized"),
    f"{ZERO}.zero_quantized_gradients": (flag, "whether gradients travel quantized"),
    f"{ZERO}.zero_quantized_nontrainable_weights": (flag, "whether frozen weights are int8"),
    f"{ZERO}.zero_hpz_partition_size": (whole(0), "ranks that share an hpZ copy; 1 is no copy"),
    f"{ZERO}.mics_shard_size": (
        lambda value: 0 if value in (-1, "-1") else whole(0)(value),
        "the node layout, with so many ranks for a node; 0 and -1 are off",
    ),
    f"{ZERO}.offload_optimizer.device": (_DEVICE, "where masters and moments are offloaded"),
    f"{ZERO}.offload_param.device": (_DEVICE, "in stage 3, where these and the weights are"),
    **{f"zpp.{key}": (parser, f"Config.{key}") for key, parser in _OWN.items()},
    **{f"{monitor}.enabled": (flag, "whether an engine logs there") for monitor in MONITORS},
    **{f"{m}.{key}": (text, what) for m, own in MONITORS.items() for key, what in own.items()},
}

RENAMED = {"bfloat16": "bf16"}
# Flags that stand for the device "cpu".
OLD_OFFLOAD = {
    f"{ZERO}.cpu_offload": f"{ZERO}.offload_optimizer.device",
    f"{ZERO}.cpu_offload_param": f"{ZERO}.offload_param.device",
    f"{ZERO}.cpu_offload_params": f"{ZERO}.offload_param.device",
}

_STAGE3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
    max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save
    gather_fp16_weights_on_model_save module_granularity_threshold use_all_reduce_for_fetch_params
    allgather_sequential"""
_TOP = """steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers
    flops_profiler comms_logger tensorboard wandb csv_monitor comet aio compile graph_harvesting
    activation_checkpointing prescale_gradients gradient_predivide_factor disable_allgather
    disable_python_gc communication_data_type seq_parallel_communication_data_type fp32_allreduce
    sparse_gradients vocabulary_size zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
    use_data_before_expert_parallelism nebula datastates"""
_OFFLOAD = """pin_memory nvme_path buffer_count buffer_size max_in_cpu pipeline pipeline_read
    pipeline_write fast_init ratio super_offload cpuadam_cores_perc"""

# Keys that change no result, and are ignored. A section here is ignored with all of its keys,
# except for the monitors' sections, which are read.
TUNING = {
    *_TOP.split(),
    *_within(ZERO, _STAGE3),
    *(f"{ZERO}.stage3_{each}" for each in _STAGE3.split()),
    *_within(
        ZERO,
        """contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
        allgather_partitions allgather_bucket_size overlap_comm compute_grad_norm sub_group_size
        retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint
        cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1 round_robin_gradients
        parameter_alignment memory_efficient_linear pipeline_loading_checkpoint leaf_module
        override_module_apply log_trace_cache_warnings enable_sanity_checks grad_hooks
        save_muon_momentum_buffer_in_memory mics_hierarchical_params_gather""",
    ),
    *_within(f"{ZERO}.offload_optimizer", _OFFLOAD),
    *_within(f"{ZERO}.offload_param", _OFFLOAD),
    *_within("bf16", "immediate_grad_update check_overflow check_grad_overflow"),
    *_within("bf16", "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"),
    *_within("fp16", "auto_cast"),
    *_within("optimizer", "legacy_fusion params.fused params.foreach params.fp32_optimizer_states"),
    "optimizer.params.ns_method",  # Both of DeepSpeed's methods compute torch's polynomial.
    *_within("checkpoint", "tag_validation load_universal parallel_write writer"),
    "checkpoint.use_node_local_storage",  # Each save finds out which nodes share its folder.
    *_within("data_types", "grad_accum_dtype"),
}

_SHARDING = "shard the model with zero_optimization.stage 3"
_PRECISION = "use bf16.enabled or fp16.enabled"
_MASTERS = "masters and moments are always fp32; zero_optimization.stage 3 shards all of them"
_DATA = "choose the samples in your own loader"
_FROZEN = "zpp.frozen keeps frozen weights quantized"

# Features that zpp lacks and that would change the result. Each has the value that turns it off,
# and the advice for the error.
LACKING: dict[str, tuple[object, str]] = {
    **dict.fromkeys(("pipeline", "expert_parallel"), (False, _SHARDING)),
    **dict.fromkeys(
        (*_within("tensor_parallel", "autotp_size tp"), "sequence_parallel_size"), (1, _SHARDING)
    ),
    **dict.fromkeys(("amp", "torch_autocast"), (False, _PRECISION)),
    **dict.fromkeys(_within("data_types", "param_dtype buffer_dtype"), (False, _PRECISION)),
    "data_types.keep_in_fp32_modules": (False, _PRECISION),
    "fp16.fp16_master_weights_and_grads": (False, _MASTERS),
    "bf16.bf16_master_weights_and_grads": (False, _MASTERS),
    "bf16.bf16_optimizer_states": (False, _MASTERS),
    **dict.fromkeys(("curriculum_learning", "data_efficiency"), (False, _DATA)),
    **dict.fromkeys(
        ("compression_training", "quantize_training", "weight_quantization", "eigenvalue"),
        (False, _FROZEN),
    ),
    "progressive_layer_drop": (False, "skip layers in the model's own forward"),
    "sparse_attention": (False, "choose the attention in the model itself"),
    "hybrid_engine": (False, "the model's own generate() works"),
    "elasticity": (False, "a checkpoint resumes on any number of nodes"),
    "autotuning": (False, "`zpp plan` compares the layouts"),
    "gradient_allreduce_op": ("mean", "gradients are averaged; scale the loss for a sum"),
    "managed_gradient_accumulation": (True, "call engine.set_gradient_accumulation_boundary"),
    "max_grad_norm": (False, "use gradient_clipping"),
    "optimizer.params.max_grad_norm": (False, "use gradient_clipping"),
    "optimizer.params.per_head_muon": (False, "torch's Muon orthogonalizes whole matrices"),
    "optimizer.params.bias_correction": (True, "torch's Adam always corrects the bias"),
    **dict.fromkeys(
        _within(ZERO, "zenflow reflow"), (False, "offload_optimizer with the device cpu")
    ),
    f"{ZERO}.zeropp_loco_param": (False, "zero_quantized_gradients needs no error feedback here"),
}

_ONE_BIT = 'AdamW, with "zpp": {"layout": "node"} or {"local_steps": 32} for fewer bytes'
# For values that zpp lacks, the nearest replacement.
NEAREST = {
    "nvme": 'the device "cpu"',
    **dict.fromkeys(("fusedadam", "cpuadam"), "AdamW"),
    **{
        kind.lower(): f"a {kind} of your own, such as pytorch_optimizer's, passed as the optimizer"
        for kind in ("Lamb", "Lion")
    },
    **dict.fromkeys(("onebitadam", "zerooneadam", "onebitlamb"), _ONE_BIT),
    "lrrangetest": 'WarmupLR with "warmup_type": "linear"',
}

# The keys that a misplaced or misspelled key is matched against. The monitors' settings are left
# out, since scripts keep a "project" or an "output_path" of their own.
KNOWN = {*(key for key in USED if key.partition(".")[0] not in MONITORS)}
KNOWN |= {*OLD_OFFLOAD, *TUNING, *LACKING}
SECTIONS = {key[:at] for key in KNOWN for at, letter in enumerate(key) if letter == "."}
