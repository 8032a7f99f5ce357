"""The distance to stop on, and when the monitor measures."""

import time

import lightning.pytorch
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from support import pot_w2, trainer
from torch.utils.data import DataLoader

from sw_lightning import ParticleFlow, ResidualTranslator, sliced_wasserstein
from sw_lightning.callbacks import DistanceMonitor
from sw_lightning.datamodules import CloudsDataModule, FlowDataModule
from sw_lightning.metrics import DebiasedWassersteinDistance
from sw_lightning.transport import debiased_wasserstein


def law(count, dim):
    """Two humps."""
    return torch.randn(count, dim) + 3 * torch.randint(2, (count, 1)) * torch.eye(1, dim)


MODELS = {
    "collapsed": lambda count, dim: 0.01 * law(count, dim),
    "halved": lambda count, dim: 0.5 * law(count, dim) + 0.75 * torch.eye(1, dim),
    "a little narrow": lambda count, dim: 0.85 * law(count, dim),
    "wide": lambda count, dim: 1.2 * law(count, dim),
    "shifted": lambda count, dim: law(count, dim) + 0.2,
    "one hump": lambda count, dim: torch.randn(count, dim),
    "copying": lambda count, dim: law(40, dim)[torch.randint(40, (count,))],
}


@pytest.mark.parametrize("dim", [2, 32, 512])
def test_no_wrong_model_beats_the_true_law(dim):
    held = law(400, dim)
    true = debiased_wasserstein(law(400, dim), held)
    for name, model in MODELS.items():
        found = debiased_wasserstein(model(400, dim), held)
        lead = (found.value - true.value) / np.hypot(found.error, true.error)
        assert lead > (2 if name in ("collapsed", "halved") else -2), name


@pytest.mark.parametrize(("dim", "shift"), [(2, 0), (2, 1), (32, 0), (128, 0.3)])
def test_the_standard_error_is_the_spread_over_fresh_samples(dim, shift):
    found = np.array([debiased_wasserstein(law(100, dim) + shift, law(100, dim))[:2] for _ in range(240)])
    assert 0.7 < np.sqrt(np.square(found[:, 1]).mean()) / found[:, 0].std() < 1.7
    assert shift or abs(found[:, 0].mean()) < 0.4 * found[:, 0].std()


def test_the_metric_is_the_formula_and_ignores_the_rows_order():
    x, y = torch.zeros(8, 1), torch.tensor([[3.0]] * 8)
    assert DebiasedWassersteinDistance()(x, y) == pytest.approx(9)
    x, y = law(60, 3), law(50, 3)
    assert DebiasedWassersteinDistance()(x, y) == DebiasedWassersteinDistance()(x.flip(0), y.roll(7, 0))


class Scaled(lightning.pytorch.LightningModule):
    def __init__(self, pause=0.0):
        super().__init__()
        self.scale, self.pause, self.seen = torch.nn.Parameter(torch.tensor(0.1)), pause, []

    def training_step(self, real):
        time.sleep(self.pause)
        self.seen.append(((made := self.scale * torch.randn_like(real)).detach(), real))
        return sliced_wasserstein(made, real)

    def validation_step(self, real):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


def logged_steps(monitor, *callbacks, model=None, **settings):
    steps, logger, loader = [], CSVLogger("logs"), DataLoader(torch.randn(6, 32, 4), None)
    logger.log_metrics = lambda values, step: steps.append(step) if "w2_debiased" in values else None
    trainer(logger=logger, callbacks=[monitor, *callbacks], **settings).fit(model or Scaled(), loader, loader)
    return steps


def test_a_fixed_interval():
    assert logged_steps(DistanceMonitor(every_n_epochs=2), max_epochs=5) == [1, 12, 24, 30]
    assert logged_steps(DistanceMonitor(every_n_steps=7), max_steps=20) == [1, 7, 14, 20]


def test_by_default_it_measures_as_often_as_its_share_of_the_time_allows(monkeypatch):
    model, made = Scaled(), []

    def samples():
        made.append(None)
        return torch.randn(20, 4)

    # A step takes one second on this clock, and so does a measurement.
    monkeypatch.setattr(time, "perf_counter", lambda: len(model.seen) + len(made))
    steps = logged_steps(DistanceMonitor(target=torch.randn(20, 4), samples=samples), model=model, max_epochs=40)
    assert steps[0] == 0 and steps[-1] == 240 and 5 <= len(steps) <= 0.025 * 240 + 2


@pytest.mark.parametrize(
    ("reader", "settings", "expected"),
    [
        (EarlyStopping("w2_debiased", patience=99), {}, [1, 6, 12, 18]),
        (
            EarlyStopping("w2_debiased", patience=99),
            {"limit_val_batches": 1, "val_check_interval": 3},
            [1, 3, 6, 9, 12, 15, 18],
        ),
        (
            ModelCheckpoint(monitor="w2", every_n_train_steps=5),
            {"enable_checkpointing": True},
            [1, 5, 6, 10, 12, 15, 18],
        ),
    ],
)
def test_a_callback_that_reads_a_key_gets_a_fresh_value_for_each_check(reader, settings, expected):
    model = Scaled()
    assert logged_steps(DistanceMonitor(), reader, model=model, max_epochs=3, **settings) == expected
    last = [torch.cat(side) for side in zip(*model.seen[-4:], strict=True)]
    metrics = model.trainer.callback_metrics
    assert metrics["w2"].item() == pytest.approx(pot_w2(*last), rel=1e-4)
    assert metrics["spread_ratio"].item() == pytest.approx(model.scale.item(), rel=0.25)


@pytest.mark.parametrize("preset", ["chain", "standard", "optimal", "flow"])
def test_distances_are_in_the_datas_units(preset, messages):
    x, y = 1000 * torch.randn(2, 256, 3)
    module = (
        ParticleFlow(x, column_units=torch.full((3,), 1e3), lr=1e-9)
        if preset == "flow"
        else ResidualTranslator(3, [4], preset=preset)
    )
    data = FlowDataModule(x, y) if preset == "flow" else CloudsDataModule(x, y, batch_size=128, held_out=0.01)
    (fitter := trainer(max_steps=2, callbacks=[DistanceMonitor()])).fit(module, data)
    assert fitter.callback_metrics["w2"].item() == pytest.approx(pot_w2(x, y), rel=0.4)
    assert any("measures training rows" in line for line in messages)
