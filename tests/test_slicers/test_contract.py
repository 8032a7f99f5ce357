"""What every slicer must do, the user's own too."""

import io

import pytest
import torch
from support import clouds, on_ranks, shard, trainer

from sw_lightning import (
    ParticleFlow,
    ResidualTranslator,
    SlicedWassersteinLoss,
    Slicer,
    SWGenerator,
    sliced_wasserstein,
)
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.slicers import make_slicer, slicer_names


class WidestGaps(Slicer):
    def directions(self, clouds, num_slices):
        candidates = clouds.uniform_directions(3 * num_slices)
        return candidates[clouds.costs(candidates).argsort(descending=True, stable=True)[:num_slices]]


MAKERS = {name: lambda name=name: make_slicer(name) for name in slicer_names()} | {
    "dsw-original": lambda: make_slicer("dsw", form="original", steps=3),
    "rpsw-scheduled": lambda: make_slicer("rpsw", kappa=100, kappa_end=1, kappa_steps=10),
    "own": WidestGaps,
}
every_slicer = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def test_the_published_names_work_in_any_case():
    names = "sw maxsw dsw maxksw imsw vimsw omsw rmsw ebsw rpsw ebrpsw subspace qmc"
    assert [type(make_slicer(name.upper())) for name in names.split()] == [type(make()) for make in MAKERS.values()][
        :13
    ]


@every_slicer
@pytest.mark.parametrize("d", [1, 2, 7])
def test_zero_on_equal_clouds_and_finite_with_duplicates(make, d):
    x, y = clouds(12, 9, d, torch.float32)
    for start, end, equal in ((x, x.flip(0), True), (x[:1].repeat(5, 1), x[:1], True), (x[:3].repeat(4, 1), y, False)):
        start = start.clone().requires_grad_()
        value = sliced_wasserstein(start, end, slicer=make(), root=True)
        value.backward()
        assert (value < 1e-6) == equal and start.grad.isfinite().all()


@every_slicer
def test_points_without_weight_do_not_count(make):
    x, y = clouds(12, 9)
    weights = torch.tensor([1.0] * 12 + [0.0])
    assert sliced_wasserstein(torch.cat([x, 9 * y[:1]]), x.repeat(2, 1), slicer=make(), x_weights=weights) < 1e-12


@every_slicer
def test_seeding_in_every_grad_mode(make):
    def value(seed):
        return SlicedWassersteinLoss(make(), seed=seed)(*clouds(12, 9)).item()

    expected = value(1)
    assert value(2) != expected
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert value(1) == expected


@every_slicer
def test_save_and_load(make):
    x, y = clouds()
    loss, restored, file = SlicedWassersteinLoss(make(), seed=1), SlicedWassersteinLoss(make(), seed=1), io.BytesIO()
    for _ in range(3):
        loss(x, y)
    torch.save(loss.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert restored(x, y) == loss(x, y)


def values_and_gradients(ranks):
    results = {}
    for name, make in MAKERS.items():
        x, y = clouds(30, 20)
        weights, own = shard(torch.linspace(1, 2, 30)), shard(x).requires_grad_()
        loss = SlicedWassersteinLoss(make(), seed=1, num_slices=10)
        value = loss(own, shard(y), weights) + loss(own, shard(y))
        results[name] = value.detach(), torch.autograd.grad(value, own)[0] / ranks
    return results


def test_two_ranks_equal_one():
    first, second = on_ranks(values_and_gradients, 2, 2)
    for name, (value, gradient) in values_and_gradients(1).items():
        together = first[name][0], second[name][0], torch.cat([first[name][1], second[name][1]])
        torch.testing.assert_close(together, (value, value, gradient), msg=lambda text, name=name: f"{name}: {text}")


@every_slicer
@pytest.mark.parametrize("kind", ["translator", "generator", "flow"])
def test_trains_every_module_with_no_rate(make, kind):
    x, y = clouds(140, 120, 6, torch.float32)
    y, settings = y + 2, {"slicer": make(), "num_slices": 10, "seed": 0}
    if kind == "flow":
        module, data = ParticleFlow(x, y, **settings), None
    elif kind == "translator":
        module, data = (
            ResidualTranslator(6, [16], **settings),
            CloudsDataModule(x, y, batch_size=64, steps_per_epoch=60),
        )
    else:
        module, data = SWGenerator(6, [16], **settings), CloudsDataModule(None, y, batch_size=64, steps_per_epoch=60)
    trainer(max_steps=60, callbacks=[ESSFCallback()], limit_val_batches=int(kind != "flow")).fit(
        module, datamodule=data
    )
    result = module.particles if kind == "flow" else module.predict(x) if kind == "translator" else module.sample(140)
    baseline = y.mean(0, keepdim=True) if kind == "generator" else x
    assert module.back_offs == 0
    assert sliced_wasserstein(result, y, num_slices=500) < 0.3 * sliced_wasserstein(baseline, y, num_slices=500)
