"""``SWModule``: users' subclasses, optimisers and schedulers, precisions, and the last update."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from support import ROOT, clouds, on_ranks, trainer
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from sw_lightning import (
    DatasetFlow,
    DivergenceError,
    ParticleFlow,
    ResidualTranslator,
    SlicedWassersteinLoss,
    Slicer,
    SWGenerator,
    SWModule,
    sliced_wasserstein,
)
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback
from sw_lightning.datamodules import CloudsDataModule

X, Y = clouds(400, 300, 6, torch.float32)
Y = Y + 2


def data(generator=False):
    return CloudsDataModule(None if generator else X, Y, batch_size=64, steps_per_epoch=20)


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))


class Conditional(SWModule):
    """Makes the last four columns from the first two."""

    def __init__(self, noisy=True, **settings):
        super().__init__(**settings)
        torch.manual_seed(1)
        self.network, self.noisy = nn.Sequential(nn.Linear(6, 16), nn.SiLU(), nn.Linear(16, 4)), noisy

    def clouds(self, batch):
        noise = self.noise(len(batch[1]), 4) if self.noisy else batch[0][:, 2:]
        return torch.cat([batch[1][:, :2], self.network(torch.cat([batch[1][:, :2], noise], 1))], 1), batch[1]


def test_a_subclass_learns_with_no_rate_and_resumes_exactly(tmp_path):
    def run(**resume):
        module, saver = (
            Conditional(seed=0),
            ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=True),
        )
        trainer(max_steps=120, callbacks=[saver], enable_checkpointing=True).fit(module, data(), **resume)
        return module

    unbroken, resumed = run(), run(ckpt_path=tmp_path / "step=40.ckpt")
    torch.testing.assert_close(resumed.network.state_dict(), unbroken.network.state_dict(), rtol=0, atol=0)
    before, after = (sliced_wasserstein(*module.clouds((Y, Y))) for module in (Conditional(), unbroken))
    assert after < 0.05 * before


def conditional_weights():
    trainer(max_steps=30).fit(module := Conditional(noisy=False, seed=0), data())
    return module.network.state_dict()


def test_a_subclass_trains_alike_on_two_ranks():
    torch.testing.assert_close(on_ranks(conditional_weights, 2), [conditional_weights()] * 2, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": partial(Adam, lr=0.01)},
        {"optimizer": partial(SGD, lr=1e-3, momentum=0.5), "scheduler": partial(lr_scheduler.StepLR, step_size=5)},
        {"optimizer": lambda parameters: SGD(parameters, 0.05)},
        {"scheduler": partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=4, cycle_momentum=False)},
    ],
)
@pytest.mark.parametrize("kind", ["translator", "flow"])
def test_an_optimiser_and_a_scheduler_equal_a_hand_written_loop(settings, kind):
    if kind == "flow":
        trainer(max_steps=20).fit(module := ParticleFlow(X, Y, seed=4, **settings))
        own = nn.ParameterList([X.clone()])
    else:
        trainer(max_steps=20).fit(module := ResidualTranslator(network=network(), seed=4, **settings), data())
        own = network()
    optimizer, loss = settings.get("optimizer", SGD)(own.parameters()), SlicedWassersteinLoss(seed=4)
    scheduler = settings.get("scheduler", lambda _: None)(optimizer)
    for source, target in data().train_dataloader():
        optimizer.zero_grad()
        (loss(own[0], Y) if kind == "flow" else loss(source + own(source), target)).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    torch.testing.assert_close(list(module.parameters()), list(own.parameters()))


def test_a_scheduler_shapes_the_automatic_rate():
    rates = []
    module = ResidualTranslator(network=network(), scheduler=partial(lr_scheduler.StepLR, step_size=20, gamma=0.1))
    watcher = LambdaCallback(on_train_batch_end=lambda *_: rates.append(module.controller.state.applied_lr))
    trainer(max_steps=24, callbacks=[watcher]).fit(module, data())
    assert rates[19] == pytest.approx(module.effective_lr) and rates[20] == pytest.approx(rates[19] / 10)


def test_what_cannot_be_obeyed_is_refused_by_name():
    for settings, message in [
        ({"optimizer": partial(Adam, lr=0.1), "lr": 0.2}, "contradicts the rate 0.1 of your Adam"),
        ({"optimizer": Adam, "momentum": 0.5}, "give it to your optimizer"),
        ({"scheduler": lr_scheduler.ReduceLROnPlateau}, "ReduceLROnPlateau"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer(max_steps=2).fit(ParticleFlow(X, Y, **settings))


def test_a_users_uniform_slicer_gets_our_rate_and_the_rate_finder_runs():
    class Uniform(Slicer):
        def directions(self, clouds, num_slices):
            return clouds.uniform_directions(num_slices)

    modules = [ResidualTranslator(network=network(), slicer=slicer, seed=0) for slicer in ("sw", Uniform())]
    for module in modules:
        trainer(max_steps=3).fit(module, data())
    assert modules[0].effective_lr == pytest.approx(modules[1].effective_lr)
    found = Tuner(trainer(max_steps=5)).lr_find(ResidualTranslator(6, [8]), data(), max_lr=1e4, num_training=30)
    assert found.results["loss"][-1] > 2 * found.results["loss"][10] and found.results["lr"][-1] > 10


def test_lightning_cli_builds_the_optimiser_and_the_settings_are_logged(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["any"])
    model = {
        "dim": 6,
        "hidden": [8],
        "optimizer": {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.02}},
        "scheduler": {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 2, "gamma": 0.5}},
    }
    Path("run.yaml").write_text(yaml.safe_dump({"model": model}))
    cli = LightningCLI(
        ResidualTranslator,
        args=["--config", "run.yaml"],
        run=False,
        seed_everything_default=False,
        auto_configure_optimizers=False,
    )
    fitter = trainer(max_steps=4, logger=CSVLogger("logs", "", ""), log_every_n_steps=1)
    fitter.fit(cli.model, data())
    assert isinstance(fitter.optimizers[0], Adam) and cli.model.controller.state.applied_lr == 0.01
    assert yaml.safe_load(Path("logs/hparams.yaml").read_text()).items() >= {"hidden": [8], "slicer": "sw"}.items()


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "bf16-true", "16-true", "scaler"])
@pytest.mark.parametrize("kind", ["translator", "standard", "optimal", "generator", "flow", "dataset flow"])
def test_every_module_trains_under_every_precision(kind, precision):
    labels = torch.arange(300) % 2
    module = {
        "translator": lambda: ResidualTranslator(6, [16]),
        "standard": lambda: ResidualTranslator(6, [16], preset="standard"),
        "optimal": lambda: ResidualTranslator(6, [16], preset="optimal"),
        "generator": lambda: SWGenerator(6, [16], preset="standard"),
        "flow": lambda: ParticleFlow(X, Y),
        "dataset flow": lambda: DatasetFlow(X[:300], labels, Y, labels, num_slices=20),
    }[kind]()
    scaler = {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))]}
    seen = []  # validation may undo the training at its end
    watch = LambdaCallback(
        on_train_batch_start=lambda *_: seen.append([one.detach().clone() for one in module.parameters()])
    )
    fitter = trainer(max_steps=20, callbacks=[watch], **scaler if precision == "scaler" else {"precision": precision})
    fitter.fit(module, None if "flow" in kind else data(kind == "generator"))
    result = module.particles if "flow" in kind else module.sample(300) if kind == "generator" else module.predict(X)
    assert sliced_wasserstein(result.float(), Y) < 0.15 * sliced_wasserstein(X, Y) and module.back_offs == 0
    assert any((old != new).any() for old, new in zip(seen[0], seen[-1], strict=True))


def test_the_curvature_is_the_same_in_half_precision():
    modules = [ResidualTranslator(network=network(), seed=0) for _ in "ab"]
    for module, precision in zip(modules, ("32-true", "bf16-true"), strict=True):
        trainer(max_steps=1, precision=precision).fit(module, data())
    assert modules[1].effective_lr == pytest.approx(modules[0].effective_lr, rel=0.02)


@pytest.mark.parametrize("stopped_early", [False, True])
@pytest.mark.parametrize("policy", ["stop", "back_off"])
def test_a_blow_up_at_the_last_update_is_noticed(policy, stopped_early):
    module = ResidualTranslator(network=network(), lr=0.05, on_divergence=policy)

    def spoil(fitter, *_):
        for weight in module.parameters() if fitter.global_step == 6 else []:
            weight.grad *= 1e8

    def stop(fitter, *_):
        fitter.should_stop = stopped_early and fitter.global_step == 7

    fitter = trainer(
        max_steps=99 if stopped_early else 7,
        callbacks=[LambdaCallback(on_before_optimizer_step=spoil, on_train_batch_end=stop)],
    )
    if policy == "stop":
        with pytest.raises(DivergenceError, match="by step 7"):
            fitter.fit(module, data())
    else:
        fitter.fit(module, data())
        assert module.back_offs == 1 and module.predict(X).abs().max() < 20


def test_a_run_too_brief_to_warm_up_stays_below_the_edge_of_stability():
    for seed in range(6):
        torch.manual_seed(seed)
        losses = []
        watcher = LambdaCallback(on_train_batch_end=lambda *given, losses=losses: losses.append(given[2]["loss"]))
        trainer(max_steps=40, callbacks=[watcher]).fit(ResidualTranslator(6, [8]), data())
        assert max(losses[6:]) < 0.3 * losses[0]


def spawned(strategy):
    module, essf, monitor = ResidualTranslator(6, [8]), ESSFCallback(), DistanceMonitor(X[:40], Y[:40])
    watchers = [EarlyStopping("w2"), ModelCheckpoint("best", monitor="w2")]
    trainer(
        max_steps=40, devices=2, strategy=strategy, callbacks=[essf, monitor, *watchers], enable_checkpointing=True
    ).fit(module, data())
    measured = monitor.measure(module)
    assert module.effective_lr > 0 and 4 < essf.effective_dim <= 6 and measured["w2"] < measured["w2_start"]
    assert len(list(Path("best").glob("*.ckpt"))) == 1


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_the_parent_of_spawned_workers_gets_their_results(strategy):
    """In a process of its own, since a fork of one that has used OpenMP can hang."""
    script = f"import runpy; runpy.run_path({__file__!r})['spawned']({strategy!r})"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_sorted_loader_gets_a_warning(shuffle, recwarn):
    by_class = Y + 4 * (torch.arange(300) // 100)[:, None]
    loader = DataLoader(TensorDataset(X[:300], by_class), 30, shuffle)
    trainer(max_epochs=2).fit(ResidualTranslator(6, [8]), loader)
    assert sum("shuffling" in str(warning.message) for warning in recwarn) == (not shuffle)
