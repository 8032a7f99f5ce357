"""SW in a frozen encoder's features."""

import pytest
import torch
from support import on_ranks, trainer
from torch import nn

from sw_lightning import SlicedFeatureLoss, SWGenerator, sliced_wasserstein
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.metrics import SlicedWassersteinDistance


def encoder():
    return nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.Tanh())


def stripes(count):
    return 0.1 * torch.rand(count, 1, 8, 8) + 0.8 * (torch.arange(8) % 2)


def test_a_shift_of_one_feature_costs_its_square_in_the_targets_deviations():
    loss = SlicedFeatureLoss(lambda rows: 3 * rows[:, :1]).fit(torch.randn(8000, 5))
    assert loss(torch.randn(2000, 5) + 2).item() == pytest.approx(4, rel=0.1)


def test_places_show_what_the_pooled_features_hide():
    real = stripes(300)
    loss = SlicedFeatureLoss(lambda pictures: pictures).fit(real)
    grey = real[:100].mean((2, 3), keepdim=True).expand(-1, -1, 8, 8)
    assert loss(grey) > 0.8 > 4 * loss(stripes(100))


def test_the_encoder_is_frozen_unsaved_and_meets_the_target_once():
    network, seen = encoder(), []
    network.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    loss = SlicedFeatureLoss(network).fit(stripes(300)).train()
    loss(made := torch.rand(20, 1, 8, 8, requires_grad=True)).backward()
    assert sum(seen) == 320 and made.grad.abs().sum() > 0
    assert network[0].weight.grad is None and network[1].num_batches_tracked == 0
    assert not list(loss.parameters()) and not [name for name in loss.state_dict() if "weight" in name]


def test_a_sorted_target_is_sampled_evenly_within_the_memory():
    loss = SlicedFeatureLoss(lambda rows: rows, memory=8000).fit(torch.linspace(0, 1, 50_000)[:, None])
    assert sum(bank.nbytes for bank in loss._banks) <= 8000
    assert loss(torch.rand(400, 1)) < 0.05


def test_the_loss_says_when_it_was_not_fitted():
    with pytest.raises(ValueError, match=r"call fit\(real\) first"):
        SlicedFeatureLoss(encoder())(stripes(4))


def value_on_a_rank():
    torch.manual_seed(rank := torch.distributed.get_rank())
    loss = SlicedFeatureLoss(lambda rows: rows).fit(torch.randn(3000, 1) + 2 * rank)
    return loss(torch.randn(700, 1) + 2 * (1 - rank)).item()


def test_ranks_compare_the_global_batch():
    first, second = on_ranks(value_on_a_rank, 2)
    assert first == second < 0.05  # each rank alone is 4 away


def test_a_generator_learns_in_features_and_samples_without_them():
    real, network = stripes(400), encoder()
    module = SWGenerator(picture_shape=(1, 8, 8), features=network, noise_dim=4, seed=0)
    before = (module.sample(50) - real.mean(0)).abs().mean()
    monitor = DistanceMonitor(target=real[:100], features=network)
    fitter = trainer(max_steps=80, callbacks=[ESSFCallback(), monitor])
    fitter.fit(module, CloudsDataModule(target=real, batch_size=32))
    fitter.save_checkpoint("a.ckpt", weights_only=False)
    made = SWGenerator.load_from_checkpoint("a.ckpt").sample(50)
    assert made.shape == (50, 1, 8, 8)
    assert (made.std(3) - real.std(3).mean()).abs().mean() < 0.5 * before


def test_the_metric_measures_the_features():
    x, y = torch.randn(2, 200, 6)
    metric = SlicedWassersteinDistance(features=lambda rows: rows[:, :1].exp())
    metric.update(x, y)
    assert metric.compute().item() ** 2 == pytest.approx(
        sliced_wasserstein(x[:, :1].exp(), y[:, :1].exp()).item(), 1e-4
    )
