import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sw_lightning import GaussianMap, SlicedMap, c2st
from sw_lightning.stages import Batch, ColumnStage, Discrepancy, GaussianStage, SpreadStage, far_values
from sw_lightning.stages._columns import interpolated, knots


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
    assert np.median(gains) > 0.1
    new[0] = 130
    torch.testing.assert_close(sliced.inverse(sliced(new)), new, atol=2e-3, rtol=0)


def test_weights_count_as_repeated_rows():
    x, y, weights = torch.randn(600, 2), torch.randn(600, 2), torch.randint(3, (600,))
    y[weights == 2] += 3
    for kind in (GaussianStage, ColumnStage):
        (weighted := kind()).fit(Batch(x, y, None, weights.float()), None)
        (repeated := kind()).fit(Batch(x, y.repeat_interleave(weights, 0)), None)
        assert (weighted(x) - repeated(x)).abs().mean() < 0.03


def test_the_spread_of_new_rows_is_mended():
    target, scales = torch.randn(4000, 100), torch.arange(1, 101) ** -0.5
    wide = Batch(1.2 * torch.randn(4000, 100) * scales, target * scales)
    stage = SpreadStage()
    stage.fit(*wide.split())
    assert stage(wide.source).norm(dim=1).mean().item() == pytest.approx(
        wide.target.norm(dim=1).mean().item(), rel=0.02
    )
    torch.testing.assert_close(stage.inverse(stage(wide.source)), wide.source, atol=1e-4, rtol=0)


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
    assert 0.8 < np.median(same) < 1.2 and max(same) < discrepancy(Batch(fault(real()), real()))


def test_only_lone_far_values_are_called_so():
    rows = torch.randn(1000, 4)
    rows[:3, 0], rows[:100, 1], rows[:, 2] = torch.tensor([50, 1e3, -1e6]), 50, 0
    rows[0, 2] = 1
    assert far_values(rows).nonzero().tolist() == [[0, 0], [1, 0], [2, 0]]
