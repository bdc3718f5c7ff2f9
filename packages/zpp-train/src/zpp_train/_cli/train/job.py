"""What `zpp train` has made ready before its first step."""

import argparse
import sys
from dataclasses import dataclass

import torch
from tqdm import tqdm

from zpp_core import Topology
from zpp_train import Config
from zpp_train._cli.launch import is_first_of_launcher
from zpp_train._cli.train.batches import Batches
from zpp_train._cli.train.task import Task
from zpp_train._runtime.optimizer import PreparedOptimizer


@dataclass(frozen=True)
class Job:
    """`parameters` and `trained` count the model's elements as they were before any quantizing."""

    arguments: argparse.Namespace
    config: Config
    topology: Topology
    device: torch.device
    task: Task
    batches: Batches
    optimizer: PreparedOptimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    parameters: int
    trained: int

    def show(self, text: str) -> None:
        if self.topology.rank == 0:
            tqdm.write(text)
            sys.stdout.flush()

    def show_elsewhere(self, text: str) -> None:
        """Print once for each launcher but rank 0's, whose terminals would otherwise stay empty."""
        if self.topology.rank != 0 and is_first_of_launcher():
            print(text, flush=True)

    def show_loss(self, label: str, loss: float) -> None:
        self.show(f"{label}: {loss:.4f} nats per {self.task.token_name}")
