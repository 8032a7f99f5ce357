"""What a GPU would refuse, wait for and launch, on a simulated device. Each test has processes of its own."""

import sys
import warnings
from collections import Counter
from contextlib import ExitStack
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from support import ROOT, on_ranks
from torch.utils import backend_registration

from sw_lightning import (
    Harmonizer,
    ResidualTranslator,
    SlicedMap,
    SlicedWassersteinLoss,
    SWGenerator,
    Translator,
    UniformSphere,
    busemann,
    metrics,
    sliced_wasserstein,
    spherical_sliced_wasserstein,
    unbalanced_sliced_wasserstein,
)
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback
from sw_lightning.color import Look
from sw_lightning.datamodules import CloudsDataModule, _clouds
from sw_lightning.maps import FlowNetwork
from sw_lightning.modules import _session
from sw_lightning.pictures import PCAEncoder
from sw_lightning.slicers import slicer_names
from sw_lightning.transport import _line

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.14" or not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="the simulated device uses private API of torch 2.14",
)

SOURCE, TARGET = torch.randn(2, 300, 6, generator=torch.Generator().manual_seed(0)).unbind()
TARGET = TARGET + 2 + TARGET.sign()
WARM_UP, MEASURED = 2, 4


def simulated():
    """The device, with the product's CUDA branches taken: its fused solver, and rows that stay on the device."""
    sys.path.insert(0, str(ROOT / "tests"))
    warnings.simplefilter("ignore")
    sim, solver_for = import_module("simulated_device"), _line._solver_for

    def like_triton(a, b, matching, *gradients):
        sim.charge("launches", "solver", 1 if matching.is_one_to_one(a, b) else 3 + max(1, sum(gradients)))
        on_host = matching._replace(
            a_weights=getattr(matching[1], "host", None), b_weights=getattr(matching[2], "host", None)
        )
        return sim.DeviceTensor(_line.cpu_kernels().solve_in_place(a.host, b.host, on_host, *gradients))

    _line._solver_for = lambda kind: like_triton if kind == "sim" else solver_for(kind)
    _session._WATCHED_AT_FIRST = 0  # as after the first 50 steps
    _clouds._fits = lambda cloud, device: True
    if dist.get_world_size() > 1:
        sim.refuse_host_collectives()
    return sim


class Stranger(LightningModule):
    def __init__(self, network, loss):
        super().__init__()
        self.network, self.loss = network, loss

    def sample(self, count):
        return self.network(torch.randn(count, 6, device=self.device))

    def training_step(self, batch):
        return self.loss(batch[0] + self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9, nesterov=True)


def fit(sim, module, *callbacks, steps=2, source=SOURCE, **settings):
    trainer = sim.trainer(max_steps=steps, limit_val_batches=0, callbacks=list(callbacks), **settings)
    trainer.fit(module, datamodule=CloudsDataModule(source, TARGET, batch_size=32, steps_per_epoch=1000))
    return module


def steady_step(sim, module, *callbacks):
    """The commonest step's launches, waits, collectives and uploaded bytes, and the mean step's waits."""
    steps, meters = [], ExitStack()

    class Meter(Callback):
        def on_train_batch_start(self, *_):
            meters.close()
            steps.append(meters.enter_context(sim.counting()))

    with meters:
        fit(sim, module, Meter(), *callbacks, steps=WARM_UP + MEASURED + 1)
    found = [(s.launches.total(), s.syncs.total(), s.collectives.total(), s.bytes["up"]) for s in steps[WARM_UP:-1]]
    return *Counter(found).most_common(1)[0][0], sum(step[1] for step in found) / len(found)


def step_costs():
    sim = simulated()
    default = ResidualTranslator(6, [64] * 3, preset="auto", effort=1)
    modules = {"default": default}
    if dist.get_world_size() == 1:
        modules["learned"] = ResidualTranslator(6, [8, 8], preset="auto", slicer="learned")
        modules["optimal"] = ResidualTranslator(6, [8, 8], preset="optimal")
        modules["generator"] = SWGenerator(6, [8, 8], preset="auto")
    bare = FlowNetwork([6, 64, 64, 64, 6])
    bare.forward = partial(bare.forward, passes=default.method.passes)
    costs = {"bare": steady_step(sim, Stranger(bare, torch.nn.MSELoss()))}
    costs["seeded"] = steady_step(sim, Stranger(torch.nn.Linear(6, 6), SlicedWassersteinLoss(seed=0, lockstep=True)))
    generator = modules.pop("generator", None)
    costs |= {name: steady_step(sim, module, ESSFCallback()) for name, module in modules.items()}
    if generator is not None:
        fit(sim, generator, ESSFCallback(), DistanceMonitor(), source=None)
    return costs, [weight.detach().cpu() for weight in default.network.parameters()]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_steady_step_never_waits_and_adds_little(ranks):
    results = on_ranks(step_costs, ranks)
    costs, weights = results[0]
    launches, waits, collectives, uploaded, _ = costs.pop("bare")
    for name, found in costs.items():
        assert found[1] <= waits and found[2] <= collectives + 2 and found[3] <= uploaded, name
        assert found[4] <= waits, name
    # Beside the same flow under a plain loss, it runs the start, the smoothing and both clouds' features.
    assert costs["default"][0] <= launches + 150
    torch.testing.assert_close(results[-1][1], weights, rtol=0, atol=0)


def with_gradient(loss, law, weights, x, y):
    x, y = (torch.nn.functional.normalize(rows[:20]) for rows in (x, y))
    if law is not None and loss is unbalanced_sliced_wasserstein:  # a device draws other samples of a law
        return loss(x, law, num_slices=3).isfinite()
    generator = torch.Generator().manual_seed(0)
    value = loss(x.requires_grad_(), law or y, x_weights=weights, num_slices=3, generator=generator)
    return value, torch.autograd.grad(value, x)


def small_cases():
    sim = simulated()
    sim.self_check()
    x, y = SOURCE.to(sim.DEVICE), TARGET.to(sim.DEVICE)

    def agrees(function, *, atol=1e-4):
        torch.testing.assert_close(function(x, y), function(SOURCE, TARGET), check_device=False, atol=atol, rtol=1e-3)

    def common(*all_settings):
        for name in slicer_names():
            assert SlicedWassersteinLoss(name, seed=0, num_slices=4)(x[:20], y[:20]).isfinite()
        for loss in (sliced_wasserstein, spherical_sliced_wasserstein, unbalanced_sliced_wasserstein):
            for target in (None, UniformSphere()):
                for weights in (None, SOURCE[:20, 0].abs()):
                    agrees(partial(with_gradient, loss, target, weights))
        agrees(partial(with_gradient, sliced_wasserstein, torch.distributions.Normal(1.0, 2.0), None))
        agrees(lambda x, y: busemann.is_ray(x, y))
        agrees(lambda x, y: dict(metrics.baselines(x, y, x, 50)))
        agrees(lambda x, y: SlicedMap(x, y, most_steps=2)(x))
        for settings in all_settings:
            module = ResidualTranslator(6, [8], **{"preset": "auto"} | settings)
            fit(sim, module, ESSFCallback(), DistanceMonitor(SOURCE, TARGET, w2_samples=50))
            assert (module.to(sim.DEVICE).predict(x).mean(0).cpu() - TARGET.mean(0)).abs().max() < 0.5

    common({"shares": "free"})
    agrees(lambda x, y: Look.fit(x[:20, :3].abs() * 50, y[:20, :3].abs() * 50).moves)
    agrees(lambda x, y: (encoder := PCAEncoder.fit(x, 2)).decode(encoder.encode(y)))
    agrees(lambda x, y: sliced_wasserstein(x.view(3, -1, 6), y.view(3, -1, 6)[:, :70], directions=SOURCE[:9]))
    translator = Translator(steps=2, hidden=[4], progress=False).fit(x, y)
    assert translator.transform(x).device == x.device
    batches = [0] * 300 + [1] * 300
    assert Harmonizer(held_out=0).fit_transform(torch.cat([x, y]), batch=batches).device == x.device

    monitor, module = DistanceMonitor(target=TARGET[:50]), Stranger(torch.nn.Linear(6, 6), None).to(sim.DEVICE)
    first, before = monitor.measure(module), torch.sim.get_rng_state()
    assert torch.equal(before, torch.sim.get_rng_state())
    module.sample(32)
    assert monitor.measure(module) == first
    with sim.without_float64():
        common({}, {"preset": "standard"})


def test_nothing_strays_to_the_cpu_or_needs_float64():
    on_ranks(small_cases, 1)


def on_two_ranks():
    sim = simulated()
    for samples in (0, lambda batch: TARGET):
        fit(sim, Stranger(torch.nn.Linear(6, 6), SlicedWassersteinLoss()), callback := ESSFCallback(samples=samples))
        assert callback.effective_dim > 4
    loss, own = SlicedWassersteinLoss(seed=3), slice(0, 100) if dist.get_rank() else slice(100, None)
    value = loss(SOURCE[own].to(sim.DEVICE), TARGET[own].to(sim.DEVICE))
    return value.cpu(), loss.record.directions.cpu()


def test_ranks_take_samples_from_anywhere_and_draw_the_same_directions():
    first, second = on_ranks(on_two_ranks, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[0], sliced_wasserstein(SOURCE, TARGET, directions=first[1]))


def with_a_rate_that_diverges():
    module = fit(simulated(), ResidualTranslator(6, [8], preset="standard", lr=1e6), steps=26)
    return module.back_offs, all(weight.isfinite().all() for weight in module.parameters())


def test_a_divergence_is_still_caught_and_undone():
    ((back_offs, is_finite),) = on_ranks(with_a_rate_that_diverges, 1)
    assert back_offs > 0 and is_finite
