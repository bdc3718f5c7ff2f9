"""`accelerate.Accelerator`, with zpp in the place of DDP."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import accelerate
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zpp_optim._checks import parameters_of
from zpp_optim._combined import combined
from zpp_train._base.config import Config
from zpp_train._checkpoint.load import Loading
from zpp_train._frontends.accelerate import arguments, clipping, states
from zpp_train._frontends.accelerate.bindings import Binding, bind
from zpp_train._frontends.accelerate.optimizer import ZppOptimizer
from zpp_train._frontends.accelerate.replication import Replication
from zpp_train._job import joining
from zpp_train._job.agreement import agreement
from zpp_train._job.failures import waiting_for
from zpp_train._job.groups import groups_of
from zpp_train._weights.state_dict import cast_state, full_state_dict


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """An `accelerate.Accelerator` that trains with zpp, and gives the results of DDP.

    Args:
        *args: the original's arguments.
        zpp_config: by default `Config(stage=0, precision="fp32")`, under which models stay plain
            and `mixed_precision` is Accelerate's own autocast.
        **kwargs: the original's keyword arguments.

    Raises:
        TypeError: `zpp_config` is not a `Config`.
        ValueError: an argument asks for what zpp lacks, or contradicts `zpp_config`.
    """

    _models: list[nn.Module]
    _optimizers: list[ZppOptimizer]
    scaler: Any

    def __init__(self, *args: Any, zpp_config: Config | None = None, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        arguments.check_arguments(given, zpp_config)
        super().__init__(*args, **kwargs)
        arguments.check_accelerator(self)
        self._config, self._is_default = arguments.own_config(zpp_config, self), zpp_config is None
        joining.join(self._config.timeout, "gloo" if self.device.type == "cpu" else None)
        if self._config.precision == "fp16":
            self.scaler = None
        self._is_in_no_sync = False
        self._forget_models()

    @property
    def device(self) -> torch.device:
        """Plain "cpu" on CPUs. Accelerate's "cpu:0" would make `.to()` replace each weight."""
        device: torch.device = super().device
        return torch.device("cpu") if device.type == "cpu" else device

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """As `accelerate.Accelerator.prepare`, but each optimizer and its model go to zpp."""
        self._pair(args)  # First, so that a model which is to be sharded is never moved whole.
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """As `accelerate.Accelerator.prepare_model`, but the model is not wrapped in DDP."""
        self._pair([model])
        is_new = model not in self._models
        moves = device_placement if groups_of(model) is None else False
        # `evaluation_mode` keeps Accelerate from wrapping the model in DDP.
        result = super().prepare_model(model, moves, evaluation_mode=True)
        is_trained = not evaluation_mode and any(p.requires_grad for p in model.parameters())
        if is_new and is_trained and self.use_distributed:
            self._replication.add(model, self._trained())
        return result

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        """As `accelerate.Accelerator.prepare_optimizer`, but `device_placement` is ignored."""
        self._pair([optimizer])
        return self._wrapper_of(optimizer)

    @waiting_for("the other ranks in accelerator.prepare()")
    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        """As `accelerate.Accelerator`'s, but ranks with unequal batch sizes raise a ValueError.

        Each rank cuts all data into batches, and keeps every n-th. So sizes must agree.
        """
        with agreement() as facts:
            sampler = getattr(data_loader, "batch_sampler", None)
            facts["a prepared loader's batch_size"] = getattr(sampler, "batch_size", None)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """As `accelerate.Accelerator.backward`, but gradients are averaged in the step.

        So on several ranks it raises a RuntimeError if no optimizer has been prepared.
        """
        bindings = self._bindings()
        if not bindings and self.use_distributed:
            raise RuntimeError(
                "zpp averages gradients in the optimizer's step; pass the optimizer to "
                "accelerator.prepare() before the first backward"
            )
        for optimizer in self._optimizers:
            optimizer._check_confirmed()
        # With several optimizers, there is no telling for which one this backward is the last.
        if len(bindings) == 1 and self._is_last_micro_batch:
            bindings[0].prepared.begin_last_backward()
        if bindings and self._config.precision == "fp16":
            bindings[0].optimizer.backward(loss / self.gradient_accumulation_steps, **kwargs)
        else:
            super().backward(loss, **kwargs)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """As `accelerate.Accelerator.no_sync`, but for all models, whichever is given."""
        before, self._is_in_no_sync = self._is_in_no_sync, True
        try:
            yield
        finally:
            self._is_in_no_sync = before

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """As `accelerate.Accelerator`'s, but on several ranks it raises NotImplementedError."""
        if self.use_distributed:
            raise NotImplementedError(
                "join_uneven_inputs() needs DDP, and under zpp all ranks take every step; keep "
                "even_batches=True for the training data"
            )
        return super().join_uneven_inputs(*args, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """As `accelerate.Accelerator`'s, but a no-op: clipping and the step unscale already."""

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        """As `accelerate.Accelerator`'s, but a `norm_type` other than 2 raises a ValueError."""
        if norm_type != 2:
            raise ValueError(f"norm_type is {norm_type!r}; zpp clips by the 2-norm only")
        if self._is_last_micro_batch:
            return clipping.clip_norm(self._optimizers, _listed(parameters), max_norm)
        own = clipping.with_own_gradients(self._optimizers, _listed(parameters))
        return torch.nn.utils.clip_grad_norm_(own, max_norm)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        """As `accelerate.Accelerator.clip_grad_value_`."""
        if self._is_last_micro_batch:
            clipping.clip_values(self._optimizers, _listed(parameters), float(clip_value))
        elif own := clipping.with_own_gradients(self._optimizers, _listed(parameters)):
            torch.nn.utils.clip_grad_value_(own, clip_value)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """As `accelerate.Accelerator`'s, but with local steps it first synchronizes the nodes.

        In stage 3 or with frozen codes, all ranks call it, and only the main one gets values.
        """
        for optimizer in self._optimizers:
            if optimizer._binding is not None:
                optimizer.synchronize()
        if self._config.stage == 3 or self._config.frozen is not None:
            inner = self.unwrap_model(model, keep_torch_compile=False)
            for each in (optimizer._binding for optimizer in self._optimizers):
                if each is not None and each.model in (model, inner):
                    return cast_state(full_state_dict(each.model, each.optimizer), each.dtypes)
        return super().get_state_dict(model, unwrap)

    def unwrap_model(self, *args: Any, **kwargs: Any) -> Any:
        """As `accelerate.Accelerator`'s. Amid local steps it may warn that the nodes differ."""
        self._warn_of_own_weights("an unwrapped model has")
        return super().unwrap_model(*args, **kwargs)

    def gather_for_metrics(self, *args: Any, **kwargs: Any) -> Any:
        """As `accelerate.Accelerator`'s. Amid local steps it may warn that the nodes differ."""
        if not any(model.training for model in self._models):
            self._warn_of_own_weights("an evaluation sees")
        return super().gather_for_metrics(*args, **kwargs)

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> Any:
        """As `accelerate.Accelerator`'s, but raises NotImplementedError if zpp saves the model."""
        self._refuse_hooks()
        return super().register_save_state_pre_hook(hook)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> Any:
        """As `accelerate.Accelerator`'s, but raises NotImplementedError if zpp loads the model."""
        self._refuse_hooks()
        return super().register_load_state_pre_hook(hook)

    @waiting_for("every rank to call save_state()")
    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """As `accelerate.Accelerator.save_state`, but every rank must call it.

        zpp's checkpoint is written last, so its presence shows that the state is complete.
        """
        with self._leaving_to_zpp() as bindings:
            states.check_saving(bindings)
            folder = super().save_state(*args, **kwargs)
            states.save_all(Path(folder), bindings, self.scaler)
        return folder

    @waiting_for("every rank to call load_state()")
    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """As `accelerate.Accelerator.load_state`, for zpp's states. Every rank must call it."""
        loadings: list[Loading] = []

        def check(_: object, folder: str) -> None:
            loadings.extend(states.checked_loadings(Path(folder), bindings))

        # Only a hook learns which folder Accelerate has chosen.
        with (
            self._leaving_to_zpp() as bindings,
            super().register_load_state_pre_hook(check) as hook,
        ):
            self._load_model_state_pre_hook.move_to_end(hook.id, last=False)
            super().load_state(*args, **kwargs)
            for loading, binding in zip(loadings, bindings, strict=True):
                if (scale := loading.run().get("scaler")) and self.scaler is not None:
                    self.scaler.load_state_dict(scale)
                binding.accept_weights()
        for binding in bindings:
            binding.optimizer.zero_grad()

    def free_memory(self, *objects: Any) -> Any:
        """As `accelerate.Accelerator.free_memory`."""
        self._forget_models()
        self._optimizers = []
        return super().free_memory(*objects)

    @property
    def _is_last_micro_batch(self) -> bool:
        return bool(self.sync_gradients) and not self._is_in_no_sync

    def _forget_models(self) -> None:
        self._known_models: list[nn.Module] = []
        shares_buffers = self.ddp_handler is None or self.ddp_handler.broadcast_buffers
        self._replication = Replication(self.device, shares_buffers=shares_buffers)

    def _wrapper_of(self, given: Optimizer) -> ZppOptimizer | None:
        return next((each for each in self._optimizers if given in (each, each.optimizer)), None)

    def _bindings(self) -> list[Binding]:
        return list(dict.fromkeys(optimizer._bound() for optimizer in self._optimizers))

    def _warn_of_own_weights(self, what: str) -> None:
        for binding in filter(None, (optimizer._binding for optimizer in self._optimizers)):
            binding.own_weights.give(what)

    def _trained(self) -> set[Tensor]:
        bindings = filter(None, (optimizer._binding for optimizer in self._optimizers))
        return {entry.parameter for each in bindings for entry in each.trained.values()}

    @waiting_for("the other ranks in accelerator.prepare()")
    def _pair(self, objects: Iterable[object]) -> None:
        """Hand each optimizer to zpp, once the models that it trains have been prepared too."""
        for each in objects:
            if isinstance(each, nn.Module) and each not in self._known_models:
                self._known_models.append(each)
            elif isinstance(each, Optimizer) and self._wrapper_of(each) is None:
                is_ours = isinstance(each, ZppOptimizer)
                wrapper: Any = each if is_ours else ZppOptimizer(each, self._replication)
                self._optimizers.append(wrapper)
        for partners in self._unbound():
            try:
                self._bind(partners)
            except Exception:
                self._optimizers = [each for each in self._optimizers if each not in partners]
                raise

    def _unbound(self) -> list[list[ZppOptimizer]]:
        """The optimizers not yet handed to zpp, a list for each `prepare`. See Note [Partners]."""
        unbound = [each for each in self._optimizers if each._binding is None]
        if not arguments.takes_whole_models(self._config):
            return [[each] for each in unbound]
        by_model: dict[nn.Module | None, list[ZppOptimizer]] = {}
        for each in unbound:
            own = set(parameters_of(each.param_groups))
            owners = (m for m in self._known_models if not own.isdisjoint(m.parameters()))
            by_model.setdefault(next(owners, None), []).append(each)
        return list(by_model.values())

    def _bind(self, partners: list[ZppOptimizer]) -> None:
        optimizer = combined([each.optimizer for each in partners])
        with agreement():
            if not self._trained().isdisjoint(parameters_of(optimizer.param_groups)):
                raise ValueError(
                    "another prepared optimizer trains a parameter of this one, and zpp keeps one "
                    "master for each; give each parameter to one optimizer"
                )
        models, is_default = self._known_models, self._is_default
        if binding := bind(optimizer, models, self._config, is_default=is_default):
            for each in partners:
                each._bind(binding, self.scaler, partners)

    def _refuse_hooks(self) -> None:
        if arguments.takes_whole_models(self._config):
            raise NotImplementedError(
                f"with {arguments.WHOLE_MODELS}, zpp saves and loads the model, so a hook would "
                f"not get it; use precision='fp32' and a stage below 3"
            )

    @contextmanager
    def _leaving_to_zpp(self) -> Iterator[list[Binding]]:
        """Inside the block, hide from Accelerate the optimizers and models that zpp saves."""
        bindings, models, optimizers = self._bindings(), self._models, self._optimizers
        with ExitStack() as stack:
            for binding in bindings:
                stack.enter_context(binding.between_steps())
            self._models, self._optimizers = [m for m in models if groups_of(m) is None], []
            try:
                yield bindings
            finally:
                self._models, self._optimizers = models, optimizers


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
