import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sw_lightning import GaussianMap, SlicedMap, c2st
from sw_lightning.maps import interpolated
from sw_lightning.stages import Batch, Discrepancy, Problem, column_maps, far_values, gaussian_map
from sw_lightning.stages._quantiles import knots


def ring(count, dim=3):
    rows = torch.randn(count, dim)
    rows[:, :2] = 3 * torch.nn.functional.normalize(rows[:, :2]) + 0.1 * rows[:, :2]
    return rows


@given(st.lists(st.floats(-50, 50, width=32), min_size=2, max_size=8, unique=True), st.integers(0, 3))
def test_the_rising_function_is_numpys_interpolation_and_goes_on_rising(values, span):
    starts = torch.tensor([sorted(values)]).double()
    ends, at = starts.exp2().log1p() + starts, torch.linspace(-90, 90, 61).double()[None]
    found, inside = interpolated(at, *knots(starts, ends, span))[0], (at[0] > starts.min()) & (at[0] < starts.max())
    np.testing.assert_allclose(found[inside], np.interp(at[0, inside], starts[0], ends[0]), atol=1e-9)
    assert (found.diff() >= 0).all()


def test_on_a_line_the_sliced_map_is_the_exact_transport():
    x, z = torch.randn(2, 4000, 1).double()
    grid = torch.linspace(-1.5, 1.5, 20).double()[:, None]
    torch.testing.assert_close(
        SlicedMap(x, z + torch.tanh(3 * z))(grid), grid + torch.tanh(3 * grid), atol=0.15, rtol=0
    )


def test_the_sliced_map_matches_a_ring_and_is_undone_exactly():
    gains = []
    for seed in range(5):
        x, y, new, real = torch.randn(2000, 20) + 100, ring(2000, 20), torch.randn(1000, 20) + 100, ring(1000, 20)
        state, sliced = torch.get_rng_state(), SlicedMap(x, y, most_steps=40, seed=seed)
        assert torch.equal(torch.get_rng_state(), state) and sliced.steps > 0
        gains.append(c2st(GaussianMap(x, y)(new), real).value - c2st(sliced(new), real).value)
    assert np.median(gains) > 0.07
    new[0] = 130
    torch.testing.assert_close(sliced.inverse(sliced(new)), new, atol=2e-3, rtol=0)


def test_weights_count_as_repeated_rows():
    x, y, weights = torch.randn(600, 2), torch.randn(600, 2), torch.randint(3, (600,))
    y[weights == 2] += 3
    for step in (gaussian_map, column_maps):
        weighted = step(Problem.of(Batch(x, y, None, weights.float())))
        repeated = step(Problem.of(Batch(x, y.repeat_interleave(weights, 0))))
        assert (weighted(x) - repeated(x)).abs().mean() < 0.03


def test_the_discrepancy_sees_rows_that_leave_a_thin_surface_as_a_network_does():
    mixing = torch.randn(3, 24)

    def surface(count, thickness):
        return torch.sin(torch.randn(count, 3) @ mixing / 2) + thickness * torch.randn(count, 24)

    discrepancy = Discrepancy(surface(6000, 0.02))
    same, thick = (discrepancy(Batch(surface(1500, thickness), surface(1500, 0.02))) for thickness in (0.02, 0.05))
    assert same < 1.6
    assert thick > 8


def test_validation_rows_do_not_depend_on_the_order_and_keep_copies_together():
    rows = torch.randn(400, 3).repeat(2, 1)
    rows[:200] = 0
    (training, validation), (_, shuffled) = (Batch(one, one).split() for one in (rows, rows[torch.randperm(800)]))
    rare = [set(part.source[:, 0].tolist()) - {0.0} for part in (training, validation, shuffled)]
    assert not rare[0] & rare[1]
    assert len(rare[1] ^ rare[2]) < 0.3 * len(rare[1])
    assert [(part.source[:, 0] == 0).float().mean() for part in (training, validation)] == pytest.approx(
        [0.25] * 2, abs=0.1
    )


@pytest.mark.parametrize(
    "fault",
    [
        lambda rows: rows + torch.tensor([0, 0, 0.5, 0]),
        lambda rows: rows + torch.tensor([0, 0, 0, 0.01]) * torch.randn(len(rows), 1),
        lambda rows: torch.cat([rows[:, :1].roll(1, 0), rows[:, 1:]], 1),
        lambda rows: torch.cat([rows[:, :2], 0.6 * rows[:, 2:3], rows[:, 3:]], 1),
    ],
    ids=["shift", "fractions in counts", "lost dependence", "collapse"],
)
def test_the_discrepancy_sees_what_a_classifier_sees(fault):
    def real():
        return torch.cat([ring(800), torch.poisson(torch.full((800, 1), 30.0))], 1)

    discrepancy = Discrepancy(real())
    same = [discrepancy(Batch(real(), real())) for _ in range(9)]
    assert 0.8 < np.median(same) < 1.5 and max(same) < discrepancy(Batch(fault(real()), real()))


def test_only_lone_far_values_are_called_so():
    rows = torch.randn(1000, 4)
    rows[:3, 0], rows[:100, 1], rows[:, 2] = torch.tensor([50, 1e3, -1e6]), 50, 0
    rows[0, 2] = 1
    assert far_values(rows).nonzero().tolist() == [[0, 0], [1, 0], [2, 0]]
