import numpy as np
import ot
import pytest
import torch

from sw_lightning import pair


def cost(x, y, index):
    return (x - y[index]).square().sum(1).mean().item()


@pytest.mark.parametrize(("n", "m"), [(600, 600), (500, 800)])
def test_pairs_cost_little_more_than_the_exact_plan(n, m):
    x, y = torch.randn(n, 16), 1.5 * torch.randn(m, 16) @ torch.randn(16, 16) / 4
    exact = ot.emd2([], [], torch.cdist(x, y).square().double().numpy())
    assert cost(x, y, pair(x, y)) == pytest.approx(exact, rel=0.03)
    assert cost(x, y, torch.randint(m, (n,))) > 1.5 * exact


def test_draws_follow_pots_entropic_plan():
    x, y = torch.randn(6, 3).double(), torch.randn(5, 3).double()
    centred = [cloud - cloud.median(0).values for cloud in (x, y)]
    eps = 0.5 * 1.48 * (centred[0] @ centred[1].T).abs().median().item()
    plan = ot.sinkhorn(ot.unif(6), ot.unif(5), torch.cdist(x, y).square().numpy() / 2, eps, numItermax=10**5)
    drawn = torch.nn.functional.one_hot(pair(x, y, blur=0.5, draws=20_000), 5).double().mean(1)
    np.testing.assert_allclose(drawn, 6 * plan, atol=0.03)


@pytest.mark.parametrize(("n", "m"), [(900, 900), (900, 70), (1000, 300)])
def test_every_row_is_about_equally_likely_to_be_a_partner_across_blocks(n, m):
    counts = pair(torch.randn(n, 4), torch.randn(m, 4) + 3, block=100, draws=200).flatten().bincount(minlength=m)
    assert counts.min() > 0
    assert counts.float().std() < 0.25 * counts.float().mean()


@pytest.mark.parametrize(("scale", "shift"), [(1e-20, 0), (1e15, 0), (1, 1e4)])
def test_units_and_a_far_row_do_not_blur_the_pairs(scale, shift):
    x = torch.randn(300, 20)
    x[0] = 1e3
    order = torch.randperm(300)
    found = pair(scale * x + shift, scale * x[order])
    assert (order[found] == torch.arange(300)).float().mean() > 0.9


def test_partners_share_their_class_and_a_generator_fixes_them():
    x, y, a, b = *torch.randn(2, 200, 3), torch.arange(200) % 3, torch.arange(200) % 5
    first, second = (pair(x, y, x_labels=a, y_labels=b, generator=torch.Generator().manual_seed(1)) for _ in "ab")
    assert torch.equal(b[first], a)
    assert torch.equal(first, second)
    assert pair(torch.ones(4, 2), np.ones((1, 2))).tolist() == [0] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": torch.zeros(5, 2)}, "same dimension"),
        ({"y": torch.zeros(0, 3)}, "empty"),
        ({"x": torch.zeros(2, 4, 3)}, "give one cloud"),
        ({"x": torch.full((4, 3), torch.nan)}, "NaN"),
        ({"x_labels": torch.zeros(4)}, "y_labels is missing"),
        ({"x_labels": torch.full((4,), 7), "y_labels": torch.zeros(5)}, "no row of the class 7"),
        ({"blur": 0}, "blur"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        pair(**{"x": torch.zeros(4, 3), "y": torch.zeros(5, 3)} | arguments)
