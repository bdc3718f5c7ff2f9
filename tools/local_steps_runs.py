"""One run of the study of local steps, on nodes of one rank each."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import convergence_tasks as tasks
from zpp_train import Config, prepare
from zpp_train._cli.train.muon import muon_and_adamw

# Bytes are counted from this step on, when even the longest round is steady.
_STEADY_FROM = 128


@dataclass(frozen=True)
class Study:
    """`batch` is a step's windows, over all nodes. The search for each best rate starts at `lr`."""

    build: tasks.Builder
    steps: int
    batch: int
    lr: float


@dataclass(frozen=True)
class Variant:
    """`torchft` is an outer rate and momentum for its DiLoCo, which then runs in zpp's place."""

    optimizer: str
    config: dict[str, Any] = field(default_factory=dict)
    nodes: int = 2
    torchft: tuple[float, float] | None = None


def train(study: Study, variant: Variant, lr: float, seed: int) -> dict[str, float]:
    """The recipe of `zpp train`, in fp32: clipping, and a warm-up under a cosine."""
    torch.manual_seed(seed)
    task, rank, steps = study.build(), dist.get_rank(), study.steps
    trained = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    count, model = sum(parameter.numel() for parameter in trained), task.model
    optimizer: Any = torch.optim.AdamW(trained, lr, betas=(0.9, 0.95), fused=True)
    with contextlib.ExitStack() as stack:
        if variant.torchft:
            stack.enter_context(_diloco(model, optimizer, variant))
        else:
            inner = muon_and_adamw(model, lr) if variant.optimizer == "Muon" else optimizer
            settings = {"precision": "fp32", "stage": 2, "max_grad_norm": 1.0} | variant.config
            model, optimizer = prepare(model, inner, Config(**settings))
        scheduler = LambdaLR(optimizer, lambda step: rate(step, steps))
        batches = task.training[: steps * study.batch].unflatten(0, (steps, study.batch))
        for step, batch in enumerate(batches):
            if step == _STEADY_FROM:
                before = _sent_by_all_nodes()
            model(batch[rank :: variant.nodes]).backward()
            if variant.torchft:
                nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        sent = (_sent_by_all_nodes() - before) / variant.nodes / (steps - _STEADY_FROM)
    if not variant.torchft:  # Its last step ends a round.
        optimizer.synchronize()
    with torch.no_grad():
        loss = model.eval()(task.held_out[rank :: variant.nodes]) / variant.nodes
    dist.all_reduce(loss)
    return {"loss": float(loss), "bits": 8 * sent / count}


def rate(step: int, steps: int) -> float:
    return min(1, (step + 1) / (0.1 * steps)) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def _sent_by_all_nodes() -> int:
    """The kernel's counter, of a loopback that only this study uses."""
    dist.barrier()
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "lo:")


@contextlib.contextmanager
def _diloco(model: nn.Module, inner: Optimizer, variant: Variant) -> Iterator[None]:
    """At its best for the loss: in fp32, and with no delay, so training stops for each round."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    assert variant.torchft is not None
    address = [""]
    if dist.get_rank() == 0:
        lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=variant.nodes)
        address = [f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"]
    dist.broadcast_object_list(address)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(),
        None,
        None,
        variant.nodes,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=address[0],
        replica_id=f"node{dist.get_rank()}",
        hostname="127.0.0.1",
        init_sync=False,
    )
    outer = torch.optim.SGD(model.parameters(), *variant.torchft, nesterov=True)
    with DiLoCo(manager, [model], inner, outer, variant.config["local_steps"], pin_memory=False):
        yield
    dist.barrier()
    manager.shutdown(wait=False)
