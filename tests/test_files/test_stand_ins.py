"""What fills gaps, and what draws categories, against laws that are known."""

import numpy as np
import pytest
import torch

from sw_lightning.tables._imputer import filled, fit_imputer
from sw_lightning.tables._trees import draw_classes, fit_forests


def correlated(count=4000, rho=0.8):
    x, noise = torch.randn(2, count)
    return torch.stack([x, rho * x + (1 - rho**2) ** 0.5 * noise], dim=1)


def test_a_gap_is_filled_by_the_conditional_law():
    rows = correlated()
    rows[::2, 1] = torch.nan
    profile, asked = fit_imputer(rows), torch.tensor([[1.0, torch.nan]]).repeat(3000, 1)
    assert filled(asked, profile)[0].tolist() == pytest.approx([1, 0.8], abs=0.08)
    drawn = filled(asked, profile, torch.Generator().manual_seed(0))[:, 1]
    assert (drawn.mean(), drawn.std()) == pytest.approx((0.8, 0.6), abs=0.08)


@pytest.mark.parametrize("shape", [(3, 1), (8, 40), (300, 2), (300, 900)])
def test_any_gaps_get_finite_values_of_the_columns_kind(shape):
    rows = torch.poisson(torch.full(shape, 3.0)).masked_fill(torch.rand(shape) < 0.4, torch.nan)
    rows[0], rows[:, 0] = torch.nan, torch.nan
    whole, known = filled(rows, fit_imputer(rows), torch.Generator().manual_seed(0)), ~rows.isnan()
    assert (whole % 1 == 0).all() and (whole >= 0).all() and torch.equal(whole[known], rows[known])


def test_classes_are_drawn_with_their_conditional_chances():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 2))
    first = (rng.random(8000) < np.where(x[:, 0] > 0, 0.9, 0.2)).astype(int)
    forests = fit_forests(x, [first, 5 * first - 1], [False, False])
    new = rng.normal(size=(8000, 2))
    drawn, second = draw_classes(forests, new, rng)
    assert (drawn[new[:, 0] > 0].mean(), drawn[new[:, 0] < 0].mean()) == pytest.approx((0.9, 0.2), abs=0.03)
    assert (second == 5 * drawn - 1).all()
