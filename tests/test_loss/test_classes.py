"""A loss in which rows meet only their own class, and the axes slicer."""

import copy

import ot
import pytest
import torch
from support import clouds, on_ranks, shard, unit_directions

from sw_lightning import SlicedWassersteinLoss, sliced_wasserstein
from sw_lightning.slicers import AxesSlicer


def problem():
    torch.manual_seed(0)
    a, b = torch.tensor([7] * 25 + [2] * 13 + [5, 9]), torch.tensor([2] * 20 + [7] * 6 + [5] * 3 + [-1])
    return *clouds(40, 30, 4), a[torch.randperm(40)], b[torch.randperm(30)], unit_directions(6, 4)


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_value_and_the_gradient_are_those_of_pot_class_by_class(p, is_weighted):
    x, y, a, b, directions = problem()
    u, v = (torch.rand(len(one), dtype=x.dtype) if is_weighted else x.new_ones(len(one)) for one in (x, y))
    x.requires_grad_()
    masses, costs = [], []
    for label in (2, 5, 7):
        ours, theirs = u[a == label], v[b == label]
        masses.append(ours.sum() / u.sum() + theirs.sum() / v.sum())
        lines = x[a == label] @ directions.T, y[b == label] @ directions.T
        costs.append(ot.wasserstein_1d(*lines, ours / ours.sum(), theirs / theirs.sum(), p=p).mean())
    expected = torch.stack(masses) @ torch.stack(costs) / sum(masses)
    weights = (u, v) if is_weighted else ()
    value = SlicedWassersteinLoss(p=p)(x, y, *weights, x_labels=a, y_labels=b, directions=directions)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(torch.autograd.grad(value, x), torch.autograd.grad(expected, x))


def by_class():
    x, y, a, b, _ = problem()
    scale = torch.ones(4, dtype=x.dtype, requires_grad=True)
    value = SlicedWassersteinLoss("axes", seed=0)(shard(x) * scale, shard(y), x_labels=shard(a), y_labels=shard(b))
    return value.detach(), torch.autograd.grad(value, scale)[0]


def test_uneven_ranks_give_the_value_and_the_mean_gradient_of_one():
    results, (value, gradient) = on_ranks(by_class, 3), by_class()
    torch.testing.assert_close([one[0] for one in results], [value] * 3)
    torch.testing.assert_close(sum(one[1] for one in results) / 3, gradient)


def test_labels_that_do_not_fit_are_refused():
    x, y, a, b, _ = problem()
    for labels, message in (({"x_labels": a}, "y_labels is missing"), ({"x_labels": b, "y_labels": b}, "has shape")):
        with pytest.raises(ValueError, match=message):
            SlicedWassersteinLoss()(x, y, **labels)


@pytest.mark.parametrize("dim", [32, 200])
def test_axes_see_a_lost_rank_that_uniform_slices_miss(dim):
    x = torch.randn(2000, dim // 4) @ torch.linalg.qr(torch.randn(dim, dim // 4)).Q.T * 2
    normal = torch.distributions.Normal(0.0, 1.0)
    assert sliced_wasserstein(x, normal, slicer="axes") > 5 * sliced_wasserstein(x, normal, num_slices=500)


def test_the_axes_are_the_eigenvectors_of_the_weighted_difference():
    x, y = clouds(200, 200, 5)
    weights = torch.rand(200, dtype=x.dtype)
    (loss := SlicedWassersteinLoss("axes", num_slices=10))(x, y, weights)
    expected = torch.linalg.eigh(x.T.cov(correction=0, aweights=weights) - y.T.cov(correction=0))[1]
    assert ((loss.record.directions[5:] @ expected).abs().amax(0) > 0.9999).all()


@pytest.mark.parametrize(("slices", "rank", "found"), [(200, None, 64), (400, None, 100), (400, 10, 10)])
def test_more_slices_get_more_axes_unless_the_rank_is_given(slices, rank, found):
    (loss := SlicedWassersteinLoss(AxesSlicer(rank), num_slices=slices))(*clouds(200, 200, 120))
    assert torch.linalg.matrix_rank(loss.record.directions[slices // 2 :]) == found


@pytest.mark.parametrize(("rows", "dim"), [(1, 3), (9, 1), (9, 80)])
def test_axes_survive_small_clouds_and_an_infinity_and_resume_exactly(rows, dim):
    loss = SlicedWassersteinLoss(AxesSlicer(interval=2), seed=0)
    batches = torch.randn(8, 2, rows, dim)
    batches[0, 0, 0, 0] = batches[2, 1, 0, 0] = torch.inf
    for batch in batches[:3]:
        loss(*batch)
    (resumed := SlicedWassersteinLoss(AxesSlicer(interval=2), seed=0)).load_state_dict(copy.deepcopy(loss.state_dict()))
    for batch in batches[3:]:
        assert (value := loss(*batch)).isfinite() and value == resumed(*batch)
