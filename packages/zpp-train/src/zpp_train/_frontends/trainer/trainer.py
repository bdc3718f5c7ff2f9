"""`transformers.Trainer` over `prepare`. All its private names that we rely on are in this file."""

import inspect
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.optim import Optimizer

from zpp_core import Topology
from zpp_optim._combined import combined
from zpp_train._base.compiled import plain_name, unwrapped
from zpp_train._base.config import Config
from zpp_train._base.slots import find_slots, substituted
from zpp_train._base.torch_internals import uncompiled
from zpp_train._base.units import UnitSpec
from zpp_train._checkpoint.background import saves_of
from zpp_train._checkpoint.claims import Claims
from zpp_train._checkpoint.disks import claim_shared
from zpp_train._checkpoint.folder import published
from zpp_train._checkpoint.load import load
from zpp_train._checkpoint.save import save
from zpp_train._frontends.ds_config import building, reader
from zpp_train._frontends.trainer import arguments, trl
from zpp_train._frontends.trainer.resuming import newest_whole
from zpp_train._guards.saving import warn_of_shards
from zpp_train._hf.adapters import adapter_configs
from zpp_train._hf.tensor_files import Location
from zpp_train._job import joining
from zpp_train._job.agreement import agreement, from_all_ranks
from zpp_train._job.groups import groups_of
from zpp_train._loading.initialization import Init
from zpp_train._runtime.optimizer import MOST_SKIPPED, PreparedOptimizer
from zpp_train._runtime.prepare import prepare
from zpp_train._weights.state_dict import cast_state, gather_state

_logger = logging.getLogger("zpp")
_MOST_SKIPPED_AT_THE_END = 2
# Were one of these renamed, its override would silently never run.
_OVERRIDDEN = (
    *("_build_accelerator_args", "_move_model_to_device", "_prepare_for_training"),
    *("_clip_grad_norm", "_get_grad_norm", "_maybe_log_save_evaluate"),
    *("_save_optimizer_and_scheduler", "_load_from_checkpoint", "_load_best_model"),
    *("_save_checkpoint", "create_accelerator_and_postprocess", "_finalize_training"),
)


class _Health(NamedTuple):
    """The last step's gradient norm, and how many steps in a row had non-finite gradients."""

    grad_norm: float | None
    failed_steps: int


def _as_called_alone(
    self: Any,
    model: Any = None,
    args: Any = None,
    *others: Any,
    zpp_config: Config | reader.Source | None = None,
    units: UnitSpec | None = None,
    pretrained: Location | Sequence[Location] | None = None,
    init: Init | None = None,
    **options: Any,
) -> None:
    """The signature of a `Trainer` that has no other base class."""


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that shards the model with zpp when it is first needed.

    In `class Mine(Trainer, Other)`, all arguments but zpp's go to `Other` as they were given.

    Args:
        *positional: the original's arguments.
        zpp_config: a `Config`, or a ds_config.json as a path or a dict. By default it is
            `args.deepspeed`, or else `Config()` in the precision of `args`.
        units: as in `prepare`.
        pretrained: as in `prepare`.
        init: as in `prepare`.
        **named: the original's keyword arguments.

    Raises:
        ValueError: `args` asks for what zpp lacks, contradicts the config, or differs between
            ranks.
        TypeError: the second of `optimizers` is an optimizer and not a scheduler.
        ImportError: this version of transformers lacks a method that zpp overrides.
    """

    model: Any
    optimizer: Any
    lr_scheduler: Any
    _created_lr_scheduler: bool

    def __init__(
        self,
        *positional: Any,
        zpp_config: Config | reader.Source | None = None,
        units: UnitSpec | None = None,
        pretrained: Location | Sequence[Location] | None = None,
        init: Init | None = None,
        **named: Any,
    ) -> None:
        if lacking := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
            raise ImportError(
                f"the Trainer of transformers {transformers.__version__} lacks {lacking[0]}; "
                f"zpp's is tested with transformers 5.27"
            )
        self._source = zpp_config
        self._sources: dict[str, Any] = {"units": units, "pretrained": pretrained, "init": init}
        self._claims = Claims()
        self._settled: dict[str, Any] = {}
        for argument in (*positional, *named.values()):
            arguments.claim(argument)
        super().__init__(*positional, **named)
        if isinstance(self.lr_scheduler, Optimizer):
            raise TypeError(
                "the second of optimizers= must be a scheduler; give several optimizers as a list, "
                "as in optimizers=([muon, adamw], None)"
            )
        if isinstance(self.optimizer, list | tuple):
            self.optimizer = combined(self.optimizer)
        if self._file is not None:
            optimizer = self.optimizer or self.optimizer_cls_and_kwargs
            own = {"optimizer": optimizer, "scheduler": self.lr_scheduler}
            building.report(self._file, self.args.world_size, **own)

    # The signature that help() shows. A second base class may give the positions other meanings.
    vars(__init__)["__signature__"] = inspect.signature(_as_called_alone)

    def create_accelerator_and_postprocess(self) -> None:
        """As `transformers.Trainer`'s, but it first joins the job and reads zpp's settings.

        The original's constructor begins with this, when a subclass has settled on `args`.
        """
        args = self.args
        ranks = Topology.from_env(ranks_per_node=1).world_size
        arguments.check_arguments(args, dist.get_world_size() if dist.is_initialized() else ranks)
        joining.join(backend="gloo" if args.device.type == "cpu" else None)
        self._file: reader.DsConfig | None = None
        with agreement() as facts:
            if self._source is not None and arguments.source_in(args):
                raise ValueError("zpp_config and TrainingArguments.deepspeed are both given")
            source = arguments.source_in(args) if self._source is None else self._source
            if source is None or isinstance(source, Config):
                self._config = arguments.own_config(source, args)
            else:
                self._file = arguments.with_arguments(reader.read(source), args)
                self._config = building.build_config(self._file, args.world_size)
                facts |= dict(sorted(self._file.values.items()))
            self._config = arguments.with_timeout(self._config, args)
            facts |= arguments.batch_facts(args)
            trl.check(self, self._config)
        self._settle(arguments.OF_CONFIG + (arguments.OF_OPTIMIZER if self._file else ()))
        super().create_accelerator_and_postprocess()
        self.accelerator.backward = self._backward
        trl.before_init_ends(self, self._make_runnable)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `transformers.Trainer.train`, but it resumes only from zpp's checkpoints.

        It raises a ValueError if an argument that zpp has read was changed since, and a
        RuntimeError if training has diverged.
        """
        with agreement() as facts:
            facts |= arguments.batch_facts(self.args)
            for name, value in self._settled.items():
                if getattr(self.args, name) != value:
                    raise ValueError(
                        f"TrainingArguments.{name} was changed after zpp had taken {value!r} from "
                        f"it; set it before the Trainer is built"
                    )
        # Each trial of a search has a folder of its own, which its first save claims.
        if self.args.save_strategy != "no" and self.hp_search_backend is None:
            claim_shared(self.args.output_dir, self._claims, "the Trainer")
        if resume_from_checkpoint is True:
            resume_from_checkpoint = newest_whole(Path(self.args.output_dir))
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        self._refuse_after(_MOST_SKIPPED_AT_THE_END, self._health())
        return output

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """As `transformers.Trainer`'s, but it first shards the model and synchronizes the nodes."""
        self._make_runnable()
        return super().evaluation_loop(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """As `transformers.Trainer`'s, but with local steps a node counts only its labels."""
        if self._config.local_steps is None or not self.args.average_tokens_across_devices:
            return super().get_batch_samples(*args, **kwargs)
        self.args.average_tokens_across_devices = False
        try:
            batches, count = super().get_batch_samples(*args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = True
        if isinstance(count, Tensor):
            prepared = self.optimizer._prepared
            dist.all_reduce(count, group=prepared.together.everyone)
            topology = prepared.groups.topology
            # The Trainer multiplies the loss by the world size, but gradients are averaged only
            # over this node's ranks.
            count = count * (topology.world_size / topology.ranks_per_node)
        return batches, count

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """As `transformers.Trainer`'s, but a ds_config's optimizer is the default."""
        is_given = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        if not is_given and self._file is not None and "optimizer.type" in self._file.values:
            trained = [
                parameter for parameter in self.model.parameters() if parameter.requires_grad
            ]
            self.optimizer = building.build_optimizer(self._file, trained, uncompiled(self.model))
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """As `transformers.Trainer`'s, but a ds_config's scheduler is the default."""
        if self.lr_scheduler is None and self._file and "scheduler.type" in self._file.values:
            file = arguments.with_schedule(self._file, self.args, num_training_steps)
            optimizer = optimizer or self.optimizer
            for group in optimizer.param_groups:  # An earlier train() has moved the rates.
                group["lr"] = group.setdefault("initial_lr", group["lr"])
            self.lr_scheduler = building.build_schedule(file, optimizer)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As `transformers.Trainer.save_model`, but every rank must call it.

        Rank 0 writes the masters, in the model's original dtypes. Weights that have diverged raise
        a ValueError.
        """
        optimizer, output_dir = self._shard(), output_dir or self.args.output_dir
        model = uncompiled(self.model)
        state = cast_state(gather_state(model, optimizer, self._is_saved), self._dtypes)
        with agreement():
            # Only parameters: a buffer may hold NaN on purpose.
            for name in state.keys() & self._dtypes.keys():
                if not (state[name].real < math.inf).all():
                    raise ValueError(
                        f"training has diverged, and is not saved: {name} is not finite"
                    )
            if self.args.should_save:
                # save_pretrained also reads the model: its dtype, and PEFT's prompt encoders.
                wholes = {p: state[name] for name, p in model.named_parameters() if name in state}
                with substituted(find_slots(model.modules()), wholes), unwrapped(model):
                    self._save(output_dir, state_dict={plain_name(n): t for n, t in state.items()})
        if _internal_call and self.args.save_only_model and self.args.load_best_model_at_end:
            self._save_own(output_dir, weights_only=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _health(self) -> _Health:
        """The same result on all ranks. With local steps it is a collective, for the worst node."""
        norm, is_scaled = self.optimizer.grad_norm, self._config.precision == "fp16"
        # In fp16, the loss scaler decides on divergence.
        has_failed = norm == math.inf and not is_scaled
        own = _Health(norm, self.optimizer._skipped.in_a_row if has_failed else 0)
        if self._config.local_steps is None:
            return own
        return max(from_all_ranks(own), key=lambda each: (each.failed_steps, each.grad_norm or 0))

    def _refuse_after(self, steps: int, health: _Health) -> None:
        if (failed := health.failed_steps) >= steps:
            raise RuntimeError(
                f"training has diverged: no gradient has been finite since step "
                f"{self.state.global_step - failed}. Look for a NaN or inf in the data, or start "
                f"from the weights of a checkpoint before that step, with a lower learning rate"
            )

    def _settle(self, names: Sequence[str]) -> None:
        self._settled = {name: getattr(self.args, name) for name in names} | self._settled

    def _make_runnable(self) -> None:
        parameters = list(self.model.parameters())
        if self.optimizer is not None or any(p.requires_grad or p.is_meta for p in parameters):
            self._shard().synchronize()
        else:
            if self.args.should_log:
                _logger.warning("nothing is trained, so the model is evaluated whole, as it came")
            self.model.to(self.args.device)

    def _shard(self) -> PreparedOptimizer:
        model = uncompiled(self.model)
        if not isinstance(self.optimizer, PreparedOptimizer):
            with agreement():
                if groups_of(model) is not None:
                    raise ValueError(
                        "the model is sharded already, perhaps by another Trainer; go on with "
                        "that one, or call its save_model and open the result with from_pretrained"
                    )
                self.create_optimizer()
            self._dtypes = {n: p.dtype for n, p in model.named_parameters(remove_duplicate=False)}
            self.optimizer = prepare(model, self.optimizer, self._config, **self._sources)[1]
            self._settle(arguments.OF_OPTIMIZER)
            warn_of_shards(model, self.optimizer._prepared.edits, "trainer.save_model")
            trl.after_prepare(self, self.optimizer)
            # With these options Accelerate only compiles the model, if `torch_compile` is set.
            self.model_wrapped = self.accelerator.prepare_model(
                self.model, device_placement=False, evaluation_mode=True
            )
        # The accelerator clears both lists in every train(), and would then move the model to the
        # device as if it were new.
        self.accelerator._models = self.accelerator._models or [self.model]
        self.accelerator._optimizers = [_Outcome(self.optimizer)]
        optimizer: PreparedOptimizer = self.optimizer
        return optimizer

    def _is_saved(self, name: str) -> bool:
        """Whether to save this frozen parameter.

        PEFT needs idle adapters and resized embeddings.
        """
        if not (adapters := adapter_configs(self.model)):
            return True
        getters = (
            getattr(self.model, f"get_{end}_embeddings", None) for end in ("input", "output")
        )
        ends = [getter() for getter in getters if getter]
        paths = [path for path, module in uncompiled(self.model).named_modules() if module in ends]
        is_adapter = not adapters.keys().isdisjoint(name.split("."))
        return is_adapter or name.startswith(tuple(f"{path}." for path in paths))

    def _backward(self, loss: Tensor, *, retain_graph: bool = False) -> None:
        if self.accelerator.sync_gradients:
            self.optimizer._prepared.begin_last_backward()
        self.optimizer.backward(loss, retain_graph=retain_graph)

    def _save_own(self, folder: str, **options: Any) -> None:
        has_base = not adapter_configs(self.model)
        save(folder, self.model, self.optimizer, keep=1, include_frozen=has_base, **options)
        # The claim on `output_dir` covers this folder.
        saves_of(self.optimizer._prepared).claims.release(Path(folder))

    def _build_accelerator_args(self, **kwargs: Any) -> Any:
        return super()._build_accelerator_args(**kwargs) | {"mixed_precision": "no"}

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """`prepare` moves only this rank's shards."""

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: str | None) -> Any:
        if self._created_lr_scheduler:
            self.lr_scheduler, self._created_lr_scheduler = None, False
        self._shard().zero_grad()
        self.create_scheduler(num_training_steps=max_steps)
        if checkpoint is not None:
            self.lr_scheduler.load_state_dict(
                load(checkpoint, self.model, self.optimizer)["lr_scheduler"]
            )
        handler = self.callback_handler
        handler.model, handler.optimizer = self.model, self.optimizer
        handler.lr_scheduler, handler.train_dataloader = self.lr_scheduler, loader
        return self.model_wrapped, loader

    def _clip_grad_norm(self, model: Any) -> None:
        """Do nothing: zpp's optimizer clips in its step."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> None:
        """Return None: the norm is known only after the step."""

    def _maybe_log_save_evaluate(self, loss: Tensor, _: Any, *args: Any, **kwargs: Any) -> None:
        control, norm = self.control, self.optimizer.grad_norm
        all_meet = control.should_log or control.should_evaluate or control.should_save
        if all_meet or self._config.local_steps is None:
            norm, failed = health = self._health()
            self._refuse_after(MOST_SKIPPED, health)
            # One failed step may be a bad batch. After more, save nothing that a resume would start
            # from.
            if failed > 1:
                control.should_save = False
        super()._maybe_log_save_evaluate(loss, norm, *args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.optimizer.synchronize()
        return super()._finalize_training(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        claim_shared(self._get_output_dir(trial=trial), self._claims, "the Trainer")
        limit = self.args.save_total_limit
        self.args.save_total_limit = None if self._health().grad_norm == math.inf else limit
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self.args.save_total_limit = limit

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._save_own(output_dir, extra={"lr_scheduler": self.lr_scheduler.state_dict()})

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        """Only check: the model is not sharded yet, so `_prepare_for_training` does the load."""
        with agreement():
            if not published(Path(checkpoint)):
                raise ValueError(
                    f"{checkpoint} has no state of zpp's Trainer; to start from the weights of "
                    f"another checkpoint, open it with from_pretrained"
                )

    def _load_best_model(self) -> None:
        load(self.state.best_model_checkpoint, self.model, self.optimizer, weights_only=True)


class _Outcome:
    """Stands in for Accelerate's optimizer, which tells the Trainer if a step was skipped."""

    def __init__(self, optimizer: PreparedOptimizer) -> None:
        self._optimizer = optimizer

    @property
    def step_was_skipped(self) -> bool:
        """With local steps a node overflows alone, and must stay on the others' schedule."""
        return not self._optimizer.step_applied and self._optimizer._prepared.outer is None
