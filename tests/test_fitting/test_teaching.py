"""The parts of flow matching, each against something independent."""

import pytest
import torch
from support import trainer

from sw_lightning import ResidualTranslator
from sw_lightning._common.random import Draws
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.fitting._smoothing import Smoothing
from sw_lightning.fitting._teaching import path
from sw_lightning.maps import FlowNetwork
from sw_lightning.stages import unlike_planes


def test_smoothed_rows_are_new_and_keep_the_moments_and_the_clusters():
    rows = torch.randn(2000, 3) @ torch.tensor([[1.0, 0.5, 0], [0, 1, 0], [0, 0, 0]])
    rows[:500, 0] += 20
    drawn = Smoothing(rows)(rows.repeat(10, 1), 0.4, Draws(None, rows.dtype, rows.device))
    assert torch.isin(drawn[:, 1], rows[:, 1]).float().mean() < 0.01
    assert not drawn[:, 2].any()
    torch.testing.assert_close(drawn.T.cov(), rows.T.cov(), rtol=0.03, atol=0.1)
    assert (drawn[:, 0] > 10).float().mean() == pytest.approx(0.25, abs=0.005)


def test_a_paths_velocity_is_its_derivative():
    ends, times = torch.randn(3, 5, 2).double(), torch.rand(5, 1).double()
    difference = (path(*ends, times + 1e-6)[0] - path(*ends, times - 1e-6)[0]) / 2e-6
    torch.testing.assert_close(path(*ends, times)[1], difference)


@pytest.mark.parametrize("order", [1, 2])
def test_the_solver_has_its_order(order):
    network, rows = FlowNetwork([2, 8, 8, 2]).double(), torch.ones(1, 2).double()
    network.last.bias.data[2:] = 0.5  # the velocity is then half the position
    coarse, fine = (1 + network(rows, passes, order)[0, 0].item() - 1.6487212707 for passes in (16, 32))
    assert coarse / fine == pytest.approx(2**order, rel=0.15)


def test_a_second_fit_does_not_teach_over_the_first():
    x, y = torch.randn(2, 200, 2)
    module = ResidualTranslator(2, [8], preset="chain")
    trainer(max_steps=2).fit(module, CloudsDataModule(x, y.square()))
    taught = module.learner.kept.last.weight.clone()
    trainer(max_steps=2).fit(module, CloudsDataModule(x, y.square() + 1))
    assert taught.any()
    assert torch.equal(module.learner.kept.last.weight, taught)


def test_the_picture_finds_a_ring_that_principal_components_hide():
    x, y = torch.randn(2, 3000, 8)
    y[:, 5:7] = 2**0.5 * torch.nn.functional.normalize(y[:, 5:7])
    mixing = torch.linalg.qr(torch.randn(8, 8)).Q * torch.linspace(3, 1, 8)[:, None]
    radii = ((y @ mixing) @ unlike_planes(x @ mixing, y @ mixing)[0]).norm(dim=1)
    assert radii.std() < 0.2 * radii.mean()
