import pytest
import torch

from zpp_comm._isotropy import isotropic


@pytest.mark.parametrize("shape", [(24, 70), (70, 24)])
def test_singular_values_become_nearly_equal_and_the_norm_and_unused_rows_stay(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    matrix[0] *= 20
    matrix[1] = 0
    result = isotropic(matrix)
    values = torch.linalg.svdvals(result)[:23]
    assert values.max() < 2 * values.min()
    assert result.norm().item() == pytest.approx(matrix.norm().item(), rel=1e-5)
    assert not result[1].any()


@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-25, 1e-14])
def test_a_change_of_nearly_nothing_does_not_grow(size):
    assert isotropic(torch.full((8, 8), size)).abs().max() <= 1.01 * size
