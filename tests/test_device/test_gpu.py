import pytest
import torch
from support import clouds, pot_w2, recipe, trainer, unit_directions

from sw_lightning import ResidualTranslator, SlicedWassersteinLoss, dataset_distance, sliced_wasserstein
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.labelled import METHODS
from sw_lightning.metrics import WassersteinDistance
from sw_lightning.slicers import slicer_names
from sw_lightning.transport import wasserstein_1d
from sw_lightning.transport._line import _solver_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize(
    ("n", "m", "weighted", "dtype", "p"),
    [
        (1, 1, "", torch.float32, 2),
        (300, 300, "", torch.float32, 1),
        (300, 300, "", torch.float32, 2.5),
        (3000, 3000, "", torch.float32, 2),
        (20_000, 20_000, "", torch.float32, 2),
        (700, 700, "", torch.float64, 3),
        (3000, 1700, "", torch.float32, 2),
        (3000, 1, "a", torch.float64, 1),
        (3000, 2000, "ab", torch.float64, 1.7),
    ],
)
def test_the_triton_kernels_match_the_cpu(n, m, weighted, dtype, p):
    assert _solver_for("cuda") is not None
    rows = [torch.randn(5, count, dtype=dtype).round(decimals=2) for count in (n, m)]
    weights = {
        f"{side}_weights": (torch.rand(count) - 0.2).relu() for side, count in (("a", n), ("b", m)) if side in weighted
    }

    def result(device):
        a, b = (side.to(device, copy=True).requires_grad_() for side in rows)
        costs = wasserstein_1d(a, b, p=p, **weights)
        return costs, *torch.autograd.grad(n * costs.sum(), (a, b))

    tolerance = 1e-4 if dtype == torch.float32 else 1e-8
    torch.testing.assert_close(result("cuda"), result("cpu"), check_device=False, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("m", [40, 23])
@pytest.mark.parametrize("p", [1, 2])
def test_nan_is_not_hidden(m, p):
    a = torch.randn(2, 40, device="cuda")
    a[0, 3] = torch.nan
    assert wasserstein_1d(a, torch.randn(2, m, device="cuda"), p=p).isnan().tolist() == [True, False]


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("m", [300, 200])
def test_no_host_synchronisation(backend, m):
    x, y = (cloud.cuda() for cloud in clouds(300, m, dtype=torch.float32))
    loss = SlicedWassersteinLoss(root=True, seed=0, backend=backend)
    loss(x.requires_grad_(), y).backward()
    x.grad = None
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss(x, y).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.any()


def test_compiles_as_one_graph_and_ignores_autocast():
    x, y = (cloud.cuda() for cloud in clouds(dtype=torch.float32))
    directions = unit_directions(20, 5, torch.float32).cuda()
    expected = sliced_wasserstein(x, y, directions=directions)
    torch.testing.assert_close(torch.compile(sliced_wasserstein, fullgraph=True)(x, y, directions=directions), expected)
    with torch.autocast("cuda", torch.float16):
        torch.testing.assert_close(sliced_wasserstein(x, y, directions=directions), expected)


@pytest.mark.parametrize(("m", "weighted"), [(60, False), (45, False), (700, True)])
def test_batches_match_the_cpu(m, weighted):
    x, y, directions = torch.randn(4, 60, 3), torch.randn(4, m, 3), unit_directions(20, 3, torch.float32)
    weights = torch.rand(4, m) if weighted else None

    def result(device):
        rows = x.to(device, copy=True).requires_grad_()
        values = sliced_wasserstein(rows, y.to(device), y_weights=weights, directions=directions)
        return values, torch.autograd.grad(values.sum(), rows)

    torch.testing.assert_close(result("cuda"), result("cpu"), check_device=False, rtol=1e-4, atol=1e-5)


def test_a_cuda_graph_draws_new_directions_at_each_replay():
    x, y = (cloud.cuda() for cloud in clouds(300, 300, dtype=torch.float32))
    expected, graph, values = sliced_wasserstein(x, y, num_slices=2000), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        value = sliced_wasserstein(x, y, num_slices=2000)
    for _ in range(2):
        graph.replay()
        values.append(value.item())
    assert values[0] != values[1] and values == pytest.approx([expected.item()] * 2, rel=0.2)


@pytest.mark.parametrize("slicer", slicer_names())
def test_a_cpu_generator_serves_gpu_data(slicer):
    x, y = clouds()
    value = sliced_wasserstein(x.cuda(), y.cuda(), slicer=slicer, generator=seeded())
    torch.testing.assert_close(value.cpu(), sliced_wasserstein(x, y, slicer=slicer, generator=seeded()))


@pytest.mark.parametrize("method", METHODS)
def test_data_set_distances_match_the_cpu(method):
    x, y = (cloud.view(-1, 4, 4) for cloud in clouds(d=16))
    labels = torch.arange(40) % 3

    def result(device):
        points = x.to(device, copy=True).requires_grad_()
        value = dataset_distance(
            points, labels, y.to(device), labels, method=method, projection="conv", generator=seeded()
        )
        return value, torch.autograd.grad(value, points)

    torch.testing.assert_close(result("cuda"), result("cpu"), check_device=False)


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_the_translator_trains(precision):
    x, y = clouds(400, 400, dtype=torch.float32)
    module = ResidualTranslator(5, [32])
    fitter = trainer(accelerator="cuda", devices=1, precision=precision, max_steps=150, callbacks=[ESSFCallback()])
    fitter.fit(module, CloudsDataModule(x, y + 3))
    distance = WassersteinDistance().cuda()(module.predict(x).cuda(), y.cuda() + 3)
    assert module.back_offs == 0 and distance < 0.3 * pot_w2(x, y + 3)


@pytest.mark.parametrize("name", ["translate", "generate", "flow", "color", "dataset-flow"])
def test_recipes_run_and_resume(name):
    recipe(name, "--steps", 100, "--accelerator", "cuda", *(("--colors", 300) if name == "color" else ()))
    summary = recipe(name, "--steps", 150, "--accelerator", "cuda", "--resume")
    assert summary["sw2"] < 0.6 * summary["sw2_start"]
