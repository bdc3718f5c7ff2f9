"""Giving a matrix's change the same size in every direction, as IsoLoCo does (arXiv 2607.03011).

What AdamW learns in a round lies mostly in a few directions, in which it has already gone as far as
it should. The outer step would overshoot there, and crawl in all others.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from zpp_comm._groups import Groups
from zpp_comm._keepers import Keepers
from zpp_comm._messages import matrix_columns
from zpp_core import Partition

# Muon's Newton-Schulz iteration, which brings singular values to between about 0.7 and 1.2.
_LINEAR, _CUBIC, _QUINTIC, _ITERATIONS = 3.4445, -4.775, 2.0315, 5
# A smaller norm may have underflowed, and dividing by it would make the iteration diverge.
_TINY = 1e-12


class Isotropy:
    """Makes the changes of `tensors` isotropic. All ranks of a node call `apply` together."""

    def __init__(self, partition: Partition, groups: Groups, tensors: Collection[int]) -> None:
        self._shapes, self._keepers = partition.shapes, Keepers(partition, groups, tensors)

    def apply(self, shards: Mapping[int, Tensor]) -> None:
        """Make the tensors isotropic in place. Shards of other tensors stay as they are."""
        sizes = self._keepers.sizes
        wholes = {t: shard.new_empty(sizes[t]) for t, shard in shards.items() if t in sizes}
        self._keepers.gather(shards, wholes)
        for tensor, whole in wholes.items():
            matrix = whole.view(-1, matrix_columns(self._shapes[tensor]))
            matrix.copy_(isotropic(matrix))
        self._keepers.scatter(shards, wholes)


def isotropic(matrix: Tensor) -> Tensor:
    """`matrix` with the same singular vectors and norm, but nearly equal singular values."""
    if matrix.shape[0] > matrix.shape[1]:
        return isotropic(matrix.T).T
    norm = torch.linalg.vector_norm(matrix)
    # Many CPUs multiply bf16 matrices 5 to 50 times slower than fp32 ones.
    result = (matrix / norm.clamp(min=_TINY)).to(matrix.dtype if matrix.is_cpu else torch.bfloat16)
    for _ in range(_ITERATIONS):
        gram = result @ result.T
        polynomial = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        result = torch.addmm(result, polynomial, result, beta=_LINEAR)
    evened: Tensor = result.to(matrix.dtype)
    return evened.mul_(norm / torch.linalg.vector_norm(evened).clamp(min=_TINY))
