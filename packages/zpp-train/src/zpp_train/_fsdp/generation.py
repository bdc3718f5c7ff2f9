"""`generate`, which may run parts of the model without ever calling the model itself."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from zpp_train._base.torch_internals import map_tensors
from zpp_train._fsdp.hpz_guard import HpzGuard
from zpp_train._fsdp.internals import gather_root, is_gathered
from zpp_train._fsdp.lockstep import Lockstep, Phase
from zpp_train._fsdp.sharding import ShardedModel


class Generation:
    """Wraps the `generate` method of every module that has one."""

    def __init__(self, model: ShardedModel, lockstep: Lockstep, guard: HpzGuard | None) -> None:
        self._model, self._lockstep, self._guard = model, lockstep, guard
        self.is_running = False
        for module in model.root.modules():
            if callable(getattr(type(module), "generate", None)):
                vars(module)["generate"] = self._wrap(module.generate)

    def _wrap(self, generate: Any) -> Callable[..., Any]:
        # Hugging Face would keep the ranks in step with collectives of its own. We do that already.
        has_option = "synced_gpus" in inspect.signature(generate).parameters
        defaults = {"synced_gpus": False} if has_option else {}

        @functools.wraps(generate)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self.is_running:  # A wrapper's generate has called its model's.
                return generate(*args, **defaults | kwargs)
            if self._guard is not None:
                self._guard.check()
            root: Any = self._model.root
            was_gathered = is_gathered(root)
            gather_root(root)
            # A forward would move them. Under offload, `model.device` is not where it computes.
            device = self._model.groups.device
            args, kwargs = map_tensors(lambda x: x.to(device), self._model.cast((args, kwargs)))
            self.is_running = True
            try:
                result = generate(*args, **defaults | kwargs)
            finally:
                self.is_running = False
                if not was_gathered:
                    root.reshard()
                    self._model.free_kept_weights()
            self._lockstep.wait_for(Phase.GENERATE)
            return result

        return wrapped
