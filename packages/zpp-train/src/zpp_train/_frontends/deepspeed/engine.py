"""DeepSpeed's way of driving a prepared model and its optimizer."""

import dataclasses
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

from torch import Tensor, nn
from torch.utils.data import DataLoader

from zpp_train._base.config import check_count
from zpp_train._frontends.deepspeed import saving
from zpp_train._frontends.deepspeed.monitor import Event, Monitor
from zpp_train._frontends.ds_config.settings import Batch
from zpp_train._frontends.own_weights import OwnWeightsWarning
from zpp_train._guards.saving import warn_of_shards
from zpp_train._hf.tensor_files import Location
from zpp_train._runtime.optimizer import PreparedOptimizer
from zpp_train._weights.late_freezing import quantize_frozen

# zero.GatheredParameters gets only parameters, and must find their engine.
engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine(nn.Module):
    """What `initialize` returns, in the place of a `DeepSpeedEngine`.

    Call it, `backward` and `step` for each micro-batch. Other attributes are those of its `module`.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: PreparedOptimizer,
        lr_scheduler: Any,
        loader: DataLoader[Any] | None,
        batch: Batch,
        monitor: Monitor,
    ) -> None:
        super().__init__()
        self.module, self.optimizer, self.lr_scheduler = module, optimizer, lr_scheduler
        self.training, self.training_dataloader, self.monitor = module.training, loader, monitor
        self.global_steps = self.skipped_steps = self.global_samples = self.micro_steps = 0
        self._prepared, self._batch = optimizer._prepared, batch
        self._settings, topology = self._prepared.config, self._prepared.groups.topology
        self.device = self._prepared.groups.device
        self.global_rank, self.world_size = topology.rank, topology.world_size
        self.local_rank = int(os.environ.get("LOCAL_RANK", topology.local_rank))
        self._forced_boundary: bool | None = None
        self._was_applied = self._is_in_forward = self.is_compiled = False
        # The micro-batches of this step that have ended, and the backward calls that they made.
        self._position = self._committed_backwards = 0
        # The backward calls of this micro-batch, and of the previous step's last one, which
        # predicts the last backward of this step.
        self._backwards, self._usual_backwards = 0, 1
        # The samples of a step whose update is due. They stay if it raises, until it is retried or
        # a new step begins.
        self._unstepped_samples = 0
        # The sum of this step's losses, for the monitor.
        self._loss: Tensor | None = None
        self._own_weights = OwnWeightsWarning(self._prepared)
        warn_of_shards(self._prepared.model, self._prepared.edits, "engine.save_16bit_model")
        engines.add(self)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "module" and hasattr(self.module, name):
                return getattr(self.module, name)
            raise AttributeError(f"neither zpp's engine nor its module has {name!r}") from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As `DeepSpeedEngine.forward`."""
        self._is_in_forward = True
        try:
            return self.module(*args, **kwargs)
        finally:
            self._is_in_forward = False

    def train(self, mode: bool = True) -> Self:
        """As `torch.nn.Module.train`. Evaluating amid local steps may give a warning."""
        if not mode:
            self._own_weights.give("an evaluation sees")
        return super().train(mode)

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: Mapping[str, Any] | None = None,
        schedule: object = None,
        compiled_autograd_enabled: bool = False,
        **options: Any,
    ) -> None:
        """As `DeepSpeedEngine.compile`, but `schedule` or compiled autograd raises a ValueError.

        It compiles `module` in place, once. `compile_kwargs` and `options` go to `torch.compile`.
        """
        if schedule is not None or compiled_autograd_enabled:
            raise ValueError(
                "zpp lacks DeepCompile's schedule and compiled autograd; call compile() without "
                "them, which compiles the forward and its backward"
            )
        if not self.is_compiled:
            self.module.compile(**{"backend": backend, **(compile_kwargs or {}), **options})
            self.is_compiled = True

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """As `DeepSpeedEngine.backward`. It returns `loss` divided by the accumulation count.

        With accumulation, a plain `loss.backward()` or a `zero_grad()` between micro-batches makes
        this and `step` raise a RuntimeError.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss is a {type(loss).__name__}; it must be a tensor")
        self._check_gradients()
        if scale_wrt_gas and self._batch.accumulation_steps > 1:
            loss = loss.float() / self._batch.accumulation_steps
        is_last = self._backwards + 1 == self._usual_backwards
        if is_last and self.is_gradient_accumulation_boundary():
            self._prepared.begin_last_backward()
        self.optimizer.backward(loss, retain_graph=retain_graph)
        if self.monitor.enabled:
            earlier = self._loss if self._prepared.backwards > 1 else None
            self._loss = loss.detach().float() + (0 if earlier is None else earlier)
        self._backwards, self._unstepped_samples = self._backwards + 1, 0
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """As `DeepSpeedEngine.step`: after a step's last micro-batch, it updates the weights."""
        self._check_gradients()
        self._was_applied = False
        if not self._unstepped_samples:
            self._end_micro_batch()
        if not self._unstepped_samples:
            return
        self.optimizer.step()
        samples, self._unstepped_samples = self._unstepped_samples, 0
        self._was_applied = self.optimizer.step_applied
        self.global_steps += 1
        self.global_samples += samples
        self.skipped_steps += not self._was_applied
        # With local steps a node overflows alone, and must stay on the others' schedule.
        is_counted = self._was_applied or self._prepared.outer is not None
        if is_counted and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs or {})
        if self.monitor.enabled and self.global_rank == 0:
            self.monitor.write_events(self._events(samples))

    def _events(self, samples: int) -> Iterator[Event]:
        """As in DeepSpeed, the loss has the sample count before the step, the rest that after."""
        loss, self._loss = self._loss, None
        if loss is not None:
            yield "Train/Samples/train_loss", loss.item(), self.global_samples - samples
        yield "Train/Samples/lr", float(self.get_lr()[0]), self.global_samples
        if self.fp16_enabled():
            yield "Train/Samples/loss_scale", self.optimizer.loss_scale, self.global_samples

    def _end_micro_batch(self) -> None:
        backwards, self._backwards = self._backwards, 0
        self.micro_steps += 1
        if not self.is_gradient_accumulation_boundary():
            self._position, self._committed_backwards = self._position + 1, self._prepared.backwards
            return
        self._unstepped_samples = (self._position + 1) * self._batch.micro_batch * self.world_size
        self._position, self._committed_backwards, self._usual_backwards = 0, 0, max(1, backwards)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As `DeepSpeedEngine.zero_grad`, but `set_to_none=False` raises a ValueError."""
        self.optimizer.zero_grad(set_to_none)
        self._unstepped_samples = 0

    def _check_gradients(self) -> None:
        if self._prepared.backwards < self._committed_backwards:
            self._position = self._committed_backwards = self._backwards = 0
            self.optimizer.zero_grad()
            raise RuntimeError(
                "zero_grad() or optimizer.step() ran between the micro-batches of a step, which "
                "loses their gradients; remove that call, since engine.step() does both"
            )
        if self._batch.accumulation_steps > 1 and self._prepared.has_plain_gradients():
            raise RuntimeError(
                "loss.backward() does not divide by gradient_accumulation_steps; call "
                "engine.backward(loss)"
            )

    def is_gradient_accumulation_boundary(self) -> bool:
        """As `DeepSpeedEngine`'s: whether the next `step` updates the weights."""
        if self._forced_boundary is not None:
            return self._forced_boundary
        return self._position + 1 >= self._batch.accumulation_steps

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """As `DeepSpeedEngine`'s. None leaves the boundary to the accumulation count again."""
        self._forced_boundary = is_boundary

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """As `DeepSpeedEngine`'s: it changes the accumulation count. All ranks call it.

        A size that is no multiple of all ranks' micro-batches raises a ValueError, and a change
        while a step has gradients a RuntimeError.
        """
        check_count("train_batch_size", train_batch_size)
        steps, rest = divmod(train_batch_size, each := self._batch.micro_batch * self.world_size)
        if rest:
            raise ValueError(
                f"train_batch_size is {train_batch_size}; it must be a multiple of {each}, the "
                f"micro-batch times the ranks"
            )
        if steps != self._batch.accumulation_steps and self._prepared.has_gradients():
            raise RuntimeError("this step has gradients already; change its size after the step")
        self._batch = dataclasses.replace(self._batch, accumulation_steps=steps)

    def train_batch_size(self) -> int:
        """As `DeepSpeedEngine.train_batch_size`."""
        return self._batch.samples

    def train_micro_batch_size_per_gpu(self) -> int:
        """As `DeepSpeedEngine.train_micro_batch_size_per_gpu`."""
        return self._batch.micro_batch

    def gradient_accumulation_steps(self) -> int:
        """As `DeepSpeedEngine.gradient_accumulation_steps`."""
        return self._batch.accumulation_steps

    def get_lr(self) -> list[float]:
        """As `DeepSpeedEngine.get_lr`."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_mom(self) -> list[Any]:
        """As `DeepSpeedEngine.get_mom`."""
        return [g.get("betas", g.get("momentum", 0.0)) for g in self.optimizer.param_groups]

    def get_global_grad_norm(self) -> float | None:
        """As `DeepSpeedEngine`'s: unscaled and before clipping.

        It is None before the first step, and inf after an overflow.
        """
        return self.optimizer.grad_norm

    def was_step_applied(self) -> bool:
        """As `DeepSpeedEngine.was_step_applied`. With local steps, it is about this node."""
        return self._was_applied

    def gradient_clipping(self) -> float:
        """As `DeepSpeedEngine.gradient_clipping`."""
        return self._settings.max_grad_norm or 0.0

    def zero_optimization_stage(self) -> int:
        """As `DeepSpeedEngine.zero_optimization_stage`."""
        return self._settings.stage

    def fp16_enabled(self) -> bool:
        """As `DeepSpeedEngine.fp16_enabled`."""
        return self._settings.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        """As `DeepSpeedEngine.bfloat16_enabled`."""
        return self._settings.precision == "bf16"

    def quantize_nontrainable_params(self) -> list[str]:
        """As `zpp_train.quantize_frozen`, on this engine's model and optimizer."""
        if self._settings.frozen is None:
            raise ValueError("set zero_quantized_nontrainable_weights or zpp.frozen in the config")
        return quantize_frozen(self.module, self.optimizer)

    def save_checkpoint(
        self,
        save_dir: Location,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """As `DeepSpeedEngine`'s, but in zpp's format. All ranks call this, between steps."""
        tag = f"global_step{self.global_steps}" if tag is None else tag
        state = {} if client_state is None else client_state
        saving.save_checkpoint(self, save_dir, tag, state, save_latest, exclude_frozen_parameters)
        return True

    def load_checkpoint(
        self,
        load_dir: Location,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """As `DeepSpeedEngine`'s: the path and the client state, or two Nones if none was saved.

        The model must be the one that was saved, whatever `load_module_strict` is.
        """
        found = saving.load_checkpoint(
            self,
            load_dir,
            tag,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
            counters=not load_module_only,
        )
        if found[0] is not None:
            self._unstepped_samples = 0
            self._position = self._committed_backwards = self._backwards = 0
        return found

    def save_16bit_model(
        self,
        save_dir: Location,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """As `DeepSpeedEngine`'s, in the job's precision. All ranks call it, and rank 0 writes."""
        saving.save_weights(self, save_dir, save_filename, exclude_frozen_parameters)
        return True
