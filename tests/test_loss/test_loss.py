import ot
import pytest
import torch
from support import clouds, unit_directions

from sw_lightning import SlicedWassersteinLoss, sliced_wasserstein
from sw_lightning.transport import _slices

BACKENDS = pytest.mark.parametrize("backend", ["auto", "portable"])


def with_gradients(function, x, y):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    value = function(x, y)
    return value, *torch.autograd.grad(value, (x, y))


@BACKENDS
@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("m", [40, 23])
@pytest.mark.parametrize("weighted", ["", "x", "xy"])
def test_values_and_gradients_match_pot(backend, p, m, weighted):
    x, y = clouds(40, m)
    directions = unit_directions(10, 5)
    a, b = (torch.rand(len(c)).double() if name in weighted else None for name, c in zip("xy", (x, y), strict=True))
    settings = {"directions": directions, "p": p, "root": True, "x_weights": a, "y_weights": b, "backend": backend}
    ours = with_gradients(lambda x, y: sliced_wasserstein(x, y, **settings), x, y)
    a, b = (None if w is None else w / w.sum() for w in (a, b))
    pot = with_gradients(lambda x, y: ot.sliced_wasserstein_distance(x, y, a, b, p=p, projections=directions.T), x, y)
    torch.testing.assert_close(ours, pot, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("n", "m", "d", "slices"),
    [(2048, 2048, 160, 20), (2048, 2048, 160, 1100), (20_000, 20_000, 3, 40), (9000, 7000, 3, 70)],
)
def test_large_float32_problems_match_the_portable_path(n, m, d, slices):
    x, y = clouds(n, m, d, torch.float32)
    directions = (unit_directions(slices, d, torch.float32) * 64).round() / 64
    x, y = (x * 256).round() / 256, (y * 256).round() / 256  # so that both paths project exactly, and tie alike
    tuned, portable = (
        with_gradients(lambda x, y, way=way: n * sliced_wasserstein(x, y, directions=directions, backend=way), x, y)
        for way in ("auto", "portable")
    )
    torch.testing.assert_close(tuned, portable, rtol=1e-4, atol=1e-5)


@BACKENDS
@pytest.mark.parametrize("slicer", ["sw", "ebsw"])
def test_chunks_of_slices_change_nothing(monkeypatch, backend, slicer):
    def loss(x, y):
        return SlicedWassersteinLoss(slicer, seed=1, backend=backend)(x, y)

    whole = with_gradients(loss, *clouds(40, 31))
    monkeypatch.setattr(_slices, "slices_per_chunk", lambda *_: 1)
    torch.testing.assert_close(with_gradients(loss, *clouds(40, 31)), whole)


@BACKENDS
@pytest.mark.parametrize("p", [1, 1.5, 2, 3])
def test_the_root_of_a_shift_and_of_equal_clouds(backend, p):
    x = torch.randn(20, 1, dtype=torch.float64)
    assert sliced_wasserstein(x, x + 3, p=p, root=True, backend=backend).item() == pytest.approx(3)
    for result in with_gradients(lambda x, y: sliced_wasserstein(x, y, p=p, root=True, backend=backend), x, x):
        assert not result.any()


@BACKENDS
@pytest.mark.parametrize("m", [6, 4])
def test_derivatives_match_finite_differences(backend, m):
    inputs = [tensor.requires_grad_() for tensor in (*clouds(6, m, 2), unit_directions(3, 2))]

    def loss(x, y, directions, weights=None):
        return sliced_wasserstein(x, y, directions=directions, x_weights=weights, root=True, backend=backend)

    assert torch.autograd.gradcheck(loss, [*inputs, torch.rand(6).double().requires_grad_()])
    assert torch.autograd.gradgradcheck(loss, inputs)
    assert torch.autograd.gradgradcheck(loss, [*inputs[:2], inputs[2].detach()])


def test_randomness_follows_the_global_seed_or_a_generator():
    x, y = clouds()
    torch.manual_seed(0)
    first, second = sliced_wasserstein(x, y), sliced_wasserstein(x, y)
    torch.manual_seed(0)
    assert first != second and first == sliced_wasserstein(x, y)
    state = torch.get_rng_state()
    assert len({sliced_wasserstein(x, y, generator=torch.Generator().manual_seed(5)).item() for _ in range(2)}) == 1
    assert torch.equal(state, torch.get_rng_state())


def test_validation_does_not_move_a_seeded_loss():
    x, y = clouds()
    plain, validated = SlicedWassersteinLoss(seed=3), SlicedWassersteinLoss(seed=3)
    validated.eval()(x, y)
    assert plain(x, y) == validated.train()(x, y)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_projects_in_float32(half):
    x, y = clouds(dtype=torch.float32)
    directions = unit_directions(50, 5)
    expected = with_gradients(lambda x, y: sliced_wasserstein(x, y, directions=directions), x, y)
    with torch.autocast("cpu", half):
        torch.testing.assert_close(
            with_gradients(lambda x, y: sliced_wasserstein(x, y, directions=directions), x, y), expected
        )
        assert sliced_wasserstein(x.to(half), y.to(half)).dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": torch.zeros(4, 3)}, "2 features and y has 3"),
        ({"x": torch.zeros(0, 2)}, "x is empty"),
        ({"x": torch.zeros(4)}, r"x\[:, None\]"),
        ({"x_weights": torch.tensor([1.0, -2, 1, 1])}, r"x_weights\[1\] is -2"),
        ({"y_weights": torch.ones(3)}, "one weight per point"),
        ({"y_weights": torch.zeros(4)}, "all zero"),
        ({"slicer": "nope"}, "unknown slicer 'nope'.*maxsw"),
        ({"p": 0.5}, "got 0.5"),
        ({"num_slices": 0}, "num_slices"),
        ({"directions": torch.ones(2, 5)}, "transpose"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        sliced_wasserstein(**{"x": torch.zeros(4, 2), "y": torch.ones(4, 2), **change})


@pytest.mark.parametrize("m", [40, 23])
def test_compiles_as_one_graph(m):
    x, y = clouds(40, m, dtype=torch.float32)
    for loss in (sliced_wasserstein, SlicedWassersteinLoss(root=True)):
        torch.manual_seed(1)
        expected = with_gradients(loss, x, y)
        torch.manual_seed(1)
        torch.testing.assert_close(
            with_gradients(torch.compile(loss, fullgraph=True, backend="aot_eager"), x, y), expected
        )


def test_a_compiled_seeded_loss_follows_its_sequence_without_compiling_again():
    x, y = clouds(dtype=torch.float32)
    eager, loss = SlicedWassersteinLoss(seed=4), SlicedWassersteinLoss(seed=4)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for call in range(4):
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            torch.testing.assert_close(with_gradients(compiled, x, y), with_gradients(eager, x, y))
    torch.testing.assert_close(loss.state_dict(), eager.state_dict())


@pytest.mark.parametrize("m", [40, 23])
def test_no_value_is_read_back_to_the_host(m):
    """Meta tensors have no values, so any ``item()``, branch or copy to the CPU would raise."""
    x = torch.empty(40, 5, device="meta", requires_grad=True)
    sliced_wasserstein(x, torch.empty(m, 5, device="meta"), root=True).backward()
    assert x.grad.shape == x.shape and x.grad.is_meta


def test_memory_kept_for_backward_does_not_grow_with_the_slices():
    x, y = clouds(20_000, 20_000, 4, torch.float32)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        sliced_wasserstein(x.requires_grad_(), y, num_slices=400)
    assert sum(kept) < 4 * x.numel()
