"""The classifier's accuracy, the quality report, and the permutation tests."""

import numpy as np
import pytest
import torch
from scipy.stats import norm, wasserstein_distance

from sw_lightning import c2st, compare, dataset_distance, sliced_wasserstein
from sw_lightning.comparison import _permutations
from sw_lightning.datamodules import open_labelled
from sw_lightning.labelled import compare_labelled
from sw_lightning.metrics import column_errors


def test_the_accuracy_is_balanced_and_near_the_best_possible():
    x, y = torch.randn(3000, 3), torch.randn(600, 3)
    same, apart = c2st(x, y), c2st(x + torch.tensor([2.0, 0, 0]), y)
    assert abs(same.value - 0.5) < 0.045 and same.high - same.low == pytest.approx(
        1.96 / (0.8 * 1200) ** 0.5, abs=0.002
    )
    assert same.rows == 600 and norm.cdf(1) - 0.06 < apart.value < norm.cdf(1) + 0.02
    assert c2st(x[:29] + 9, y) is None and c2st(x[:30] + 9, y).value > 0.95


def test_a_small_column_counts():
    scales = torch.tensor([1e-6, 1e6])
    x, y = torch.randn(300, 2) * scales, (torch.randn(300, 2) + torch.tensor([2.0, 0])) * scales
    expected = [wasserstein_distance(a, b) / b.std() for a, b in zip(x.T.numpy(), y.T.numpy(), strict=True)]
    assert column_errors(x, y).tolist() == pytest.approx(expected, rel=1e-4)
    found = compare(x, y, names=["small", "large"])
    assert found.accuracy > 0.75 and found.p_value < 0.005 and found.excess > found.floor
    assert [(one.name, one.p_value < 0.05) for one in found.columns] == [("small", True), ("large", False)]


def test_the_statistic_is_its_definition_with_ties(monkeypatch):
    values, members = torch.randn(2, 30).round(), _permutations.divisions(10, 20, 5, np.random.default_rng(0))

    def by_hand(row, member):
        levels, sizes = np.unique(row, return_counts=True)
        pooled = sizes.cumsum()[:-1] / 30
        gaps = np.array([member[row <= level].sum() for level in levels[:-1]]) - 10 * pooled
        return (gaps**2 * (sizes[:-1] + sizes[1:]) / np.maximum(pooled * (1 - pooled), 0.02)).sum() / 30**2

    expected = [[by_hand(row, member) for member in members.T] for row in values.numpy()]
    np.testing.assert_allclose(_permutations.slice_statistics(values, members), expected, rtol=1e-4, atol=1e-7)
    monkeypatch.setattr(_permutations, "_kernel", lambda: _permutations._running_gaps_portable)
    np.testing.assert_allclose(_permutations.slice_statistics(values, members), expected, rtol=1e-4, atol=1e-7)


def test_equal_laws_give_uniform_p_values_and_no_excess():
    results = [
        compare(*torch.randn(180, 4).split([20, 160]), permutations=99, num_slices=50, seed=seed) for seed in range(100)
    ]
    chances = np.array([found.p_value for found in results])
    assert (chances < 0.05).mean() <= 0.1 and 0.4 < chances.mean() < 0.6
    assert abs(np.mean([found.excess / found.floor for found in results])) < 0.08


def test_the_distance_is_sw2_and_the_ends_are_the_telling_rows():
    x, y = torch.randn(200, 5), torch.randn(300, 5)
    x[:20, 2] += 9
    found = compare(x, y, num_slices=4000, permutations=99)
    assert found.sw2 == pytest.approx(sliced_wasserstein(x, y, num_slices=4000, root=True).item(), rel=0.05)
    assert (found.x_ends < 20).sum() >= 6


@pytest.mark.parametrize("method", ["swb1dg", "otdd"])
def test_labelled_sets_get_a_floor_and_their_odd_class_is_named(method):
    images, labels = open_labelled("digits", max_samples=400).train
    changed = images[1::2].clone()
    changed[labels[1::2] == 4] = 1 - changed[labels[1::2] == 4]
    settings = {"method": method, "num_slices": 150}
    same = compare_labelled(images[::2], labels[::2], images[1::2], labels[1::2], permutations=19, **settings)
    other = compare_labelled(images[::2], labels[::2], changed, labels[1::2], permutations=19, **settings)
    assert same.p_value > 0.05 == other.p_value and abs(same.excess) < 0.3 * same.floor and other.classes[0].label == 4
    expected = dataset_distance(
        images[::2], labels[::2], changed, labels[1::2], generator=torch.Generator().manual_seed(0), **settings
    )
    assert other.distance == pytest.approx(expected.item(), rel=1e-4)


def test_classes_of_other_names_find_each_other():
    images, labels = open_labelled("digits").train
    words = np.array(list("jihgfedcba"))
    found = compare_labelled(
        images[::2], labels[::2], images[1::2], words[labels[1::2]], permutations=9, num_slices=100
    )
    assert found.nearest == dict(enumerate(words)) and found.p_value > 0.1
