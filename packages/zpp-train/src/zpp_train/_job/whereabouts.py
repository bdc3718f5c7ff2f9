"""Where a rank is, as read from another of its threads, and how to say that of many ranks."""

import itertools
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from zpp_train._job.failures import open_waits

_LIBRARY = re.compile(
    rf"^<frozen |^{re.escape(sysconfig.get_path('stdlib'))}/|/(site|dist)-packages/"
)
_COLLECTIVES = "torch.distributed.distributed_c10d"
# A shorter wait is not reported as a rank's activity: a healthy rank is in some brief wait most of
# the time.
_BRIEF_SECONDS = 0.5
_MOST_PLACES = 6
_SILENT = "no answer (stopped, cut off, or not yet at prepare())"


class Position(NamedTuple):
    """Where one thread is. No frame is stored, since a frame would keep its tensors alive.

    Attributes:
        instruction: the same for as long as the thread is inside one call of native code.
        function: the innermost one, or the function of `torch.distributed` that has called it.
        script_line: its innermost line outside Python's and installed libraries.
        zpp_function: its innermost function of zpp's, if any.
    """

    instruction: tuple[int, int, int]
    function: str
    is_collective: bool
    script_line: str
    zpp_function: str | None


class Whereabouts(NamedTuple):
    """A rank's answer to a roll call. `waits` names the waits that it is in, on any thread."""

    waits: Sequence[str]
    activity: str
    zpp_function: str | None


def position_of(thread: int) -> Position | None:
    if (innermost := sys._current_frames().get(thread)) is None:
        return None
    calls = [
        (str(frame.f_globals.get("__name__")), frame.f_code, line)
        for frame, line in traceback.walk_stack(innermost)
    ]
    in_torch = itertools.takewhile(lambda call: call[0].startswith("torch.distributed."), calls)
    collectives = [code.co_name for module, code, _ in in_torch if module == _COLLECTIVES]
    in_zpp = [code for module, code, _ in calls if module.startswith("zpp_")]
    lines = [
        f"{code.co_filename}:{line}"
        for _, code, line in calls
        if code not in in_zpp and not _LIBRARY.search(code.co_filename)
    ]
    return Position(
        (id(innermost), id(innermost.f_code), innermost.f_lasti),
        f"torch.distributed.{collectives[-1]}()" if collectives else f"{calls[0][1].co_name}()",
        bool(collectives),
        lines[0] if lines else f"{calls[0][1].co_filename}:{calls[0][2]}",
        f"{in_zpp[0].co_name}()" if in_zpp else None,
    )


def own_whereabouts() -> Whereabouts:
    waits, position = list(open_waits.copy().values()), position_of(main_thread())
    if position is None:
        return Whereabouts([], "ending", None)
    names, doing = [wait.what for wait in waits], f"in {position.function}"
    if lasting := [wait for wait in waits if time.monotonic() - wait.since > _BRIEF_SECONDS]:
        doing = f"waiting for {lasting[-1].what}"
    elif position.is_collective:
        names.append(position.function)
    return Whereabouts(names, f"{doing}, at {position.script_line}", position.zpp_function)


def main_thread() -> int:
    return threading.main_thread().ident or 0


def absent_ranks(what: str, answers: Mapping[int, Whereabouts], world_size: int) -> str | None:
    """Describe the ranks that are not waiting for `what`, the likeliest culprits first."""
    absent = {rank: each for rank, each in answers.items() if what not in each.waits}
    places = {rank: _SILENT for rank in range(world_size) if rank not in answers}
    for rank in sorted(absent, key=lambda rank: (absent[rank].activity.startswith("wait"), rank)):
        places[rank] = absent[rank].activity
    return by_place(places) if places else None


def by_place(places: Mapping[int, str]) -> str:
    """Group the ranks by place, as in "ranks 1-3, 6: here; rank 4: there"."""
    ranks = defaultdict[str, list[int]](list)
    for rank, place in places.items():
        ranks[place].append(rank)
    groups = list(ranks.items())
    if rest := [rank for _, each in groups[_MOST_PLACES:] for rank in each]:
        groups[_MOST_PLACES:] = [("elsewhere", rest)]
    return "; ".join(
        f"rank{'s' * (len(each) > 1)} {_ranges(each)}: {place}" for place, each in groups
    )


def _ranges(ranks: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0])
    members = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in members)
