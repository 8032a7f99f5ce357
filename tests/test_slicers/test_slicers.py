"""What sets each slicer apart."""

import math

import pytest
import torch
from scipy.special import ive
from support import clouds, unit_directions

from sw_lightning import SlicedWassersteinLoss, Slicer, sliced_wasserstein
from sw_lightning.slicers import (
    PhiWeightedSlicer,
    SubspaceSlicer,
    make_slicer,
    register_slicer,
    sample_power_spherical,
    sample_von_mises_fisher,
    span_basis,
)


def slices_of(name, x, y, num_slices=50, **options):
    loss = SlicedWassersteinLoss(make_slicer(name, **options), num_slices=num_slices, seed=0)
    loss(x, y)
    return loss.record


def planted(d=10, stretched=1):
    x = torch.randn(400, d, dtype=torch.float64)
    return x, x * torch.tensor([4.0] * stretched + [1.0] * (d - stretched))


def hand_costs(x, y, directions):
    return ((x @ directions.T).sort(0).values - (y @ directions.T).sort(0).values).square().mean(0)


def test_maxsw_finds_a_planted_direction():
    assert slices_of("maxsw", *planted()).directions[0, 0].abs() > 0.99


def test_maxksw_finds_an_orthonormal_frame_of_a_planted_plane():
    frame = slices_of("maxksw", *planted(stretched=2), frame_size=2, steps=20).directions
    torch.testing.assert_close(frame @ frame.T, torch.eye(2).double())
    assert frame[:, :2].norm(dim=1).min() > 0.98


@pytest.mark.parametrize("name", ["maxsw", "imsw"])
def test_the_sum_convention_takes_the_published_step(name):
    x, y = clouds()
    count = 1 if name == "maxsw" else 3
    start = slices_of("sw", x, y, count).directions.clone().requires_grad_()
    (gradient,) = torch.autograd.grad((len(x) * hand_costs(x, y, start).mean()).sqrt(), start)
    found = slices_of(name, x, y, 2 * count, steps=2, convention="sum").directions[-count:]
    torch.testing.assert_close(found, torch.nn.functional.normalize(start + 0.1 * gradient))


@pytest.mark.parametrize("name", ["maxsw", "maxksw", "dsw", "imsw", "vimsw", "ebsw"])
def test_defaults_are_blind_to_size_and_scale(name):
    x, y = clouds()
    large, plain = slices_of(name, 1e3 * x.repeat(5, 1), 1e3 * y.repeat(5, 1)), slices_of(name, x, y)
    torch.testing.assert_close([large.directions, large.slice_weights], [plain.directions, plain.slice_weights])


@pytest.mark.parametrize("law", ["power", "vmf"])
def test_parametric_dsw_gathers_round_a_planted_direction(law):
    directions = slices_of("dsw", *planted(), law=law).directions
    assert 0.75 < directions[:, 0].abs().mean() < 0.98


def test_original_dsw_learns_across_training_calls_only():
    x, y = planted()
    loss = SlicedWassersteinLoss(make_slicer("dsw", form="original", step_size=3e-3), num_slices=30)
    values = [loss(x, y).item() for _ in range(20)]
    assert values[-1] > 3 * values[0] and not list(loss.parameters())
    layer = loss.slicer.get_extra_state().clone()
    loss.eval()(x, y)
    assert torch.equal(layer, loss.slicer.get_extra_state())


@pytest.mark.parametrize("d", [2, 3, 50])
@pytest.mark.parametrize("kappa", [1.0, 50.0])
def test_the_samplers_have_the_right_mean(d, kappa):
    location = unit_directions(1, d)
    means = {
        sample_power_spherical: kappa / (kappa + d - 1),
        sample_von_mises_fisher: ive(d / 2, kappa) / ive(d / 2 - 1, kappa),
    }
    for sampler, mean in means.items():
        draws = sampler(location.expand(40_000, -1), kappa)
        torch.testing.assert_close(draws.norm(dim=1), torch.ones(40_000).double())
        torch.testing.assert_close(draws.mean(0), mean * location[0], atol=0.012, rtol=0)


def chain_cosines(name, **options):
    states = slices_of(name, *planted(), num_slices=1000, **options).directions.view(5, 200, 10)
    return states, (states[1:] * states[:-1]).sum(2)


def test_omsw_is_orthogonal_to_the_previous_state_only():
    states, cosines = chain_cosines("omsw")
    assert cosines.abs().max() < 1e-12 and (states[2] * states[0]).sum(1).abs().mean() > 0.1


def test_rmsw_walks_by_von_mises_fisher_steps():
    assert chain_cosines("rmsw", kappa=20)[1].mean().item() == pytest.approx(ive(5, 20) / ive(4, 20), abs=0.02)


def test_imsw_climbs_and_vimsw_climbs_with_noise():
    exact, noisy = (chain_cosines(name)[0][:, :, 0].abs().mean(1) for name in ("imsw", "vimsw"))
    assert (exact.diff() > 0).all() and noisy[0] + 0.2 < noisy[-1] < exact[-1]


def test_burn_in_and_thinning_keep_the_stated_states():
    x, y = clouds()
    states = slices_of("imsw", x, y, 10).directions.view(5, 2, 5)
    torch.testing.assert_close(slices_of("imsw", x, y, 4, burn_in=1, thinning=2).directions.view(2, 2, 5), states[1::2])


@pytest.mark.parametrize("name", ["ebsw", "ebrpsw"])
@pytest.mark.parametrize("detach", [False, True])
def test_energy_weights_are_the_published_softmax(name, detach):
    x, y = clouds(8, 8)
    x, directions = x.requires_grad_(), unit_directions(6, 5)
    costs = hand_costs(x, y, directions)
    expected = (8 * (costs.detach() if detach else costs)).softmax(0) @ costs
    slicer = make_slicer(name, convention="sum", detach_weights=detach)
    value = sliced_wasserstein(x, y, slicer=slicer, directions=directions)
    torch.testing.assert_close((value, torch.autograd.grad(value, x)), (expected, torch.autograd.grad(expected, x)))


@pytest.mark.parametrize("name", ["rpsw", "ebrpsw"])
def test_random_paths_point_from_cloud_to_cloud(name):
    x = 0.001 * torch.randn(20, 10)
    directions = slices_of(name, x + torch.eye(10)[0], x, 4000, kappa=30).directions
    assert directions[:, 0].mean().item() == pytest.approx(30 / 39, abs=0.01)


def test_kappa_follows_the_authors_schedule():
    x = torch.zeros(1, 10)
    loss = SlicedWassersteinLoss(make_slicer("rpsw", kappa=100, kappa_end=1, kappa_steps=11), num_slices=20_000)
    for step in range(3):
        loss(x + torch.eye(10)[0], x)
        kappa = 1 + 99 * (1 - step / 10) ** 10
        assert loss.record.directions[:, 0].mean().item() == pytest.approx(kappa / (kappa + 9), abs=0.01)


def test_subspace_and_its_phi_weighting_equal_sw_in_the_subspace():
    x, y = clouds(d=3)
    basis = torch.linalg.qr(torch.randn(40, 3, dtype=torch.float64)).Q
    by_phi = PhiWeightedSlicer(lambda directions, *_: (directions @ basis).norm(dim=1), lambda phi: phi**-2)
    for slicer in (SubspaceSlicer(basis), SubspaceSlicer(), by_phi):
        loss = SlicedWassersteinLoss(slicer)
        value = loss(x @ basis.T + 5, y @ basis.T + 5)
        inside = loss.record.directions @ basis
        torch.testing.assert_close(value, hand_costs(x, y, torch.nn.functional.normalize(inside)).mean())


def test_the_span_keeps_faint_directions_and_drops_rounding():
    x, y = (cloud * torch.tensor([1, 1, 1e-3]) for cloud in clouds(d=3, dtype=torch.float32))
    basis = torch.linalg.qr(torch.randn(200, 3)).Q
    assert span_basis(x @ basis.T + 1, y @ basis.T + 1).shape == (200, 3)


@pytest.mark.parametrize(("d", "gain"), [(2, 20), (3, 20), (6, 1.5)])
def test_qmc_is_unbiased_with_less_variance(d, gain):
    x, y = clouds(d=d)
    random, even = (
        torch.stack([sliced_wasserstein(x, y, slicer=s, num_slices=64) for _ in range(300)]) for s in ("sw", "qmc")
    )
    assert gain * even.var() < random.var()
    assert (even.mean() - random.mean()).abs() < 5 * random.std() / math.sqrt(300)


def test_registering_and_options(monkeypatch):
    from sw_lightning.slicers import _registry

    class FirstAxis(Slicer):
        def directions(self, clouds, num_slices):
            return torch.eye(1, clouds.dim)

    monkeypatch.setattr(_registry, "_registered", dict(_registry._registered))
    register_slicer("Axis", FirstAxis)
    assert sliced_wasserstein(torch.zeros(1, 2), torch.tensor([[2.0, 7]]), slicer="axis") == 4
    with pytest.raises(ValueError, match="built-in"):
        register_slicer("sw", FirstAxis)
    with pytest.raises(ValueError, match="no option 'kapa'.*kappa"):
        make_slicer("rpsw", kapa=3)
