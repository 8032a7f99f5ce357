import numpy as np
import ot
import pytest
import torch
from support import clouds, on_ranks, pot_w2, shard

from sw_lightning import c2st, dataset_distance
from sw_lightning.metrics import BuresDistance, DatasetDistance, SlicedWassersteinDistance, WassersteinDistance


def test_each_metric_matches_pot_over_several_batches():
    x, y = clouds(60, 45)
    moments = [x.mean(0), y.mean(0), x.T.cov(), y.T.cov()]
    expected = {
        WassersteinDistance(): pytest.approx(pot_w2(x, y)),
        BuresDistance(): pytest.approx(ot.gaussian.bures_wasserstein_distance(*moments).item()),
        SlicedWassersteinDistance(5000): pytest.approx(
            ot.sliced_wasserstein_distance(x, y, None, None, 5000, seed=0).item(), rel=0.03
        ),
    }
    for metric, value in expected.items():
        for _ in range(2):
            for parts in zip(x.chunk(3), y.chunk(3), strict=True):
                metric.update(*parts)
            assert metric.compute().item() == value
            metric.reset()


def test_slices_are_fixed_and_a_capped_cloud_is_at_zero_from_itself():
    x, y = clouds(300, 300)
    assert SlicedWassersteinDistance()(x, y) == SlicedWassersteinDistance()(x, y)
    assert WassersteinDistance(max_samples=50)(x, x.flip(0)) == 0
    with pytest.raises(ValueError, match="limit.*SlicedWassersteinDistance"):
        WassersteinDistance(max_samples=10**6)


def test_the_data_set_metric_joins_labels_across_batches():
    x, y = clouds(30, 30)
    labels, metric = np.repeat(["cat", "dog", "eel"], 10), DatasetDistance()
    for rows in (slice(0, 15), slice(15, 30)):
        metric.update(x[rows], labels[rows], y[rows], labels[rows])
    expected = dataset_distance(x, labels, y, labels, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(metric.compute(), expected)


def all_metrics():
    x, y = map(shard, clouds(60, 40))
    labels = [shard(torch.arange(count) % 3) for count in (60, 40)]
    metrics = [WassersteinDistance(30), SlicedWassersteinDistance(), BuresDistance(), DatasetDistance()]
    if len(x):
        for metric in metrics[:-1]:
            metric.update(x, y)
        metrics[-1].update(x, labels[0], y, labels[1])
    return [metric.compute() for metric in metrics]


def test_three_ranks_of_which_one_saw_nothing_equal_one_process():
    torch.testing.assert_close(on_ranks(all_metrics, 3), [all_metrics()] * 3)


def test_the_strongest_classifier_is_near_bayes_where_trees_are_not():
    x, y = torch.randn(2, 3000, 40)
    y += 0.25  # along no column and, once the clouds are whitened together, along no leading component
    mixing = torch.randn(40, 40) * torch.logspace(0, -1, 40)
    bayes = torch.distributions.Normal(0, 1).cdf(torch.tensor(0.25 * 40**0.5 / 2)).item()
    strongest, trees = (c2st(x @ mixing, y @ mixing, features=kind) for kind in ("strongest", "columns"))
    assert strongest.rows == 3000
    assert strongest.value == pytest.approx(bayes, abs=0.04)
    assert trees.value < strongest.value - 0.03


def test_choosing_among_classifiers_leaves_equal_clouds_at_one_half():
    values = torch.tensor([c2st(*torch.randn(2, 60, 3), seed=seed).value for seed in range(30)])
    assert values.mean() == pytest.approx(0.5, abs=0.03)
