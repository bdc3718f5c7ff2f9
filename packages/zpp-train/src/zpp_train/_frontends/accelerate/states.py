"""zpp's share of `save_state` and `load_state`: a checkpoint for each optimizer, in a subfolder."""

from collections.abc import Sequence
from pathlib import Path

from zpp_train._checkpoint.background import saves_of
from zpp_train._checkpoint.folder import published
from zpp_train._checkpoint.format import newest_in
from zpp_train._checkpoint.load import Loading, paused, verified
from zpp_train._checkpoint.save import save
from zpp_train._frontends.accelerate.bindings import Binding
from zpp_train._job.agreement import agreement


def check_saving(bindings: Sequence[Binding]) -> None:
    """Accelerate deletes old checkpoints before it writes anything."""
    for binding in bindings:
        binding.prepared.pause()
        with agreement():
            if binding.prepared.has_gradients():
                raise ValueError(
                    "this step has gradients, which above stage 0 a save cannot set aside; call "
                    "save_state() under `if accelerator.sync_gradients:`, after zero_grad()"
                )
            binding.adopt_edits()
        binding.compare_edits()


def save_all(folder: Path, bindings: Sequence[Binding]) -> None:
    for index, binding in enumerate(bindings):
        save(own := _own(folder, index), binding.model, binding.optimizer, keep=1)
        saves_of(binding.prepared).claims.release(own)  # Accelerate may delete it.


def checked_loadings(folder: Path, bindings: Sequence[Binding]) -> list[Loading]:
    """It changes nothing."""
    loadings = []
    for index, binding in enumerate(bindings):
        optimizer, group = paused(binding.model, binding.optimizer)
        with agreement():
            if not published(own := _own(folder, index)):
                raise ValueError(
                    f"{own} has no checkpoint, so zpp's Accelerator did not finish a save_state() "
                    f"there; to start from the weights alone, load them into the model"
                )
            path = newest_in(own)
        loadings.append(Loading(verified(path, group), optimizer, weights_only=False))
    return loadings


def _own(folder: Path, index: int) -> Path:
    return folder / (f"optimizer_{index}" if index else "optimizer")
