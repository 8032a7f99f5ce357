import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import clouds, pot_w2

from sw_lightning.transport import GaussianMap, exact_wasserstein, sorted_rows, wasserstein_1d, wasserstein_bound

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
@pytest.mark.parametrize("count", [1, 2, 17, 60, 70, 90, 110, 140, 256, 257, 1000, 3100, 8400, 32_769, 150_000])
def test_the_sort_agrees_with_numpy(dtype, count):
    rows = np.random.default_rng(count).standard_normal((13, count)).astype(dtype)
    rows[1], rows[2], rows[3], rows[4] = rows[1].round(1), 7, rows[3] * 1e-3 + 1e3, np.sort(rows[4])[::-1]
    rows[5, 0], rows[6, -1], rows[7] = 1e30, -np.inf, rows[7] * 1e-40
    rows[8], rows[9], rows[10, count // 2 :] = rows[8].round() + 1e-5 * rows[0], rows[9] * np.exp(12 * rows[0]), 0
    rows[11], rows[12, :-1] = np.sort(rows[11]), np.sort(rows[12, :-1])
    given = torch.tensor(rows, requires_grad=True)
    sorted_rows(given).backward(torch.arange(count).expand(13, -1))
    assert np.array_equal(given.grad.argsort(), rows.argsort(kind="stable"))
    assert np.array_equal(sorted_rows(given.detach()), np.sort(rows))


@BACKENDS
@pytest.mark.parametrize("sizes", [(300, 300), (300, 7), (40_000, 40_000)])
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


@pytest.mark.parametrize("weighted", [False, True])
def test_the_bound_holds_and_is_tight_where_clouds_nearly_coincide(weighted):
    x, y = clouds(300, 210 if weighted else 300, 3)
    a = torch.rand(300).double() if weighted else None
    exact = pot_w2(x, y, a)
    assert exact <= wasserstein_bound(x, y, x_weights=a, block=40) < 1.25 * exact
    assert wasserstein_bound(x, y, x_weights=a) == pytest.approx(exact)
    near = x.flip(0) + 1e-4 * torch.randn_like(x)
    assert wasserstein_bound(x, near, block=40) == pytest.approx(pot_w2(x, near), rel=1e-6)


def test_the_gaussian_map_is_pots_closed_form():
    x, y = (torch.randn(20_000, 4).double() @ torch.randn(4, 4).double().add(3 * torch.eye(4)) + i for i in (1, 5))
    matrix, shift = ot.gaussian.empirical_bures_wasserstein_mapping(x, y)
    assert (GaussianMap(x, y)(x) - x @ matrix - shift).std() < 0.02 * y.std()


@pytest.mark.parametrize("dim", [40, 1100])
def test_the_gaussian_map_takes_few_rows_constant_columns_and_any_units(dim):
    scales = torch.logspace(-3, 4, dim)
    source, new, target = (
        torch.randn(30, dim) * scales * size + shift * scales for size, shift in ((1, 0), (1, 0), (2, 5))
    )
    source[:, 0], target[:, 1], source[:, 2], new[:, 2], target[:, 2] = 0, 7, 3, 3, 4
    moved = GaussianMap(source, target)(new)
    assert (moved[:, 1] == 7).all() and (moved[:, 2] == 4).all()
    assert (moved / scales).std(0).max() < 25
    assert abs(((moved / scales)[:, 3:].mean(0) - 5).mean()) < 0.3


@pytest.mark.parametrize(("rows", "dim", "scale"), [(200, 100, 1), (200, 100, 7), (800, 256, 1)])
def test_the_gaussian_map_does_not_fit_the_noise_of_few_rows(rows, dim, scale):
    mixing = torch.linalg.qr(torch.randn(dim, dim)).Q * torch.cat([torch.full((8,), 4.0), torch.ones(dim - 8)])[:, None]
    source, target, new = torch.randn(3, rows, dim) @ mixing
    moved = GaussianMap(source, scale * target)(new) / scale
    matrix, _ = ot.gaussian.empirical_bures_wasserstein_mapping(source.double(), target.double())
    # The true map only scales, so any other movement is error.
    assert (moved - new).std(0).mean() < 0.3 * (new @ matrix.float() - new).std(0).mean()
