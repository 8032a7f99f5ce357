import pytest
import torch
import torch.distributed as dist
from support import clouds, on_ranks, shard
from torch.nn.parallel import DistributedDataParallel

from sw_lightning import SlicedWassersteinLoss
from sw_lightning.loss import _global_batch

CASES = [
    {"seed": 1},
    {"seed": None},
    {"seed": 1, "p": 1, "root": True, "m": 23},
    {"seed": 1, "p": 3, "weighted": True},
    {"seed": 1, "num_slices": 1},
    {"seed": 1, "lockstep": True, "m": 23},
    {"seed": 1, "both": True, "m": 23},
    {"seed": 1, "uneven_use": True},
    {"seed": 1, "p": 8, "root": True, "weighted": True, "padded": True},
    {"seed": 1, "p": 100, "root": True},
    {"seed": 1, "backend": "portable", "m": 23},
    {"seed": 1, "num_slices": 100, "chunked": True},
]


def gradients(m=40, weighted=False, chunked=False, padded=False, both=False, uneven_use=False, **settings):
    torch.manual_seed(0)
    x, y = clouds(40, m, dtype=torch.float32)
    if padded:
        y[:9] = torch.nan
    weights = [shard(torch.rand(len(cloud)) * cloud[:, 0].isfinite()) if weighted else None for cloud in (x, y)]
    network = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 5))
    model = DistributedDataParallel(network) if dist.is_initialized() else network
    if dist.is_initialized() and dist.get_rank():
        torch.manual_seed(dist.get_rank())
    with pytest.MonkeyPatch.context() as patch:
        if chunked:
            patch.setattr("sw_lightning._common.numerics._CPU_CHUNK_VALUES", 1)
        outputs = model(torch.cat([shard(x), shard(y).nan_to_num()])).split([len(shard(x)), len(shard(y))])
        value = SlicedWassersteinLoss(**settings)(outputs[0], outputs[1] if both else shard(y), *weights)
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        (value * (ranks * len(shard(x)) / len(x) if uneven_use else 1)).backward()
    return [value.detach(), *(parameter.grad for parameter in network.parameters())]


def everything():
    results = [gradients(**case) for case in CASES]
    x, y = map(shard, clouds())
    sorted_rows, solve = [], _global_batch.line_costs_and_slopes
    _global_batch.line_costs_and_slopes = lambda a, *rest: sorted_rows.append(tuple(a.shape)) or solve(a, *rest)
    SlicedWassersteinLoss(num_slices=12)(x, y)
    with pytest.raises(ValueError, match=r"on rank 0: x_weights\[0\] is -1"):
        SlicedWassersteinLoss()(x, y, torch.full((len(x),), 1.0 if dist.get_rank() else -1.0))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(SlicedWassersteinLoss()(x.requires_grad_(), y), x, create_graph=True)
    in_step, plain = SlicedWassersteinLoss(seed=0, lockstep=True), SlicedWassersteinLoss(seed=0)
    for more in (0, 0, 2):
        rows = torch.randn(3 + dist.get_rank() + more, 5)
        assert in_step(rows, 2 * rows) == plain(rows, 2 * rows)
    pairs = torch.randn(2, dist.get_rank() + 1, 7, 5)
    assert SlicedWassersteinLoss(reduction="none")(*pairs).shape == (dist.get_rank() + 1,)
    return results, sorted_rows[0]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_uneven_ranks_equal_one_process_and_share_the_sorting(ranks):
    expected = [gradients(**case) for case in CASES]
    for results, sorted_shape in on_ranks(everything, ranks):
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-6)
        assert sorted_shape == (12 // ranks, 40)
