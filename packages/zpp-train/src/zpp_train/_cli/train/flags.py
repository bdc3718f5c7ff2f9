"""The options of `zpp train`, and the defaults that depend on others. It imports no torch."""

import argparse
from pathlib import Path

from zpp_train._base.choices import LAYOUTS, PRECISIONS, WIRE_FORMATS
from zpp_train._cli import options

# Each option here has no effect without the option that it maps to.
NEEDS = {
    "activation_checkpointing": "model",
    "from_scratch": "model",
    "tokenizer": "from_scratch",
    "balance": "local_steps",
    "context": "model",
    "save_every": "output",
    "coordinator": "local_steps",
    "copies": "output",
    "lora": "model",
    "lora_rank": "lora",
    "frozen": "lora",
    "frozen_embeddings": "frozen",
}
_DEMO_RATES = {"adamw": 2e-3, "muon": 1e-2}
_SCRATCH_RATES = {"adamw": 6e-4, "muon": 2e-3}


def add_to(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "text",
        nargs="?",
        type=Path,
        help="a file of text, JSON Lines, CSV or Parquet, a folder of them, or a dataset's name "
        "(default: Python's language reference)",
    )
    add(
        "--settings",
        type=Path,
        metavar="FILE",
        help='a JSON file of these options, such as {"steps": 1000}; flags win over it',
    )
    add("--steps", type=options.count, default=200, help="optimizer steps (default: 200)")
    add("--micro-batches", type=options.count, default=1, help="micro-batches a step (default: 1)")
    add(
        "--batch-size",
        type=options.count_or_counts,
        help="windows in a rank's micro-batch, or by node, as in 8,4 (default: 8; --model: 2)",
    )
    add(
        "--balance",
        action="store_true",
        help="with --local-steps, move windows from slower nodes to faster ones, by timing them",
    )
    add(
        "--optimizer",
        choices=tuple(_DEMO_RATES),
        default="adamw",
        help="muon leaves embeddings and vectors to AdamW (default: adamw)",
    )
    add(
        "--lr",
        type=options.positive,
        help="the peak rate (default: 2e-3, or 1e-2 for muon; --model: 5e-5; --lora: 5e-4; "
        "--from-scratch: 6e-4, or 2e-3 for muon)",
    )
    add(
        "--warmup",
        type=options.count,
        metavar="STEPS",
        help="the first steps, in which the rate rises (default: a tenth of all)",
    )
    add(
        "--decay",
        type=options.count,
        metavar="STEPS",
        help="the last steps, in which a cosine takes the rate to a tenth (default: all)",
    )
    add(
        "--local-steps",
        type=options.count,
        metavar="STEPS",
        help="each node trains alone, and the model crosses the link once in so many steps",
    )
    add(
        "--coordinator",
        type=options.address,
        metavar="HOST:PORT",
        help="with --local-steps, be one node of the job that `zpp coordinate` has there",
    )
    add("--layout", choices=LAYOUTS, default="node", help="(default: node)")
    add("--precision", choices=PRECISIONS, help="(default: bf16, but fp32 for --model on CPUs)")
    add("--weights", choices=WIRE_FORMATS, default="auto", help="wire format (default: auto)")
    add("--gradients", choices=WIRE_FORMATS, default="auto", help="wire format (default: auto)")
    add("--nodes", type=options.count, help="(default: 2, or as torchrun says)")
    options.add_sizes(add, "2, or as torchrun says")
    add("--seed", type=options.seed, default=0, help="of new weights and the batches (default: 0)")
    add(
        "--output",
        type=options.place,
        metavar="FOLDER",
        help="for checkpoints to resume, and the result: shared, on each node's disk, or a URL",
    )
    add("--copies", type=options.count, help="disks that get each saved file (default: up to 2)")
    add("--save-every", type=options.count, metavar="STEPS", help="(default: 100)")
    add(
        "--eval-every",
        type=options.count,
        metavar="STEPS",
        help="take the held-out loss, and with --output keep the best weights (default: off)",
    )
    add(
        "--timeout",
        type=options.seconds,
        metavar="SECONDS",
        help="to wait for a rank (default: torch's)",
    )
    add = command.add_argument_group("Hugging Face models").add_argument
    add(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="a model with safetensors weights; with --from-scratch, a config.json will do",
    )
    add("--from-scratch", action="store_true", help="pre-train it: start from new weights")
    add("--tokenizer", metavar="NAME_OR_FOLDER", help="with --from-scratch (default: the model's)")
    add(
        "--activation-checkpointing",
        action="store_true",
        help="save memory by running each block's forward again in backward",
    )
    add("--context", type=options.count, help="tokens in a window (default: 128)")
    add("--lora", action="store_true", help="train only adapters, on the blocks' linear layers")
    add("--lora-rank", type=options.count, help="(default: 8)")
    add(
        "--frozen",
        type=options.storage_format,
        metavar="FORMAT",
        help="of the frozen weights: int8, nf4, ...",
    )
    add(
        "--frozen-embeddings",
        type=options.storage_format,
        metavar="FORMAT",
        help="and of the output layer (default: int8, if --frozen has fewer bits)",
    )


def complete(arguments: argparse.Namespace, command: argparse.ArgumentParser) -> None:
    """Refuse options that would have no effect, and fill in defaults that depend on others."""
    given = {name for name, value in vars(arguments).items() if value not in (None, False)}
    for name, needed in NEEDS.items():
        if name in given and needed not in given:
            command.error(f"argument --{name}: it needs --{needed}".replace("_", "-"))
    if arguments.local_steps and arguments.layout != "node":
        command.error("argument --local-steps: it needs --layout node, where a node has the model")
    has_nodes = (arguments.nodes or 1) > 1 or isinstance(arguments.ranks_per_node, tuple)
    if arguments.coordinator and has_nodes:
        command.error("argument --coordinator: each node runs its own zpp train, as one node")
    if arguments.coordinator and arguments.balance:
        command.error("argument --balance: with --coordinator, give each node its --batch-size")
    if arguments.from_scratch and arguments.lora:
        command.error("argument --lora: it adapts trained weights, and --from-scratch has none")
    for name in ("warmup", "decay"):
        if (steps := getattr(arguments, name) or 0) > arguments.steps:
            command.error(f"argument --{name}: {steps} is more than the {arguments.steps} --steps")
    arguments.batch_size = arguments.batch_size or (8 if arguments.model is None else 2)
    arguments.lr = arguments.lr or _default_rate(arguments)
    arguments.lora_rank = arguments.lora_rank or 8
    arguments.save_every = arguments.save_every or 100


def _default_rate(arguments: argparse.Namespace) -> float:
    if arguments.model is None:
        return _DEMO_RATES[arguments.optimizer]
    if arguments.from_scratch:
        return _SCRATCH_RATES[arguments.optimizer]
    return 5e-4 if arguments.lora else 5e-5
