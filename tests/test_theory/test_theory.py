import math

import numpy as np
import pytest
import torch
from support import clouds, embedded, unit_directions

from sw_lightning import effective_dimension, essf, sliced_wasserstein
from sw_lightning.slicers import SubspaceSlicer
from sw_lightning.theory import empirical_essf, off_subspace_bounds


@pytest.mark.parametrize("d", [3, 100, 1999, 2001, 10**7])
def test_essf_closed_forms(d):
    assert essf(d, 2.5) == pytest.approx(2.5 / d)
    assert essf(d, 2.5, p=4) == pytest.approx(2.5 * 4.5 / (d * (d + 2)), rel=1e-10)
    assert essf(d, d, p=1) == pytest.approx(1)


def test_essf_of_a_line_is_the_mean_cosine():
    assert essf(2, 1, p=1) == pytest.approx(2 / math.pi)
    assert essf(3, 1, p=1) == pytest.approx(0.5)
    with pytest.raises(ValueError, match="exceeds"):
        essf(2, 100)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_the_loss_and_the_empirical_factor_follow_the_law(p):
    x, y = clouds(d=3)
    basis = torch.linalg.qr(torch.randn(30, 3, dtype=torch.float64)).Q
    ambient, inside = (
        sliced_wasserstein(x @ u, y @ u, p=p, num_slices=40_000) for u in (basis.T, torch.eye(3).double())
    )
    assert (ambient / inside).item() == pytest.approx(essf(30, 3, p), rel=0.05)
    assert empirical_essf(unit_directions(40_000, 30), 3 * basis, p) == pytest.approx(essf(30, 3, p), rel=0.03)


def test_the_off_subspace_bounds_hold():
    x, y = (cloud * torch.tensor([1.0] * 2 + [0.3] * 8) for cloud in clouds(200, 200, 10))
    basis = torch.eye(10, 2).double()
    low, high = off_subspace_bounds(
        x, y, basis, sliced_wasserstein(x, y, slicer=SubspaceSlicer(basis), num_slices=5000)
    )
    assert low < sliced_wasserstein(x, y, num_slices=5000) < high
    flat = [cloud @ basis @ basis.T for cloud in (x, y)]
    assert off_subspace_bounds(*flat, basis, 1.0) == pytest.approx((0.2, 0.2))


@pytest.mark.parametrize("d", [100, 1000])
@pytest.mark.parametrize("k", [2, 10, 50])
def test_estimators_find_an_isotropic_dimension_at_batch_256(k, d):
    rows = embedded(256, k, d) + 3
    assert effective_dimension(rows) == pytest.approx(k, rel=0.15)
    assert effective_dimension(rows.numpy(), "rank") == k
    spectrum = np.linalg.svd((rows - rows.mean(0)).numpy(), compute_uv=False) ** 2
    assert effective_dimension(rows, "variance") == (spectrum.cumsum() < 0.95 * spectrum.sum()).sum() + 1


def test_a_million_features_need_no_square_matrix():
    rows = torch.randn(16, 2) @ torch.randn(2, 10**6)
    assert 1 < effective_dimension(rows) < 3
    assert effective_dimension(torch.ones(5, 3)) == 1
