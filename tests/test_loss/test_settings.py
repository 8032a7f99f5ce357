"""Right values under the settings and transforms that users switch on."""

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.utils._python_dispatch import TorchDispatchMode

from sw_lightning import sliced_wasserstein
from sw_lightning.transport import exact_wasserstein


class RoundedProducts(TorchDispatchMode):
    """While TF32 is allowed, a product's factors keep only its ten bits."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default and torch.get_float32_matmul_precision() != "highest":
            args = [torch.ldexp(digits.half().float(), power) for digits, power in map(torch.frexp, args)]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("mode", ["high", "medium"])
def test_rows_far_from_zero_keep_their_digits_and_the_setting_stays(mode):
    x, lines = 3000 + torch.randn(500, 4), torch.eye(4)
    torch.set_float32_matmul_precision(mode)
    try:
        with RoundedProducts():
            assert not torch.equal(x @ lines, x)
            value = sliced_wasserstein(x, x + 0.125, directions=lines)
        assert torch.get_float32_matmul_precision() == mode
    finally:
        torch.set_float32_matmul_precision("highest")
    assert value.item() == pytest.approx(0.125**2, rel=0.01)


def test_vmap_and_func_grad_agree_with_a_loop_and_autograd():
    x, y, lines = torch.randn(3, 20, 4), torch.randn(30, 4), torch.eye(4)

    def loss(rows):
        return sliced_wasserstein(rows, y, directions=lines)

    torch.testing.assert_close(torch.vmap(loss)(x), torch.stack([loss(rows) for rows in x]))
    first = x[0].clone().requires_grad_()
    torch.testing.assert_close(torch.func.grad(loss)(x[0]), torch.autograd.grad(loss(first), first)[0])


@pytest.mark.parametrize("far", [1e5, 1e8, 1e13])
def test_a_far_row_that_both_clouds_share_does_not_change_the_exact_plan(far):
    x, y = torch.randn(2, 200, 3, dtype=torch.float64)
    costs = torch.cdist(x, y).square()
    row = torch.tensor([[far, 0, 0]], dtype=torch.float64)
    found = exact_wasserstein(torch.cat([x, row]), torch.cat([y, row])).item()
    assert found**2 == pytest.approx(costs[linear_sum_assignment(costs)].sum().item() / 201, rel=1e-3)


def test_the_exact_distance_refuses_a_batch_of_clouds():
    with pytest.raises(ValueError, match="one pair of clouds"):
        exact_wasserstein(*torch.randn(2, 5, 40, 3))
