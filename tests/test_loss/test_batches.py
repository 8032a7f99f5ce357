"""Batches of clouds, padding, and large orders."""

import copy

import ot
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import unit_directions

from sw_lightning import SlicedWassersteinLoss, Slicer, sliced_wasserstein
from sw_lightning.loss import watch_losses
from sw_lightning.slicers import slicer_names
from sw_lightning.transport import wasserstein_1d

BACKENDS = pytest.mark.parametrize("backend", ["auto", "portable"])


@BACKENDS
@settings(max_examples=30)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 9)), min_size=1, max_size=4),
    dim=st.sampled_from([1, 3, 10]),
    p=st.sampled_from([1, 2, 3]),
    root=st.booleans(),
    padding=st.sampled_from([0.0, 1e300, float("nan")]),
    seed=st.integers(0, 99),
)
def test_ragged_weighted_batches_equal_a_loop_over_pot(backend, lengths, dim, p, root, padding, seed):
    torch.manual_seed(seed)
    masks = [torch.arange(most) < torch.tensor(lengths)[:, side, None] for side, most in enumerate((12, 9))]
    a, b = ((0.1 + torch.rand(mask.shape).double()) * mask for mask in masks)
    x, y = (torch.randn(*mask.shape, dim).double().where(mask[..., None], padding).requires_grad_() for mask in masks)
    directions, upstream = unit_directions(6, dim), torch.rand(len(lengths)).double()
    ours = sliced_wasserstein(x, y, x_weights=a, y_weights=b, directions=directions, p=p, root=root, backend=backend)
    theirs = torch.stack(
        [
            ot.sliced_wasserstein_distance(
                x[i, :n], y[i, :m], a[i, :n] / a[i].sum(), b[i, :m] / b[i].sum(), p=p, projections=directions.T
            )
            for i, (n, m) in enumerate(lengths)
        ]
    ) ** (1 if root else p)
    torch.testing.assert_close(*((value, torch.autograd.grad(value, (x, y), upstream)) for value in (ours, theirs)))


@BACKENDS
@pytest.mark.parametrize(("dim", "slices"), [(3, 20), (12, 5), (12, 40)])
def test_leading_dimensions_broadcast(backend, dim, slices, monkeypatch):
    monkeypatch.setattr("sw_lightning._common.numerics._CPU_CHUNK_VALUES", 1)
    x, y = torch.randn(2, 1, 9, dim).requires_grad_(), torch.randn(3, 9, dim).requires_grad_()
    arguments = {"directions": unit_directions(slices, dim), "backend": backend}
    looped = torch.stack([torch.stack([sliced_wasserstein(a, b, **arguments) for b in y]) for a in x[:, 0]])
    upstream = torch.rand(2, 3)
    both = (sliced_wasserstein(x, y, **arguments), looped)
    torch.testing.assert_close(*((value, torch.autograd.grad(value, (x, y), upstream)) for value in both))


def test_reductions_second_derivatives_and_bad_shapes():
    x, y = torch.randn(2, 3, 4, 2).double()
    each = SlicedWassersteinLoss(seed=0, reduction="none")(x, y)
    assert each.shape == (3,) and SlicedWassersteinLoss(seed=0)(x, y) == each.mean()
    assert SlicedWassersteinLoss(seed=0, reduction="sum")(x, y) == each.sum()
    directions = unit_directions(3, 2)
    assert torch.autograd.gradgradcheck(lambda x: sliced_wasserstein(x, y, directions=directions), x.requires_grad_())
    with pytest.raises(ValueError, match="do not broadcast"):
        sliced_wasserstein(x, y[:2])
    with pytest.raises(ValueError, match=r"x_weights\[1\] are all zero"):
        sliced_wasserstein(x, y, x_weights=torch.tensor([1.0, 0, 1])[:, None].expand(3, 4))


@pytest.mark.parametrize("slicer", slicer_names())
def test_every_slicer_gives_each_pair_its_own_value(slicer):
    x = torch.randn(2, 12, 4)
    equal, apart = sliced_wasserstein(x, x + torch.tensor([0.0, 3])[:, None, None], slicer=slicer)
    assert equal < 1e-9 and apart > 1


@BACKENDS
@pytest.mark.parametrize(("p", "scale"), [(24, 0.01), (30, 50.0), (540, 50.0), (2, 1e25), (2, 1e-25)])
def test_the_root_is_right_where_the_power_is_out_of_range(backend, p, scale):
    x = (scale * torch.arange(4.0)[:, None] / 50).requires_grad_()
    y = x.detach() + torch.tensor([[0.0], [0], [0], [scale]])
    values = sliced_wasserstein(x, torch.stack([y, x.detach()]), p=p, root=True, backend=backend)
    assert values.tolist() == pytest.approx([scale / 4 ** (1 / p), 0], rel=1e-4, abs=0)
    assert torch.autograd.grad(values[0], x)[0][:, 0].tolist() == pytest.approx([0, 0, 0, -(4 ** (-1 / p))], abs=1e-3)


@BACKENDS
def test_a_weightless_point_on_a_line_has_no_effect(backend):
    a, b = torch.tensor([0.0, torch.inf, 1]), torch.tensor([2.0, 3])
    assert wasserstein_1d(a, b, a_weights=torch.tensor([1.0, 0, 1]), p=8, backend=backend) == 2**8


def test_a_users_features_are_further_slices():
    class Radius(Slicer):
        def features(self, points, clouds):
            return points.norm(dim=1, keepdim=True)

    x, y, directions = torch.randn(9, 3).double().requires_grad_(), torch.randn(7, 3).double(), unit_directions(4, 3)
    radial = ot.wasserstein_1d(x.norm(dim=1), y.norm(dim=1), p=2)
    both = (
        sliced_wasserstein(x, y, slicer=Radius(), directions=directions),
        sliced_wasserstein(x, y, directions=directions) + radial,
    )
    torch.testing.assert_close(*((value, torch.autograd.grad(value, x)) for value in both))


def test_the_record_is_what_the_loss_saw_and_is_not_copied():
    x, y, loss, seen = torch.randn(9, 3).requires_grad_(), torch.randn(7, 3), SlicedWassersteinLoss(p=3, root=True), []
    with watch_losses(seen.append):
        value = loss(x, y)
    loss(x, y)
    (record,) = seen
    assert record.x is x and (record.p, record.root, record.degree) == (3, True, 1)
    torch.testing.assert_close(value, ot.sliced_wasserstein_distance(x, y, p=3, projections=record.directions.T))
    assert not loss.record.value.requires_grad and copy.deepcopy(loss).record is None


@pytest.mark.parametrize("slicer", ["sw", "dsw", "rpsw", "learned"])
def test_state_is_tensors_and_older_weights_load_strictly(slicer):
    model = torch.nn.ModuleDict({"net": torch.nn.Linear(3, 3)})
    older = model.state_dict()
    model["sw"] = SlicedWassersteinLoss(slicer, seed=0)
    model["sw"](*torch.randn(2, 8, 3))
    assert all(isinstance(value, torch.Tensor) for value in model.state_dict().values())
    assert not model.load_state_dict(older).missing_keys
