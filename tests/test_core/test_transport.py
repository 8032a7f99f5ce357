import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import clouds, pot_w2

from sw_lightning.transport import exact_wasserstein, wasserstein_1d
from sw_lightning.transport._cpu import _sort

BACKENDS = pytest.mark.parametrize("backend", ["auto", "portable"])
values = st.floats(-100, 100, width=32) | st.integers(-3, 3).map(float)
measures = st.lists(st.tuples(values, st.floats(0.125, 8)), min_size=1, max_size=30).map(
    lambda atoms: torch.tensor(atoms, dtype=torch.float64).T.contiguous()
)
orders = st.sampled_from([1, 1.5, 2, 3])


def distance(a, b, p, backend):
    return wasserstein_1d(a[0], b[0], p=p, a_weights=a[1], b_weights=b[1], backend=backend).item()


def close(value):
    return pytest.approx(value, rel=1e-8, abs=1e-7)


@BACKENDS
@given(a=measures, b=measures, p=orders)
def test_agrees_with_pot_and_is_symmetric(backend, a, b, p):
    expected = ot.wasserstein_1d(a[0], b[0], a[1] / a[1].sum(), b[1] / b[1].sum(), p=p).item()
    assert distance(a, b, p, backend) == close(expected)
    assert distance(b, a, p, backend) == close(expected)


@BACKENDS
@given(a=measures, b=measures, c=measures, p=orders)
def test_triangle_inequality(backend, a, b, c, p):
    direct, first, second = (distance(*pair, p, backend) ** (1 / p) for pair in ((a, c), (a, b), (b, c)))
    assert direct <= first + second + 1e-2  # a cube root magnifies the weights' rounding


@BACKENDS
@given(a=measures, b=measures, p=orders, shift=values, share=st.floats(0, 1), random=st.randoms())
def test_invariant_to_order_translation_and_splitting(backend, a, b, p, shift, share, random):
    expected = close(distance(a, b, p, backend))
    assert distance(a[:, random.sample(range(a.shape[1]), a.shape[1])], b, p, backend) == expected
    move = torch.tensor([[shift], [0]], dtype=torch.float64)
    assert distance(a + move, b + move, p, backend) == expected
    split = torch.cat([a, a[:, :1]], dim=1)
    split[1, 0], split[1, -1] = share * a[1, 0], (1 - share) * a[1, 0]
    assert distance(split, b, p, backend) == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [1, 2, 17, 256, 257, 1000, 8192, 16_384, 16_385, 70_000])
def test_the_sort_agrees_with_numpy(dtype, count):
    rows = np.random.default_rng(count).standard_normal((8, count)).astype(dtype)
    rows[1], rows[2], rows[3], rows[4] = rows[1].round(1), 7, rows[3] * 1e-3 + 1e3, np.sort(rows[4])[::-1]
    rows[5, 0], rows[6, -1], rows[7] = 1e30, -np.inf, rows[7] * 1e-40
    assert np.array_equal(_sort(rows, with_order=True), rows.argsort(kind="stable"))
    expected = np.sort(rows)
    _sort(rows, with_order=False)
    assert np.array_equal(rows, expected)


@BACKENDS
@pytest.mark.parametrize("sizes", [(300, 300), (300, 7)])
@pytest.mark.parametrize("side", [0, 1])
def test_nan_reaches_its_own_row_only(backend, sizes, side):
    rows = [torch.randn(2, size) for size in sizes]
    rows[side][0, 3] = torch.nan
    assert wasserstein_1d(rows[0].requires_grad_(), rows[1], backend=backend).isnan().tolist() == [True, False]


def test_inputs_are_left_alone():
    a, b = torch.randn(2, 3, 50)
    before = a.clone(), b.clone()
    wasserstein_1d(a, b)
    assert torch.equal(a, before[0]) and torch.equal(b, before[1])


def test_exact_w2_takes_float32_weights_and_integer_points():
    x, y = torch.randint(9, (30, 3)), torch.randint(9, (21, 3))
    a, b = torch.rand(30), torch.full((21,), 1 / 21)
    assert exact_wasserstein(x, y, x_weights=a, y_weights=b).item() == pytest.approx(pot_w2(x, y, a, b), rel=1e-5)


def test_exact_w2_resolves_small_distances_far_from_the_origin():
    x = clouds()[0] + 1000
    assert exact_wasserstein(x, x.flip(0) + 1e-9).item() == pytest.approx(1e-9 * 5**0.5, rel=1e-3)


def test_exact_w2_refuses_what_it_cannot_answer():
    with pytest.raises(RuntimeError, match="did not converge"):
        exact_wasserstein(*clouds(200, 200), max_iterations=10)
    with pytest.raises(ValueError, match="NaN"):
        exact_wasserstein(torch.full((3, 2), torch.nan), torch.zeros(3, 2))
    with pytest.raises(ValueError, match="limit of 100,000,000.*sliced_wasserstein"):
        exact_wasserstein(torch.zeros(10**6, 1), torch.zeros(10**6, 1))
