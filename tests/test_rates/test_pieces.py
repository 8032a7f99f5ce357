"""Rules, schedules, the guard and the controller, each without a module."""

import copy

import pytest
import torch
from support import unit_directions

from sw_lightning.loss import LossRecord
from sw_lightning.rates import (
    ConstantRate,
    CurvatureRate,
    DivergenceError,
    DivergenceGuard,
    HalveOnStall,
    Observation,
    PolyakRate,
    RateController,
    ReheatOnStall,
    WarmUpDecay,
    network_curvature,
    slice_curvature,
)


def test_curvatures_match_their_closed_forms():
    assert slice_curvature(unit_directions(50, 512), None) == pytest.approx((50 + 511) / (50 * 512), rel=0.02)
    layer, inputs = torch.nn.Linear(3, 2, bias=False), torch.randn(100, 3) * torch.tensor([5.0, 1, 1])
    before = layer.weight.clone()
    expected = torch.linalg.eigvalsh(inputs.T @ inputs / 100)[-1].item()
    assert network_curvature(lambda: layer(inputs), [layer.weight]) == pytest.approx(expected, rel=0.01)
    assert torch.equal(before, layer.weight)


def test_the_curvature_rate_is_the_best_step_for_free_particles():
    record = LossRecord(*torch.zeros(2, 10, 4), torch.eye(4), None, 2, False, torch.ones(()))
    assert CurvatureRate(0.5, 1 / 10).propose(Observation(0, record=record)) == pytest.approx(10 * 4 / 2)
    blind, aimed = (
        CurvatureRate(network_curvature=1).propose(Observation(0, record=record._replace(adaptive=one)))
        for one in (False, True)
    )
    assert (blind, aimed) == pytest.approx((6, 3))


def test_polyaks_step_lands_on_the_minimum_of_a_parabola_unless_capped():
    seen = Observation(0, loss=3 * 2**2, descent=(6 * 2) ** 2)
    assert 2 - PolyakRate(ConstantRate(9)).propose(seen) * 6 * 2 == pytest.approx(0)
    assert PolyakRate(ConstantRate(0.01)).propose(seen) == 0.01


def test_warm_up_and_decay():
    assert [WarmUpDecay().share(Observation(step, 1000)) for step in (0, 49, 500, 750, 1000)] == [0.02, 1, 1, 0.5, 0]
    assert WarmUpDecay().share(Observation(10**6)) == 1


def test_a_stall_halves_the_rate_until_it_has_converged():
    schedule, shares = HalveOnStall(), []
    while not schedule.state.converged:
        shares.append(schedule.share(Observation(0)))
        schedule.review(Observation(0), level=1.0, start=9.0, rounding=1e-14)
    assert sorted(set(shares)) == [2.0**-power for power in range(6, -1, -1)]


def test_a_flow_that_could_match_is_reheated_and_is_stuck_until_it_gets_further():
    schedule = ReheatOnStall()
    for _ in range(7):
        schedule.review(Observation(200, 5000), level=1.0, start=100.0, rounding=1e-14)
    assert schedule.stuck and schedule.share(Observation(200, 5000, loss=1.0)) > 2
    assert schedule.share(Observation(200, 5000, loss=50.0)) == pytest.approx(1.3)
    for level in (3.0, 1e-3):
        schedule.review(Observation(200, 5000), level, start=100.0, rounding=1e-14)
    assert not schedule.stuck


def test_the_guard_goes_back_only_to_weights_whose_loss_it_saw():
    guard, weights = DivergenceGuard(), {"w": torch.zeros(1)}
    guard.start(1.0, 0.1, weights)
    for _ in range(25):
        guard.record(torch.tensor(0.5), lambda: weights)
        weights["w"] += 1
    weights["w"] += 1e9  # the window's last update blows up, unseen
    assert guard.check(weights, 25)
    assert not guard.check(weights, 25, final=torch.tensor(1e12))
    assert weights["w"] == 24 and guard.state.rate_share == 0.5
    strict = DivergenceGuard("stop")
    strict.start(1.0, 0.1, weights)
    with pytest.raises(DivergenceError, match="no longer finite"):
        strict.check(weights, 3, final=torch.tensor(torch.nan))


@pytest.mark.parametrize(
    ("rule", "unit_rate", "moves"),
    [
        (None, None, [0.1 * 3, 0.2 * 3]),
        (ConstantRate(5), None, [15, 15]),
        (ConstantRate(5, is_effective=True), 0.1, [5, 10]),
    ],
)
def test_the_controller_applies_its_rate_and_then_lets_go(rule, unit_rate, moves):
    weights = [torch.zeros((), requires_grad=True) for _ in "ab"]
    optimizer = torch.optim.SGD([{"params": weights[:1]}, {"params": weights[1:], "lr": 0.2}], 0.1)
    controller = RateController(rule, WarmUpDecay(warm_up=2))
    controller.multiplier = 3
    controller.attach(optimizer, lambda: Observation(0), unit_rate)
    sum(weights).backward()
    optimizer.step()
    assert [-2 * weight.item() for weight in weights] == pytest.approx(moves)
    assert copy.deepcopy(controller).state == controller.state
    controller.detach()
    before = weights[0].item()
    optimizer.step()
    assert before - weights[0].item() == pytest.approx(optimizer.param_groups[0]["lr"])


def test_state_waits_for_the_piece_that_it_belongs_to():
    first = RateController(CurvatureRate(network_curvature=7.0))
    second = RateController()
    second.load_state_dict(first.state_dict())
    second.use(CurvatureRate(), None)
    assert second.rule.state.network_curvature == 7
