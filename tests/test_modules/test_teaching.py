"""The parts of flow matching, each against something independent."""

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from support import trainer

from sw_lightning import ResidualTranslator
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.modules._networks import FlowNetwork
from sw_lightning.modules._pairing import partners
from sw_lightning.stages import refreshed, unlike_planes

CPU = torch.device("cpu")


def test_one_block_is_paired_exactly_and_later_rounds_approach_that():
    x, y = torch.randn(2, 400, 3)
    best = torch.from_numpy(linear_sum_assignment(torch.cdist(x, y).square())[1])
    assert torch.equal(partners(x, y, 400, 1, CPU), best)
    found = [partners(x, y, 50, rounds, CPU) for rounds in (1, 5)]
    assert all(one.sort().values.tolist() == list(range(400)) for one in found)
    least, once, again = ((x - y[one]).square().mean() for one in (best, *found))
    assert least <= again < (least + once) / 2


def test_refreshed_rows_are_new_and_keep_the_moments_and_the_clusters():
    rows = torch.randn(2000, 3) @ torch.tensor([[1.0, 0.5, 0], [0, 1, 0], [0, 0, 0]])
    rows[:500, 0] += 20
    drawn = refreshed(rows, 20_000, 0.75)
    assert not torch.isin(drawn[:, 1], rows[:, 1]).float().mean() > 0.01 and not drawn[:, 2].any()
    torch.testing.assert_close(drawn.T.cov(), rows.T.cov(), rtol=0.03, atol=0.1)
    assert (drawn[:, 0] > 10).float().mean() == pytest.approx(0.25, abs=0.005)


def test_the_network_integrates_its_velocity():
    network, rows = FlowNetwork([2, 8, 8, 2]), torch.randn(5, 2)
    with torch.no_grad():
        network.last.bias[2:] = 0.5  # the velocity is then half the position
        torch.testing.assert_close(rows + network(rows), rows * (1 + 0.5 / 4) ** 4)
        torch.testing.assert_close(network.followed(rows), rows * torch.tensor(0.5).exp(), rtol=1e-3, atol=0)


def test_a_second_fit_does_not_teach_over_the_first():
    x, y = torch.randn(2, 200, 2)
    module = ResidualTranslator(2, [8], preset="chain")
    trainer(max_steps=2).fit(module, CloudsDataModule(x, y.square()))
    taught = module.teacher.network.last.weight.clone()
    trainer(max_steps=2).fit(module, CloudsDataModule(x, y.square()))
    assert taught.any() and torch.equal(module.teacher.network.last.weight, taught)


def test_the_picture_finds_a_ring_that_principal_components_hide():
    x, y = torch.randn(2, 3000, 8)
    y[:, 5:7] = 2**0.5 * torch.nn.functional.normalize(y[:, 5:7])
    mixing = torch.linalg.qr(torch.randn(8, 8)).Q * torch.linspace(3, 1, 8)[:, None]
    radii = ((y @ mixing) @ unlike_planes(x @ mixing, y @ mixing)[0]).norm(dim=1)
    assert radii.std() < 0.2 * radii.mean()
