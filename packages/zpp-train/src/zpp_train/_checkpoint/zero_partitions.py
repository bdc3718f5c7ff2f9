"""Which elements of which parameter each rank of DeepSpeed's ZeRO has saved."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Size

from zpp_train._checkpoint.zero_files import ModelFile, OptimizerFile


class Part(NamedTuple):
    """Elements `start` to `stop` of a flattened parameter begin at `offset` in a rank's tensor."""

    name: str
    rank: int
    start: int
    stop: int
    offset: int

    @property
    def place(self) -> slice:
        return slice(self.offset, self.offset + self.stop - self.start)


def parts_of_flat(model: ModelFile, files: Sequence[OptimizerFile], flat: int) -> list[Part]:
    shapes, lengths = model.flats[flat], [len(file.masters[flat]) for file in files]
    if files[0].is_stage_3:
        parts = list(each_cut_evenly(shapes, len(files)))
        expected = [sum(-(-shape.numel() // len(files)) for shape in shapes.values())] * len(files)
        misfits = [f for f, a, b in zip(files, lengths, expected, strict=True) if a != b]
    else:
        gaps = files[0].gaps[flat] if files[0].gaps else [0] * len(shapes)
        total = sum(shape.numel() for shape in shapes.values()) + sum(gaps)
        # DeepSpeed pads the flat tensor until each rank has an even number of elements. Some files
        # keep that padding.
        share = -(-total // (2 * len(files))) * 2
        parts = list(_cut_as_one(shapes, gaps, share))
        misfits = [
            file
            for rank, (file, length) in enumerate(zip(files, lengths, strict=True))
            if not min(share, total - rank * share) <= length <= share or len(gaps) != len(shapes)
        ]
    if misfits:
        raise ValueError(
            f"{misfits[0].path} does not fit the parameters that {model.path.name} names, so they "
            f"are from different checkpoints"
        )
    return parts


def each_cut_evenly(shapes: Mapping[str, Size], ranks: int) -> Iterator[Part]:
    """Stage 3 pads each parameter, and gives each rank an equal part of it."""
    offset = 0
    for name, shape in shapes.items():
        share = -(-shape.numel() // ranks)
        for rank, start in enumerate(range(0, shape.numel(), share or 1)):
            yield Part(name, rank, start, min(start + share, shape.numel()), offset)
        offset += share


def _cut_as_one(shapes: Mapping[str, Size], gaps: Sequence[int], share: int) -> Iterator[Part]:
    """Stages 1 and 2 put the parameters end to end, and give each rank `share` elements."""
    first = 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=False):
        start = 0
        while start < shape.numel():
            rank, offset = divmod(first + start, share)
            stop = min(shape.numel(), start + share - offset)
            yield Part(name, rank, start, stop, offset)
            start = stop
        first += shape.numel() + gap
