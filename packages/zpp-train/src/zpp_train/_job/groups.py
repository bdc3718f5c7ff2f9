"""The process groups of one prepared model, which end when nothing can use them any more."""

import copy
import gc
import itertools
import weakref
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from zpp_comm import Groups
from zpp_comm._node import FEW_RANKS
from zpp_comm._transfer import Meter, share
from zpp_core import Topology
from zpp_train._base.torch_internals import forget_groups, uncompiled
from zpp_train._job.agreement import from_all_ranks
from zpp_train._job.ballots import Ballots


class ModelGroups(Groups):
    """A model's groups. `everyone` has the ranks that train it, or is None for the whole job.

    `for_saves` is a gloo group of the same ranks, for the thread that saves checkpoints, whose
    collectives must not mix with those of training.
    """

    def __init__(
        self, topology: Topology, device: torch.device, everyone: dist.ProcessGroup | None
    ) -> None:
        super().__init__(topology, device, within=everyone)
        self.everyone = everyone
        self._meshes: list[DeviceMesh] = []
        self._derived: list[Groups] = []

    def as_one_node(self) -> "ModelGroups":
        """The same ranks, seen as a single node."""
        if self.topology.nodes == 1:
            return self
        self._derived.append(groups := _OneNode(self))
        return groups

    def own_node(self) -> "ModelGroups":
        """This node's ranks, seen as a whole job."""
        topology, view = self.topology, self._view()
        view.topology = Topology(1, topology.ranks_per_node, topology.local_rank)
        view.cross = view.link = self._mine_of(torch.arange(topology.world_size)[:, None], "gloo")
        view.everyone = self.node
        return view

    def between_hosts(self) -> "ModelGroups":
        """A view whose `link` is a gloo group of all ranks, so its messages keep no GPU waiting."""
        view, ranks = self._view(), torch.arange(self.topology.world_size)
        view.link = self._mine_of(ranks[None], "gloo")
        return view

    def _view(self) -> "ModelGroups":
        self._derived.append(view := copy.copy(self))
        view._derived, view._meshes, view._made = [], [], []
        return view

    def connect_pairs(self) -> None:
        """Have NCCL connect the node's ranks. All call it before the first `mean_in_node`."""
        self._open(self.node)

    def new_mesh(self, group: dist.ProcessGroup) -> DeviceMesh:
        # DTensor's caches would take a mesh of the same ranks and name for this one.
        name = f"zpp_{group.group_name}"
        mesh = DeviceMesh.from_group(group, self.device.type, mesh_dim_names=(name,))
        self._meshes.append(mesh)
        return mesh

    def from_node(self, number: int) -> list[int]:
        """Gather one `number` from each rank of this node, over gloo and in one hop."""
        numbers = torch.full((self.node_host.size(), 1), number, dtype=torch.int64, device="cpu")
        if len(numbers) > FEW_RANKS:
            dist.all_to_all_single(numbers, numbers.clone(), group=self.node_host)
        else:
            share(self.node_host, numbers).wait()
        return numbers.view(-1).tolist()

    def close(self) -> None:
        for mesh in self._meshes:
            forget_groups(mesh)
        for groups in self._derived:
            groups.close()
        super().close()
        vars(self).pop("for_saves", None)

    def _connect(self) -> None:
        super()._connect()
        self.for_saves = self._mine_of(torch.arange(self.topology.world_size)[None], "gloo")


class _OneNode(ModelGroups):
    """All ranks seen as one node, as the `world` layout shards over them.

    Votes and other small messages still take two hops through the `real` nodes, and so cross the
    link only once.
    """

    # `cross` has one rank here and sends nothing. gloo makes such groups cheaply, whereas NCCL may
    # involve all ranks in making each.
    _cross_backend = "gloo"

    def __init__(self, real: ModelGroups) -> None:
        topology = Topology(1, real.topology.world_size, real.topology.rank)
        super().__init__(topology, real.device, real.everyone)
        self._real, self._ballots = real, Ballots(real.topology, self.node_host, real.from_node)

    def from_node(self, number: int) -> list[int]:
        return self._ballots.collect(number)

    def close(self) -> None:
        vars(self).pop("_ballots", None)
        super().close()

    def _by_node(self, mine: Tensor, op: dist.ReduceOp.RedOpType, meter: Meter) -> Tensor:
        return self._real._by_node(mine, op, meter)

    def _connect(self) -> None:
        """Skip pairwise connections, which are costly and seldom used as `node` spans the link."""
        self._open(self.node, in_pairs=False)


class Lease:
    """Keeps `groups` open until the lease is garbage-collected. All ranks make theirs together."""

    def __init__(self, groups: ModelGroups) -> None:
        self.groups, self.number = groups, next(_numbers)
        _close_abandoned(groups.everyone)
        weakref.finalize(self, _abandon, self.number, groups).atexit = False

    def give_to(self, model: nn.Module, shards: Iterable[Tensor]) -> None:
        """Keep this lease alive for as long as `model` or any of `shards` lives.

        A shard may outlive its model, as in a state dict, and its `full_tensor` needs a group.
        """
        _leases[model] = self
        for shard in shards:
            weakref.finalize(shard.untyped_storage(), id, self).atexit = False


_leases = weakref.WeakKeyDictionary[nn.Module, Lease]()
_numbers = itertools.count()
_abandoned: dict[int, Groups] = {}


def groups_of(model: object) -> ModelGroups | None:
    """None unless `prepare` has returned `model`."""
    lease = _leases.get(uncompiled(model)) if isinstance(model, nn.Module) else None
    return None if lease is None else lease.groups


def collect_deleted_models() -> None:
    """Prepared models have reference cycles, so a deleted one keeps its memory until this runs."""
    if _leases:
        gc.collect()


def _closes_alone(groups: Groups) -> bool:
    """Destroying an NCCL group waits for its other ranks, which collect garbage at other times."""
    return groups.device.type == "cpu"


def _abandon(number: int, groups: Groups) -> None:
    if _closes_alone(groups):
        groups.close()
    else:
        _abandoned[number] = groups


def _close_abandoned(everyone: dist.ProcessGroup | None) -> None:
    by_rank = from_all_ranks(list(_abandoned), everyone)
    for number in sorted(set(by_rank[0]).intersection(*by_rank)):
        _abandoned.pop(number).close()
