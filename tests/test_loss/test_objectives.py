"""Laws, the sphere, unbalanced transport and plans, each beside a reference that shares no code with it."""

import math
from functools import partial

import numpy as np
import ot
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from scipy import stats
from scipy.optimize import minimize
from scipy.special import kl_div
from support import clouds, on_ranks, shard, trainer, unit_directions
from torch.distributions import Laplace, MultivariateNormal, Normal
from torch.nn.functional import normalize
from torch.nn.parallel import DistributedDataParallel

from sw_lightning import (
    SlicedWassersteinLoss,
    UniformSphere,
    sampling_floor,
    sliced_plan,
    sliced_wasserstein,
    spherical_sliced_wasserstein,
    unbalanced_sliced_wasserstein,
)
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback
from sw_lightning.metrics import SlicedWassersteinDistance

double = partial(torch.tensor, dtype=torch.float64)
LINE, CIRCLE = double([[1.0]]), torch.eye(2, dtype=torch.float64)[None]
ORDERS = st.sampled_from([1, 2, 2.5])


@st.composite
def weighted_points(draw, count=None):
    """Values in [0, 1) with ties, and weights with zeros, or None."""
    count = count or draw(st.integers(1, 7))
    values = draw(st.lists(st.integers(0, 22), min_size=count, max_size=count))
    weights = draw(st.none() | st.lists(st.integers(0, 4), min_size=count, max_size=count).filter(any))
    return double(values) / 23, weights and double(weights)


PAIRS = st.tuples(weighted_points(), weighted_points()) | st.tuples(weighted_points(5), weighted_points(5))


def shares(values, weights):
    return np.full(len(values), 1 / len(values)) if weights is None else (weights / weights.sum()).numpy()


def on_circle(values):
    return torch.stack([(2 * math.pi * values).cos(), (2 * math.pi * values).sin()], 1)


def by_quadrature(values, weights, law):
    """Simpson's rule, in the law's own variable, over the cell of each point."""
    order, total = np.argsort(values), 0.0
    borders = law.ppf(np.clip(np.concatenate([[0], np.cumsum(weights[order])]), 1e-14, 1 - 1e-14))
    for value, low, high in zip(values[order], borders[:-1], borders[1:], strict=True):
        grid = np.linspace(low, high, 801)
        total += (high - low) / 2400 * np.r_[1, [4, 2] * 399, 4, 1] @ ((value - grid) ** 2 * law.pdf(grid))
    return total


COVARIANCE, MEAN = torch.diag(double([1, 2, 3, 4, 5.0])) + 0.5, double([1, 0, -1, 2, 0.5])


@settings(max_examples=15)
@given(weighted_points())
def test_closed_forms_match_quadrature(points):
    values, weights = points
    direction = normalize(double([[1, -2, 0.5, 1, 3]]))
    spread = (direction @ COVARIANCE @ direction.T).sqrt().item()
    for law, sliced in [
        (Normal(0.5, 2.0), stats.norm(0.5 * direction.sum().item(), 2)),
        (MultivariateNormal(MEAN, COVARIANCE), stats.norm((direction @ MEAN).item(), spread)),
        (UniformSphere(), stats.beta(2, 2, -1, 2)),
    ]:
        found = sliced_wasserstein(values[:, None] * direction, law, x_weights=weights, directions=direction)
        assert found.item() == pytest.approx(by_quadrature(values.numpy(), shares(*points), sliced), rel=1e-5)


@given(PAIRS, ORDERS)
def test_the_circle_matches_a_linear_program_on_arcs(pair, p):
    (a, a_weights), (b, b_weights) = pair
    arcs = (a[:, None] - b).abs()
    expected = ot.emd2(*(shares(*side) for side in pair), (arcs.minimum(1 - arcs) ** p).numpy())
    found = spherical_sliced_wasserstein(
        on_circle(a), on_circle(b), x_weights=a_weights, y_weights=b_weights, p=p, directions=CIRCLE
    )
    assert found.item() == pytest.approx(expected, abs=1e-10)


@settings(max_examples=15)
@given(weighted_points())
def test_the_uniform_circle_matches_a_fine_grid(points):
    arcs = (points[0][:, None] - torch.arange(600) / 600).abs()
    expected = ot.emd2(shares(*points), ot.unif(600), (arcs.minimum(1 - arcs) ** 2).numpy())
    found = spherical_sliced_wasserstein(on_circle(points[0]), UniformSphere(), x_weights=points[1], directions=CIRCLE)
    assert found.item() == pytest.approx(expected, abs=1e-5)


def price(plan, costs, a, b, rho):
    return (plan * costs).sum() + rho * (kl_div(plan.sum(1), a).sum() + kl_div(plan.sum(0), b).sum())


@settings(max_examples=40)
@given(PAIRS, ORDERS, st.sampled_from([0.02, 0.2, 2.0]))
def test_unbalanced_matches_a_general_optimiser(pair, p, rho):
    (x, x_weights), (y, y_weights) = pair
    found = unbalanced_sliced_wasserstein(
        x[:, None], y[:, None], rho=rho, p=p, x_weights=x_weights, y_weights=y_weights, directions=LINE
    )
    a, b = (shares(*side) for side in pair)
    costs, a, b = ((x[a > 0, None] - y[b > 0]).abs() ** p).numpy(), a[a > 0], b[b > 0]

    def value_and_slopes(flat):
        plan = flat.reshape(costs.shape)
        slopes = costs + rho * (np.log(plan.sum(1) / a)[:, None] + np.log(plan.sum(0) / b))
        return price(plan, costs, a, b, rho), slopes.ravel()

    options = {"jac": True, "bounds": [(1e-12, None)] * costs.size, "method": "SLSQP", "tol": 1e-13}
    expected = minimize(value_and_slopes, np.outer(a, b).ravel(), **options).fun
    assert found.item() <= expected + 1e-9 and found.item() == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_unbalanced_matches_pots_solver_on_a_slice():
    (x, y), (a, b) = clouds(20, 15, 1), (ot.unif(20), ot.unif(15))
    costs = (x - y.T).square().numpy()
    expected = price(ot.unbalanced.mm_unbalanced(a, b, costs, 0.1, numItermax=5000), costs, a, b, 0.1)
    assert unbalanced_sliced_wasserstein(x, y, rho=0.1, directions=LINE).item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("m", [300, 170])
def test_unbalanced_tends_to_the_balanced_loss_and_drops_far_rows(m, dtype):
    (x, y), directions = clouds(300, m, dtype=dtype), unit_directions(8, 5, dtype)
    loss = partial(unbalanced_sliced_wasserstein, directions=directions)
    values = [loss(x, y, rho=rho).item() for rho in (1e-4, 0.01, 1, 100, 1e6, 1e12, math.inf)]
    assert values[:5] == sorted(values[:5])
    assert values[4:] == pytest.approx([sliced_wasserstein(x, y, directions=directions).item()] * 3, rel=1e-4)
    assert loss(x, x) < 1e-9 and loss(x, y + math.nan).isnan()
    far = torch.cat([x[:285], 1e4 + x[285:]]).requires_grad_()
    value = loss(far, x[:285], rho=1.0)
    assert value.item() == pytest.approx(2 * (1 - 0.95**0.5), rel=1e-4)
    assert torch.autograd.grad(value, far)[0].abs().max() < 1e-6


LOSSES = {
    "normal": lambda x, y, a, b, **given: sliced_wasserstein(x, Normal(y[0], y[1].exp()), x_weights=a, **given),
    "sphere's slices": lambda x, y, a, b, **given: sliced_wasserstein(x, UniformSphere(), x_weights=a, **given),
    "spherical": lambda x, y, a, b, **given: spherical_sliced_wasserstein(
        normalize(x), normalize(y), x_weights=a, y_weights=b, **given
    ),
    "uniform": lambda x, y, a, b, **given: spherical_sliced_wasserstein(
        normalize(x), UniformSphere(), x_weights=a, **given
    ),
    "unbalanced": lambda x, y, a, b, **given: unbalanced_sliced_wasserstein(
        x, y, x_weights=a, y_weights=b, rho=0.5, **given
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("weighted", [False, True])
def test_gradients_match_finite_differences(name, weighted):
    x, y = clouds(5, 4 if weighted else 5, 3)
    weights = [0.2 + torch.rand(len(cloud), dtype=torch.float64) for cloud in (x, y)] if weighted else []

    def loss(x, y, a=None, b=None):
        return LOSSES[name](x, y, a, b, num_slices=3, generator=torch.Generator().manual_seed(0))

    assert torch.autograd.gradcheck(loss, [one.requires_grad_() for one in (x, y, *weights)], atol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_autocast_changes_nothing_and_equal_clouds_have_finite_gradients(name):
    x = clouds(dtype=torch.float32)[0].requires_grad_()
    plain = LOSSES[name](x, x.detach(), None, None, root=True, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = LOSSES[name](x, x.detach(), None, None, root=True, generator=torch.Generator().manual_seed(0))
    assert mixed == plain and torch.autograd.grad(mixed, x)[0].isfinite().all()


def gradients():
    results = []
    for options, law, weighted in [
        ({}, Normal(0.0, 1.0), False),
        ({"num_slices": 1}, UniformSphere(), True),
        ({}, Laplace(0.0, 1.0), False),
        ({"spherical": True}, None, True),
        ({"spherical": True}, UniformSphere(), False),
        ({"rho": 0.5, "num_slices": 2}, None, True),
    ]:
        torch.manual_seed(0)
        (x, y), network, weights = clouds(40, 30), torch.nn.Linear(5, 5).double(), torch.rand(40)
        model = DistributedDataParallel(network) if dist.is_initialized() else network
        loss = SlicedWassersteinLoss(seed=1, **options)
        value = loss(normalize(model(shard(x))), law or normalize(shard(y)), shard(weights) if weighted else None)
        value.backward()
        results.append([value.detach(), network.weight.grad])
    return results


@pytest.mark.parametrize("ranks", [2, 3])
def test_uneven_ranks_equal_one_process(ranks):
    for results in on_ranks(gradients, ranks):
        torch.testing.assert_close(results, gradients())


@pytest.mark.parametrize("slicer", ["sw", "ebsw"])
@pytest.mark.parametrize("target", [torch.randn(4, 12, 3), Normal(0.0, 1.0)], ids=["clouds", "law"])
def test_each_pair_may_have_its_own_directions(target, slicer):
    if isinstance(target, Normal) and slicer == "ebsw":
        target = torch.randn(4, 10, 3)
    x, directions = torch.randn(4, 10, 3, requires_grad=True), normalize(torch.randn(4, 6, 3), dim=2)
    targets = [target] * 4 if isinstance(target, Normal) else target
    loss = partial(sliced_wasserstein, slicer=slicer)
    each = torch.stack([loss(*pair, directions=own) for *pair, own in zip(x, targets, directions, strict=True)])
    together = loss(x, target, directions=directions)
    torch.testing.assert_close(*([values, torch.autograd.grad(values.sum(), x)] for values in (together, each)))


@given(PAIRS, ORDERS, st.sampled_from(["best", "mean"]))
def test_a_plan_has_its_marginals_and_its_cost(pair, p, combine):
    x, y = (torch.stack([values, (7 * values).sin()], 1) for values, _ in pair)
    directions, (a, b) = normalize(double([[1, 0.3], [0.1, 1], [-1, 0.77]])), (shares(*side) for side in pair)
    plan, cost = sliced_plan(
        x, y, combine=combine, p=p, x_weights=pair[0][1], y_weights=pair[1][1], directions=directions
    )
    costs, plan = ((x[:, None] - y).norm(dim=2) ** p).numpy(), plan.to_dense().numpy()
    each = [(ot.emd_1d((x @ one).numpy(), (y @ one).numpy(), a, b) * costs).sum() for one in directions]
    np.testing.assert_allclose([*plan.sum(1), *plan.sum(0)], [*a, *b], atol=1e-12)
    assert [cost.item(), (plan * costs).sum()] == pytest.approx(
        [(min if combine == "best" else np.mean)(each)] * 2, abs=1e-7
    )


@pytest.mark.parametrize(
    ("law", "spherical"),
    [(Normal(0.0, 2.0), False), (UniformSphere(), False), (UniformSphere(), True), (Laplace(0.0, 1.0), False)],
)
def test_the_floor_is_the_mean_loss_of_perfect_samples(law, spherical):
    samples = normalize(torch.randn(500, 16, 4), dim=2) if isinstance(law, UniformSphere) else law.sample((500, 16, 4))
    values = (spherical_sliced_wasserstein if spherical else sliced_wasserstein)(samples, law)
    assert sampling_floor(law, 16, 4, spherical=spherical) == pytest.approx(values.mean().item(), rel=0.1)


def test_metrics_and_callbacks_take_a_law():
    class Project(LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(3.0))

        def training_step(self, batch):
            return sliced_wasserstein(self.scale * torch.randn(200, 4), Normal(0.0, 1.0))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.2)

    assert SlicedWassersteinDistance()(torch.zeros(9, 4), Normal(0.0, 2.0)).item() == pytest.approx(2)
    for target in (None, Normal(0.0, 1.0)):
        fitter = trainer(
            max_epochs=1, callbacks=[DistanceMonitor(target=target, w2_samples=50), essf := ESSFCallback()]
        )
        fitter.fit(module := Project(), range(20))
        found = fitter.callback_metrics
        assert (
            abs(module.scale - 1) < 0.1 and essf.effective_dim > 3.5 and found["sw2"] < 0.25 < 1.7 < found["sw2_start"]
        )
    assert found["sw2_floor"] < 0.2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: spherical_sliced_wasserstein(3 * normalize(x), UniformSphere()), "x has a row of length 3"),
        (lambda x: spherical_sliced_wasserstein(normalize(x), Normal(0.0, 9.0)), "y has a row of length"),
        (lambda x: sliced_wasserstein(x, MultivariateNormal(MEAN, COVARIANCE)), r"shape \(5,\), and x has 3 features"),
        (lambda x: sliced_wasserstein(x, Normal(0.0, 1.0), y_weights=x[:, 0]), "leave y_weights out"),
        (lambda x: unbalanced_sliced_wasserstein(x, x, rho=0), "rho must be a number above 0, got 0"),
        (lambda x: SlicedWassersteinLoss(rho=math.nan), "rho must be"),
        (lambda x: sliced_wasserstein(x.expand(4, -1, -1), x, directions=torch.ones(5, 2, 3)), "one for each"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(8, 3))
