import ot
import pytest
import torch
from support import pot_w2

from sw_lightning.busemann import (
    Gaussian,
    busemann_1d,
    busemann_1d_gaussian,
    busemann_discrete,
    busemann_gaussian,
    gaussian_geodesic,
    geodesic,
    is_gaussian_ray,
    is_ray,
)

FAR = 1e5


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def positive(d):
    factor = normal(d, d + 2)
    return factor @ factor.T / d


def bures(a, b):
    return ot.gaussian.bures_wasserstein_distance(a.mean, b.mean, a.covariance, b.covariance).item()


def gaussian_ray(d):
    start, stretch = Gaussian(normal(d), positive(d)), torch.eye(d) + positive(d)
    return start, Gaussian(normal(d), stretch @ start.covariance @ stretch)


def test_reference_values():
    assert busemann_1d_gaussian(double(-1, 0, 0.5, 3), (0, 0), (0.6, 0.8)).item() == pytest.approx(-1.424351, abs=1e-6)
    start = Gaussian(double(0, 0), torch.eye(2).double())
    end = Gaussian(double(0.66**0.5, 0), double(1.5, 1.3).square().diag())
    value = busemann_gaussian(Gaussian(double(1, 2), double([2, 0.5], [0.5, 1])), start, end)
    assert value.item() == pytest.approx(-1.005813, abs=1e-6)


@pytest.mark.parametrize("d", [1, 4])
def test_clouds_match_the_limit(d):
    start, points, weights = normal(12, d), normal(7, d), torch.rand(7)
    velocity = start @ positive(d) + start**3 + 1  # the gradient of a convex function
    speed = velocity.square().sum(1).mean().sqrt().item()
    limit = pytest.approx(pot_w2(start + FAR * velocity, points, None, weights) - speed * FAR, abs=1e-4)
    end = (start + velocity)[torch.randperm(12)]
    assert is_ray(start, end)
    assert busemann_discrete(points, start, end, weights=weights).item() == limit
    if d == 1:
        assert busemann_1d(points[:, 0], start[:, 0], end[:, 0], weights=weights).item() == limit


def test_a_gaussian_ray_on_the_line_matches_its_fine_discretisation():
    quantiles = torch.special.ndtri((torch.arange(100_000).double() + 0.5) / 100_000)
    points = normal(9)
    for weights in (None, torch.rand(9)):
        expected = busemann_1d(points, 1 + 0.5 * quantiles, -1 + 2 * quantiles, weights=weights)
        torch.testing.assert_close(
            busemann_1d_gaussian(points, (1, 0.5), (-1, 2), weights=weights), expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("d", [1, 2, 6])
def test_gaussians_match_the_limit_and_fall_along_the_ray(d):
    (start, end), measure = gaussian_ray(d), Gaussian(normal(d), positive(d))
    speed = bures(start, end)
    limit = bures(gaussian_geodesic(start, end, FAR), measure) - speed * FAR
    assert busemann_gaussian(measure, start, end).item() == pytest.approx(limit, abs=1e-3)
    assert busemann_gaussian(gaussian_geodesic(start, end, 3), start, end).item() == pytest.approx(-3 * speed)


def test_geodesics_have_constant_speed_and_only_some_are_rays():
    start, end = normal(9, 3), 0.1 * normal(6, 3)
    atoms, weights = geodesic(start, end, 0.25)
    assert pot_w2(start, atoms, None, weights) == pytest.approx(0.25 * pot_w2(start, end))
    assert not is_ray(start, end) and not is_ray(double(0, 1, 2), double(0, 3, 3.5))
    assert is_ray(start.float(), start.float() + 1)
    narrow, wide = gaussian_ray(3)
    assert is_gaussian_ray(narrow, wide) and not is_gaussian_ray(wide, narrow)
    with pytest.raises(ValueError, match="no ray"):
        busemann_gaussian(narrow, wide, narrow)
    with pytest.raises(ValueError, match="same measure"):
        busemann_discrete(start, end, end)


def test_gradients_match_finite_differences_at_repeated_eigenvalues():
    def gaussian(*factors):
        return busemann_gaussian(*(Gaussian(factor[0], factor @ factor.T) for factor in factors))

    eye, start = torch.eye(3).double(), normal(5, 2)
    assert torch.autograd.gradcheck(gaussian, [f.clone().requires_grad_() for f in (normal(3, 3), eye, 2 * eye)])
    assert torch.autograd.gradcheck(
        busemann_discrete, [c.clone().requires_grad_() for c in (normal(4, 2), start, 2 * start)]
    )
    assert torch.autograd.gradcheck(
        lambda z: busemann_1d_gaussian(z, (0, 0), (0.6, 0.8)), normal(2, 6).requires_grad_()
    )
