"""One rank that `launch` has started: `python -m zpp_train._cli.rank STORE COMMAND ...`."""

import os
import sys
import threading

from zpp_train._cli.main import lasting_objects, parse

with lasting_objects():
    import torch
    import torch.distributed as dist


def _follow_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _run(store: str, *argv: str) -> int:
    threading.Thread(target=_follow_launcher, daemon=True).start()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo",
        store=dist.FileStore(store, world_size),  # type: ignore[attr-defined]
        rank=rank,
        world_size=world_size,
    )
    arguments = parse(argv)
    status: int = arguments.run_rank(arguments)
    dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(_run(*sys.argv[1:]))
