"""The private names of tensors and autograd that this package relies on."""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.utils import _apply_to_tensors
from torch.utils import _python_dispatch, _pytree

TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
map_tensors = _apply_to_tensors  # It looks into dataclasses too.


def default_timeout() -> timedelta | None:
    """The default process group's timeout, which new groups do not inherit."""
    world: Any = dist.group.WORLD
    options = getattr(world._get_backend(world._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)


def set_default_timeout(timeout: timedelta) -> None:
    # `set_timeout` is public only after torch 2.13.
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout)


def forget_groups(mesh: Any) -> None:
    """Drop the mesh's process groups, which DTensor's caches would keep alive through the mesh."""
    mesh._pg_registry.clear()


def local(parameter: Any) -> Tensor:
    """A sharded parameter's own part. Unlike `to_local()`, it is the very tensor FSDP2 reads."""
    shard: Tensor = getattr(parameter, "_local_tensor", parameter)
    return shard


def guarded_dtensor_class(before_access: Callable[[], None]) -> type:
    """A `DTensor` subclass that calls `before_access` whenever its local shard is read.

    Every access to a DTensor's values goes through `_local_tensor`.
    """
    slot = vars(DTensor)["_local_tensor"]

    def get(tensor: DTensor) -> Any:
        before_access()
        return slot.__get__(tensor)

    members = {"__slots__": (), "_local_tensor": property(get, slot.__set__)}
    return type("DTensor", (DTensor,), members)


def reference_count(parameter: Tensor) -> int:
    """Grows with each tensor that shares a parameter's memory, and each reference to its shard."""
    shard = local(parameter)
    return sharer_count(shard) + sys.getrefcount(shard)


def sharer_count(tensor: Tensor) -> int:
    """How many tensors share this one's storage. torch's count includes the storage object too."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1


def has_storage(tensor: Tensor) -> bool:
    """False for sparse tensors, and for tensors inside `vmap`."""
    return torch._C._has_storage(tensor)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    both = module._parameters | module._buffers
    return {name: tensor for name, tensor in both.items() if tensor is not None}


def set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a parameter or buffer, without the hooks and checks of `setattr`."""
    table: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
    table[name] = tensor


def sharing_parameters(module: nn.Module) -> nn.Module:
    """A bare module whose parameters are those of `module`, whichever of the two changes them."""
    twin = nn.Module()
    twin._parameters = module._parameters
    return twin


def unsaved_buffers(module: nn.Module) -> list[Tensor]:
    tensors = own_tensors(module)
    return [tensors[name] for name in module._non_persistent_buffers_set if name in tensors]


class EditStamp(NamedTuple):
    """Changes when a tensor is written in place or its memory is replaced."""

    writes: int
    local_writes: int
    address: int

    def is_after(self, earlier: "EditStamp") -> bool:
        """Counts are compared with `>`, since a `module.to` that moves nothing resets a shard's."""
        is_written = self.writes > earlier.writes or self.local_writes > earlier.local_writes
        return is_written or self.address != earlier.address


def edit_stamp(tensor: Tensor) -> EditStamp:
    return EditStamp(tensor._version, local(tensor)._version, local(tensor).data_ptr())


def wrapper_stamp(shard: Tensor) -> tuple[int, object]:
    """The identities of a DTensor's wrapper and storage.

    Assigning `.data` changes only the second, and `module.to` changes both.
    """
    return shard._cdata, shard.untyped_storage()


def version(tensor: Tensor) -> int:
    """The count of writes in place."""
    return tensor._version


def gradient_hook_count(parameter: Tensor) -> int:
    return len(parameter._backward_hooks or ()) + len(parameter._post_accumulate_grad_hooks or ())


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward ends, unless that backward raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def wrap_autograd(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the function that `backward` and `torch.autograd.grad` both end in.

    It takes the roots, their gradients, `retain_graph`, `create_graph` and the inputs.
    """
    autograd: Any = torch.autograd
    autograd._engine_run_backward = wrap(autograd._engine_run_backward)


def is_in_transform() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def guard_compiled_hooks() -> None:
    """Make dynamo guard on module hooks, or it reuses a graph for a block with other hooks."""
    torch._dynamo.config.skip_nnmodule_hook_guards = False


def is_tracing() -> bool:
    """Whether the compiler is running code on fake tensors."""
    return torch._guards.TracingContext.try_get() is not None


def uncompiled(model: Any) -> Any:
    """The module inside the wrapper that `torch.compile` returns, or else `model` itself."""
    while isinstance(model, torch._dynamo.OptimizedModule):
        model = model._orig_mod
    return model


def aliases_an_argument(operator: Any) -> bool:
    """Whether it writes to one of its arguments, or returns a view of one."""
    return any(argument.alias_info is not None for argument in operator._schema.arguments)


def will_run(node: Any) -> bool:
    """Whether the running backward will execute this autograd node."""
    return bool(torch._C._will_engine_execute_node(node))


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())
