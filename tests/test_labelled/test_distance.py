import math

import numpy as np
import ot
import pytest
import torch
from scipy.linalg import sqrtm
from scipy.stats import norm
from support import pot_w2

from sw_lightning import dataset_distance, dataset_distance_matrix
from sw_lightning._common.random import Draws
from sw_lightning.labelled import METHODS, _sliced, match_classes
from sw_lightning.labelled._label_terms import Moments, principal_coordinates
from sw_lightning.labelled._sliced import convolutional_directions

every_method = pytest.mark.parametrize("method", METHODS)


def blobs(sizes, d=14, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    centres = np.random.default_rng(9).normal(size=(9, d))
    return torch.tensor(centres[labels] + 0.3 * rng.normal(size=(len(labels), d))), labels


def distance(*sets, **options):
    return dataset_distance(*sets, **{"num_slices": 100, "generator": torch.Generator().manual_seed(0), **options})


def draws():
    return Draws(torch.Generator().manual_seed(0), torch.float64, torch.device("cpu"))


@every_method
def test_identities(method):
    (x, a), (y, b) = blobs([20, 15, 15, 1]), blobs([18, 25, 12], seed=1)
    value, order = distance(x, a, y, b, method=method), np.random.default_rng(0).permutation(len(a))
    renamed = np.array(["zebra", "ant", "mole", "bee"])[a]
    assert distance(x, a, x[order], renamed[order], method=method) < 1e-9
    assert distance(x, a, x, a, method=method, max_samples=20) < 1e-9
    torch.testing.assert_close(distance(y, b, x, a, method=method), value)
    torch.testing.assert_close(
        distance(x[order], renamed[order], y, torch.tensor(10 * b + 3)[:, None], method=method), value
    )
    assert distance(x, a, y, np.random.default_rng(0).permutation(b), method=method) > 1.2 * value


@every_method
def test_gradients_match_finite_differences(method):
    (x, a), (y, b) = blobs([5, 4, 1], d=3), blobs([3, 4], d=3, seed=1)
    options = {"method": method, "num_slices": 5, "reduced_dim": 2}
    assert torch.autograd.gradcheck(
        lambda x, y: distance(x, a, y, b, **options), (x.requires_grad_(), y.requires_grad_()), atol=1e-4
    )
    (gradient,) = torch.autograd.grad(distance(x, a, x.detach(), a, method=method), x)
    assert gradient.isfinite().all()


@pytest.mark.parametrize("method", ["otdd", "otdd-gaussian"])
def test_otdd_matches_a_direct_pot_computation(method):
    (x, a), (y, b) = blobs([20, 15, 9], d=4), blobs([18, 25], d=4, seed=1)

    def label_cost(p, q):
        if method == "otdd":
            return pot_w2(p, q) ** 2
        return (
            ot.gaussian.bures_wasserstein_distance(
                p.mean(0), q.mean(0), p.T.cov(correction=0), q.T.cov(correction=0)
            ).item()
            ** 2
        )

    labels = np.array([[label_cost(x[a == i], y[b == j]) for j in range(2)] for i in range(3)])
    expected = ot.emd2([], [], ot.dist(x.numpy(), y.numpy()) + labels[a][:, b]) ** 0.5
    assert distance(x, a, y, b, method=method).item() == pytest.approx(expected)


@pytest.mark.parametrize("method", ["swb1dg", "swbg", "sotdd"])
def test_sliced_distances_match_their_formulas_written_as_loops(method):
    """The loop draws its own slices, so the two agree within their Monte Carlo errors."""
    rng, sets = np.random.default_rng(0), [blobs([6, 9], d=2), blobs([5, 4, 7], d=2, seed=1)]
    sets = [(0.5 * sets[0][0].numpy(), sets[0][1]), (sets[1][0].numpy(), sets[1][1])]

    def sphere(d):
        vector = rng.normal(size=d)
        return vector / np.linalg.norm(vector)

    def one_slice():
        theta, mix, m1, u = sphere(2), sphere(3 if method == "sotdd" else 2), rng.uniform(-1, 1), sphere(2)
        turn = np.linalg.qr(rng.normal(size=(2, 2)))[0]
        s = turn @ np.diag(abs(sphere(2))) @ turn.T / 2**0.5
        orders = [next(order for order in rng.poisson(rate, 60) if order) for rate in (1, 2)]

        def label_term(rows):
            z = np.sort(rows @ theta)
            if method == "sotdd":
                return mix[1:] @ [(z**order).mean() / math.factorial(order) for order in orders]
            if method == "swbg":
                return mix[1] * (-u @ rows.mean(0) / 2**0.5 - np.trace(sqrtm(s @ np.cov(rows.T, bias=True) @ s)).real)
            return mix[1] * (-m1 * z.mean() + (1 - m1**2) ** 0.5 * z @ np.diff(densities[len(z)]))

        placed = [
            mix[0] * x @ theta + np.array([label_term(x[y == c]) for c in range(y.max() + 1)])[y] for x, y in sets
        ]
        return ot.wasserstein_1d(*placed, p=2)

    densities = {count: norm.pdf(norm.ppf(np.linspace(0, 1, count + 1))) for count in range(4, 10)}
    costs = np.array([one_slice() for _ in range(2000)])
    ours = distance(*sets[0], *sets[1], method=method, num_slices=20_000, moment_rates=(1, 2)).item() ** 2
    assert ours == pytest.approx(costs.mean(), abs=3.5 * costs.std() / len(costs) ** 0.5)


def test_moment_orders_are_zero_truncated_poisson():
    coefficients = Moments([], [2.0], None).draw(draws(), 50_000)[1]
    expected = [2**m / math.factorial(m) / math.expm1(2) for m in range(1, 5)]
    assert (coefficients != 0).double().mean(0)[1:5].tolist() == pytest.approx(expected, abs=0.01)


def test_sotdd_does_not_overflow_on_raw_pixels():
    (x, a), (y, b) = blobs([20, 15]), blobs([18, 25], seed=1)
    assert 0 < distance(255 * x.float(), a, 255 * y.float(), b, method="sotdd") < math.inf


def test_convolutional_directions_equal_running_the_convolutions():
    images, replay = torch.randn(4, 3, 32, 32, dtype=torch.float64), draws()
    layers = [(3, 5, 2), (1, 5, 2), (1, 3, 2), (1, 2, 1)]
    kernels = [replay.sphere(2, c * k * k).view(2, c, k, k) for c, k, _ in reversed(layers)][::-1]
    outputs = images
    for depth, (kernel, (_, _, stride)) in enumerate(zip(kernels, layers, strict=True)):
        outputs = torch.nn.functional.conv2d(outputs, kernel, stride=stride, groups=2 if depth else 1)
    torch.testing.assert_close(
        images.flatten(1) @ convolutional_directions(draws(), 2, (3, 32, 32)).T, outputs.flatten(1)
    )
    last = images.permute(0, 2, 3, 1).flatten(1) @ convolutional_directions(draws(), 2, (32, 32, 3)).T
    torch.testing.assert_close(last, outputs.flatten(1))


@pytest.mark.parametrize("shape", [(28, 28), (1, 8, 8), (3, 20, 50), (2, 2)])
def test_convolutions_take_any_image_size(shape):
    x, labels = torch.rand(12, *shape), np.arange(12) % 3
    assert (
        distance(x, labels, x, labels, projection="conv") == 0 < distance(x, labels, 1 - x, labels, projection="conv")
    )


def test_the_reduction_is_pca_of_both_sets():
    x, y = (torch.randn(200, 30, dtype=torch.float64) * 0.6 ** torch.arange(30) + shift for shift in (5, 5.1))
    pooled = torch.cat([x, y])
    expected = torch.linalg.eigvalsh(pooled.T.cov()).flip(0)[:3]
    torch.testing.assert_close(torch.cat(principal_coordinates([x, y], 3)).var(0), expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("method", ["swb1dg", "sotdd", "otdd"])
def test_the_matrix_equals_its_pairs(method):
    sets = [blobs([9, 8 + seed], seed=seed) for seed in range(3)]
    matrix = dataset_distance_matrix(sets, method=method, num_slices=100, generator=torch.Generator().manual_seed(0))
    expected = torch.tensor([[distance(*a, *b, method=method) for a in sets] for b in sets])
    torch.testing.assert_close(matrix.distances, expected)


def test_the_reported_error_is_the_spread_over_seeds():
    runs = [dataset_distance_matrix([blobs([9, 8]), blobs([7, 9], seed=1)], num_slices=200) for _ in range(150)]
    values, errors = (torch.stack([run[part][0, 1] for run in runs]) for part in (0, 1))
    assert errors.mean().item() == pytest.approx(values.std().item(), rel=0.2)


@pytest.mark.parametrize("method", ["swb1dg", "swbg", "sotdd"])
def test_chunks_change_neither_value_nor_gradient(monkeypatch, method):
    (x, a), other = blobs([9, 8]), blobs([7, 9], seed=1)

    def result():
        value = distance(x.requires_grad_(), a, *other, method=method, num_slices=523)
        return value, torch.autograd.grad(value, x)

    whole = result()
    monkeypatch.setattr(_sliced, "_CHUNK_VALUES", 3000)
    torch.testing.assert_close(result(), whole)


def test_classes_are_matched_one_to_one_where_the_nearest_would_collide():
    match = match_classes(torch.tensor([[0.0], [1]]), ["a", "b"], torch.tensor([[10.0], [0]]), [7, 3])
    assert match.labels == {"a": 3, "b": 7} and match.wow == pytest.approx((81 / 2) ** 0.5)


def test_bad_input_is_named():
    x, labels = blobs([5, 5])
    for arguments, options, message in [
        ((x, labels[1:], x, labels), {}, r"labels1 has shape \(9,\)"),
        ((x, labels, x[:, 1:], labels), {}, "same number of features"),
        ((x, labels, x, np.full(10, np.nan)), {}, "labels2 holds NaN"),
        ((x, labels, x, labels), {"method": "emd"}, "unknown method 'emd'"),
        ((x, labels, x, labels), {"projection": "conv"}, "needs images"),
        ((torch.zeros(20_000, 1), [0] * 20_000) * 2, {"method": "otdd"}, "limit.*swb1dg"),
    ]:
        with pytest.raises(ValueError, match=message):
            dataset_distance(*arguments, **options)


@pytest.mark.parametrize("seed", range(4))
def test_the_gaussian_otdd_is_below_the_exact_one_for_tiny_classes_too(seed):
    (x, a), (y, b) = blobs([2, 3, 2], d=6, seed=seed), blobs([3, 2], d=6, seed=seed + 9)
    assert distance(x, a, y, b, method="otdd-gaussian") <= distance(x, a, y, b, method="otdd") + 1e-9
