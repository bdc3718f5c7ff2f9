"""Several optimizers of different parameters, seen as one with all their groups."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer


class Combined(Optimizer):
    """A view of several optimizers, which it leaves unchanged. `InnerOptimizer` steps them."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members, first = list(members), members[0].defaults
        # Keep only the defaults that all members have: a scheduler that finds a key such as "betas"
        # here expects it in every group.
        defaults = {k: v for k, v in first.items() if all(k in m.defaults for m in members)}
        self.__setstate__({"defaults": defaults, "state": _States(self.members)})
        self.follow_groups()

    def follow_groups(self) -> None:
        """Collect the members' groups again, since `load_state_dict` replaces them."""
        self.param_groups = [group for member in self.members for group in member.param_groups]


def combined(given: Optimizer | Sequence[Optimizer]) -> Optimizer:
    members: list[Optimizer] = (
        list(given) if isinstance(given, list | tuple) else [cast(Any, given)]
    )
    if not members:
        raise ValueError("the list of optimizers is empty")
    for member in members:
        if not isinstance(member, Optimizer):
            raise TypeError(
                f"optimizer is a {type(member).__name__}; it must be a torch.optim.Optimizer"
            )
    return Combined(members) if len(members) > 1 else members[0]


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.members if isinstance(optimizer, Combined) else [optimizer]


def name_of(optimizer: Optimizer) -> str:
    return " + ".join(type(member).__name__ for member in members_of(optimizer))


class _States(MutableMapping[Tensor, Any]):
    """Each parameter's state stays with the member that updates it."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members = members

    def _home(self, parameter: object) -> MutableMapping[Tensor, Any]:
        for member in self._members:
            if any(p is parameter for group in member.param_groups for p in group["params"]):
                return member.state
        return {}

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._home(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self._home(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._home(parameter)[parameter]

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in member.state for member in self._members)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        """`Mapping.get` would add an entry, because an optimizer's state is a defaultdict."""
        return self._home(parameter).get(parameter, default)

    def __iter__(self) -> Iterator[Tensor]:
        """Only parameters. State that a member keeps under other keys is left out."""
        return (key for member in self._members for key in member.state if isinstance(key, Tensor))

    def __len__(self) -> int:
        return sum(1 for _ in self)
