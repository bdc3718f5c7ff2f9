"""The settings of a job."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import torch

from zpp_core import Topology
from zpp_optim import DynamicLossScaler, StaticLossScaler
from zpp_quant import QuantizedTensor
from zpp_train._base.address import Address
from zpp_train._base.choices import LAYOUTS, PRECISIONS, WIRE_FORMATS, check_formats

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "tf32": torch.float32,
}
_MAX_TIMEOUT = 2_000_000  # Seconds. The timeout in milliseconds must fit in 31 bits.


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a job. The defaults are recommended. Every rank must give the same values.

    Attributes:
        layout: "node" shards the model inside each node, and the masters over all ranks.
            "world" shards both over all ranks.
        precision: the dtype of the weights that the model computes with. "tf32" is fp32, and lets
            the whole process multiply matrices in TensorFloat-32.
        loss_scaler: for fp16, by default `zpp_optim.DynamicLossScaler()`. `prepare` takes a copy.
        stage: 3 shards the parameters, and gathers each unit for its use. 2 and 1 keep whole,
            plain parameters on every rank, and shard the gradients. 0 also keeps each rank's own
            gradients in `.grad`. Below 3, both layouts cross between nodes as "node" does.
        offload_optimizer: keep the masters and the optimizer's state in host memory.
        offload_parameters: keep the shards of the weights there too.
        weights: the wire format of weight differences ("node") or of weights ("world"). "auto" is
            int4 or int8, rot2 with local steps, or exact on one node.
        gradients: the wire format of rotated gradients, or with local steps of each node's change.
            "auto" is int4, rot2 with local steps, or exact on one node.
        local_steps: each node trains alone, and each part of the model crosses the link once in so
            many steps. Call `optimizer.synchronize()` before you evaluate.
        outer_lr: the rate of the Nesterov step on the nodes' mean change, with local steps. None
            suits the optimizer and the number of nodes.
        outer_momentum: the momentum of that step. None chooses it in the same way.
        coordinator: the HOST:PORT of `zpp coordinate`. Each node is then a job of its own, and may
            leave and join while the others take their local steps.
        hpz: in "world", whether each node keeps a copy of the gathered weights until they change,
            or the number of ranks that share such a copy.
        frozen: the storage format of frozen weights. None keeps them in `precision`.
        frozen_embeddings: that of embeddings and of the output layer. By default it is int8,
            unless `frozen` has eight bits or more.
        accumulation_steps: the number of `optimizer.backward` calls in a step. If given, the
            gradients of "node" leave the node during the last of them.
        overlap: False waits for each message where it is sent. True also lets the new weights of
            "node" arrive during the next forward in stage 3. None does that given
            `accumulation_steps`.
        max_grad_norm: the global norm to which gradients are clipped.
        count_zero_gradients: whether each step finds `optimizer.zero_gradient_count`.
        timeout: the seconds that a rank waits for others, in every process group. By default that
            of the group that you started, or torch's.
        drift_check_steps: every so many applied steps, the nodes compare checksums of the weights.
        ranks_per_node: overrides torchrun's LOCAL_WORLD_SIZE. A tuple has the size of each node.

    Raises:
        ValueError: a value is invalid, or two settings do not go together.
    """

    layout: str = "node"
    precision: str = "bf16"
    loss_scaler: DynamicLossScaler | StaticLossScaler | None = None
    stage: int = 3
    offload_optimizer: bool = False
    offload_parameters: bool = False
    weights: str = "auto"
    gradients: str = "auto"
    local_steps: int | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None
    coordinator: str | None = None
    hpz: bool | int = True
    frozen: str | None = None
    frozen_embeddings: str | None = None
    accumulation_steps: int | None = None
    overlap: bool | None = None
    max_grad_norm: float | None = None
    count_zero_gradients: bool = False
    timeout: float | None = None
    drift_check_steps: int | None = 100
    ranks_per_node: int | tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        _check_choice("layout", self.layout, LAYOUTS)
        _check_choice("precision", self.precision, PRECISIONS)
        _check_choice("weights", self.weights, WIRE_FORMATS)
        _check_choice("gradients", self.gradients, WIRE_FORMATS)
        check_formats(vars(self))
        if not isinstance(self.overlap, bool | None):
            raise ValueError(f"overlap is {self.overlap!r}; it must be True, False or None")
        _check_choice("stage", self.stage, (0, 1, 2, 3))
        for name in ("offload_optimizer", "offload_parameters", "count_zero_gradients"):
            check_flag(name, getattr(self, name))
        if self.offload_parameters and not self.offload_optimizer:
            raise ValueError("offload_parameters is True; set offload_optimizer too")
        if self.offload_parameters and self.stage != 3:
            raise ValueError(f"stage is {self.stage}; offload_parameters needs stage 3")
        self._check_loss_scaler()
        self._check_hpz()
        self._check_local_steps()
        check_storage_format("frozen", self.frozen)
        check_storage_format("frozen_embeddings", self.frozen_embeddings)
        if self.frozen is None and self.frozen_embeddings is not None:
            raise ValueError(f"frozen_embeddings is {self.frozen_embeddings!r}; set frozen too")
        check_count("accumulation_steps", self.accumulation_steps)
        sizes = self.ranks_per_node
        for size in sizes if isinstance(sizes, tuple) and sizes and all(sizes) else [sizes]:
            check_count("ranks_per_node", size)
        check_count("drift_check_steps", self.drift_check_steps)
        if not _is_positive_or_none(norm := self.max_grad_norm):
            raise ValueError(
                f"max_grad_norm is {norm!r}; it must be a positive number, or None for no clipping"
            )
        if not _is_positive_or_none(self.timeout) or not 1 <= (self.timeout or 1) <= _MAX_TIMEOUT:
            raise ValueError(
                f"timeout is {self.timeout!r}; it must be from 1 to {_MAX_TIMEOUT} seconds, or None"
            )

    def _check_loss_scaler(self) -> None:
        scaler = self.loss_scaler
        if not isinstance(scaler, DynamicLossScaler | StaticLossScaler | None):
            raise ValueError(
                f"loss_scaler is {scaler!r}; it must be a zpp_optim.DynamicLossScaler or "
                f"StaticLossScaler"
            )
        if scaler is not None and self.precision != "fp16":
            raise ValueError(f"loss_scaler is {scaler!r}; only precision='fp16' scales the loss")

    def _check_local_steps(self) -> None:
        check_count("local_steps", self.local_steps)
        if not _is_positive_or_none(self.outer_lr) or self.outer_lr == math.inf:
            raise ValueError(
                f"outer_lr is {self.outer_lr!r}; it must be a positive number, or None"
            )
        momentum = self.outer_momentum
        if momentum is not None and not (_is_number(momentum) and 0 <= momentum < 1):
            raise ValueError(f"outer_momentum is {momentum!r}; it must be at least 0 and below 1")
        if self.coordinator is not None:
            Address.parse("coordinator", self.coordinator)
        for name in ("outer_lr", "outer_momentum", "coordinator"):
            if self.local_steps is None and getattr(self, name) is not None:
                raise ValueError(f"{name} is {getattr(self, name)!r}; set local_steps too")

    def _check_hpz(self) -> None:
        if not isinstance(self.hpz, bool) and (type(self.hpz) is not int or self.hpz < 2):
            raise ValueError(
                f"hpz is {self.hpz!r}; it must be True, False, or a group size of at least 2"
            )
        if self.hpz is not True and self.layout != "world":
            raise ValueError(f"hpz is {self.hpz!r}; only layout='world' has that setting")


def refuse_coordinator(config: Config | None, front_end: str) -> None:
    if config is not None and config.coordinator is not None:
        raise ValueError(
            f"{front_end} cannot take Config.coordinator: it would give every node the same data, "
            f"and not follow the job's steps. Use prepare() with a loop of your own, or zpp train"
        )


def new_loss_scaler(config: Config) -> DynamicLossScaler | StaticLossScaler:
    if config.precision != "fp16":
        return StaticLossScaler()
    return copy.copy(config.loss_scaler or DynamicLossScaler())


def weight_format(config: Config, topology: Topology) -> str:
    default = "rot2" if config.local_steps else "int8" if config.layout == "world" else "int4"
    return _wire_format(config.weights, default, topology)


def gradient_format(config: Config, topology: Topology) -> str:
    return _wire_format(config.gradients, "rot2" if config.local_steps else "int4", topology)


def check_hpz(config: Config, topology: Topology) -> None:
    if not isinstance(config.hpz, bool):
        topology.check_group_size("hpz", config.hpz)


def check_storage_format(name: str, value: str | None) -> None:
    if value is not None:
        try:
            QuantizedTensor.empty((0,), value)
        except ValueError as error:
            raise ValueError(f"{name} is {value!r}; {str(error).partition('; ')[2]}") from None


def _wire_format(setting: str, default: str, topology: Topology) -> str:
    if setting == "auto":
        return default if topology.nodes > 1 else "exact"
    return setting


def _check_choice(name: str, value: object, allowed: Sequence[object]) -> None:
    is_like = isinstance(value, str) or type(value) is type(allowed[0])  # 1 is not True
    if not is_like or value not in allowed:
        raise ValueError(
            f"{name} is {value!r}; this version supports {', '.join(map(repr, allowed))}"
        )


def _is_number(value: object) -> TypeGuard[float]:
    return not isinstance(value, bool) and isinstance(value, int | float)


def _is_positive_or_none(value: object) -> bool:
    return value is None or (_is_number(value) and value > 0)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {value!r}; it must be True or False")
    return value


def check_count(name: str, value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{name} is {value!r}; it must be a whole number of at least 1, or None")
