"""Which of the Trainer's checkpoints `resume_from_checkpoint=True` means."""

import logging
import re
from pathlib import Path

import torch.distributed as dist
import transformers

from zpp_train._checkpoint.finding import check_shared
from zpp_train._checkpoint.folder import published
from zpp_train._checkpoint.format import DamagedError
from zpp_train._job.agreement import agreement

_logger = logging.getLogger("zpp")


def newest_whole(folder: Path) -> str:
    """All ranks call this."""
    with agreement() as facts:
        found = (re.fullmatch(r"checkpoint-(\d+)", p.name) for p in folder.glob("checkpoint-*"))
        steps = sorted((int(match[1]) for match in found if match), reverse=True)
        facts["the list of checkpoints, in a folder that all nodes must share,"] = steps
    problems = []
    for path in (folder / f"checkpoint-{step}" for step in steps):
        if (problem := _problem_of(path)) is None:
            return str(path)
        problems.append(problem)
        if dist.get_rank() == 0:
            _logger.warning("trying an earlier checkpoint, because %s", problem)
    cause = f": {problems[0]}" if problems else ""
    raise ValueError(f"resume_from_checkpoint is True, but {folder} has no whole checkpoint{cause}")


def _problem_of(path: Path) -> str | None:
    """The Trainer writes its own state last, so a checkpoint without it was cut short."""
    with agreement() as facts:
        try:
            transformers.TrainerState.load_from_json(path / "trainer_state.json")
            is_cut = False
        except (OSError, ValueError, TypeError):
            is_cut = True
        own = [] if is_cut else published(path)[:1]
        facts[f"what {path.name} holds"] = is_cut, [each.name for each in own]
    try:
        for each in own:
            check_shared(each)
    except DamagedError as error:
        return str(error)
    return f"{path} was cut short" if is_cut else None
