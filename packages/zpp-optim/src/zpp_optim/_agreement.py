"""Raising on every rank of a group when one has bad input, or when their settings differ.

zpp-train uses `compared`, `first_difference` and `gather_bytes` too. A group of None is the default
one, and errors name ranks by their number in the whole job.
"""

import hashlib
import json
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

Facts = dict[str, object]
# Other ranks raise an error as the first of these kinds that fits it, or else as a ValueError.
_KINDS = {kind.__name__: kind for kind in (TypeError, OSError, ValueError)}


@contextmanager
def optimizer_agreement(
    optimizer: object,
    group: dist.ProcessGroup | None,
    model_groups: Sequence[dist.ProcessGroup] = (),
) -> Iterator[tuple[Facts, Facts]]:
    """Yield two dicts for facts that must be equal: over `group`, and over all groups.

    The body runs checks and must not communicate. An error in it is passed through each group in
    turn, and so reaches every rank. Here a `group` of None means that the optimizer is not sharded.
    """
    in_group: Facts = {}
    everywhere: Facts = {}
    gpu = _gpu_of(optimizer)
    with ExitStack() as stack:
        for each in model_groups:
            stack.enter_context(compared(everywhere, each, gpu))
        if group is not None:
            stack.enter_context(compared(ChainMap(in_group, everywhere), group, gpu))
        yield in_group, everywhere


@contextmanager
def compared(
    facts: Mapping[str, object],
    group: dist.ProcessGroup | None,
    gpu: str = "cuda",
    *,
    if_reordered: str | None = None,
) -> Iterator[None]:
    """After the body, raise on all ranks if it raised on any, or if the reprs of `facts` differ.

    The body must not communicate, because a rank may leave it early. The order of the facts is
    compared only if `if_reordered` is given, which is then the error's text.
    """

    def from_all(value: object) -> dict[int, Any]:
        reports = gather_bytes(json.dumps(value).encode(), group, gpu)
        ranks = dist.get_process_group_ranks(dist.group.WORLD if group is None else group)
        return dict(zip(ranks, map(json.loads, reports), strict=True))

    error = problem = None
    try:
        yield
    except Exception as raised:
        name = next((n for n, kind in _KINDS.items() if isinstance(raised, kind)), "ValueError")
        error, problem = raised, [name, str(raised) or repr(raised)]
    texts = {name: repr(value) for name, value in facts.items()}
    # A model has thousands of facts, so they travel only if their digests differ.
    digest = hashlib.sha256(json.dumps(texts, sort_keys=not if_reordered).encode()).hexdigest()
    reports = from_all([problem, digest])
    if error is not None and all(theirs == problem for theirs, _ in reports.values()):
        raise error
    for rank, (theirs, _) in reports.items():
        if theirs is not None:
            raise _KINDS[theirs[0]](f"rank {rank}: {theirs[1]}") from error
    if any(theirs != digest for _, theirs in reports.values()):
        by_rank = {f"rank {rank}": theirs for rank, theirs in from_all(texts).items()}
        difference = first_difference(by_rank) or if_reordered
        raise ValueError(f"the ranks disagree: {difference}")


def gather_bytes(data: bytes, group: dist.ProcessGroup | None, gpu: str = "cuda") -> list[bytes]:
    """Every rank's `data`, of any length. torch's exchange of objects would need numpy.

    The data travels on `gpu` only if the group takes no CPU tensors.
    """
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else gpu
    ranks = dist.get_world_size(group)
    lengths = torch.empty(ranks, 1, dtype=torch.int64, device=device)
    dist.all_gather(list(lengths), lengths.new_tensor([len(data)]), group)
    sizes: list[int] = lengths.view(-1).tolist()
    width = max(*sizes, 1)  # torch cannot view an empty buffer.
    mine = torch.frombuffer(bytearray(data.ljust(width)), dtype=torch.uint8).to(device)
    rows = mine.new_empty(ranks, width)
    dist.all_gather(list(rows), mine, group)
    received = bytearray(ranks * width)
    torch.frombuffer(received, dtype=torch.uint8).copy_(rows.view(-1))
    return [bytes(received[row * width : row * width + size]) for row, size in enumerate(sizes)]


def first_difference(texts_by_place: dict[str, dict[str, str]]) -> str | None:
    (first, expected), *others = texts_by_place.items()
    for place, texts in others:
        for name in expected | texts:
            if expected.get(name) != texts.get(name):
                return (
                    f"{name} is {expected.get(name, 'absent')} on {first} but "
                    f"{texts.get(name, 'absent')} on {place}; it must be the same on all"
                )
    return None


def _gpu_of(optimizer: object) -> str:
    """The device of the optimizer's first CUDA parameter, which need not be the current GPU.

    `optimizer` has not been validated yet, so it may lack `param_groups`.
    """
    tensors = (p for group in getattr(optimizer, "param_groups", ()) for p in group["params"])
    return next((str(tensor.device) for tensor in tensors if tensor.is_cuda), "cuda")
