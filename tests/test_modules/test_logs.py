"""What modules and callbacks log and say is what happened."""

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from support import embedded, on_ranks, trainer
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, TensorDataset

from sw_lightning import DatasetFlow, ParticleFlow, ResidualTranslator, Slicer, SWGenerator, sliced_wasserstein
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback
from sw_lightning.datamodules import CloudsDataModule

X, Y = torch.randn(2, 900, 4, generator=torch.Generator().manual_seed(0))
Y = Y + 5


def logs(module, data=None, *callbacks, **settings):
    logger = CSVLogger("logs", "", "")
    settings = {"max_steps": 30, "log_every_n_steps": 10, "limit_val_batches": 1} | settings
    trainer(logger=logger, callbacks=list(callbacks), **settings).fit(module, data)
    return pd.read_csv("logs/metrics.csv").groupby("step").last()


CASES = {
    "chain": lambda: (ResidualTranslator(4, [8], preset="chain"), CloudsDataModule(X, Y)),
    "no validation loader": lambda: (
        ResidualTranslator(4, [8], preset="standard"),
        DataLoader(TensorDataset(X, Y), 90, True),
    ),
    "generator": lambda: (SWGenerator(4, [8], preset="chain"), CloudsDataModule(target=Y)),
    "flow": lambda: (ParticleFlow(X, Y), None),
    "dataset flow": lambda: (DatasetFlow(X, torch.arange(900) % 2, Y, torch.arange(900) % 2, num_slices=20), None),
}


@pytest.mark.parametrize("case", CASES)
def test_w2_is_logged_from_before_any_fitting_beside_doing_nothing_and_real_rows(case):
    found = logs(*CASES[case]())
    assert found.w2[0] == found.w2_start[30] == pytest.approx(10, rel=0.08)
    assert found.w2[30] == pytest.approx(found.w2_floor[30], rel=0.4)
    assert found.applied_lr.max() > 0


def test_training_rows_are_never_logged_as_held_out_and_logging_changes_no_weight():
    def fitted(**settings):
        torch.manual_seed(0)
        module = ResidualTranslator(4, [8], seed=0)
        trainer(max_steps=12, log_every_n_steps=1, **settings).fit(module, DataLoader(TensorDataset(X, Y), 90, True))
        return module.network.state_dict()

    torch.testing.assert_close(fitted(logger=CSVLogger("logs", "", "")), fitted(), rtol=0, atol=0)
    assert {"train_w2", "w2"} & set(pd.read_csv("logs/metrics.csv")) == {"train_w2"}


@pytest.mark.parametrize("lr", ["auto", 0.002])
def test_the_logged_rate_is_the_one_that_moved_the_weights(lr):
    module, steps, essf = ResidualTranslator(40, [8], lr=lr), [], ESSFCallback()
    bias = module.network[-1].bias
    watch = LambdaCallback(on_before_optimizer_step=lambda *_: steps.append((bias.detach().clone(), bias.grad.clone())))
    data = CloudsDataModule(embedded(500, 2, 40), embedded(500, 2, 40) + 1)
    found = logs(module, data, essf, watch, monitor := LearningRateMonitor("step"))
    assert found.applied_lr[10] == pytest.approx(
        float((steps[9][0] - steps[10][0]).norm() / steps[9][1].norm()), rel=1e-3
    )
    assert (essf.multiplier == 1) == (lr == "auto")
    assert monitor.lrs["lr-SGD"][1] * essf.multiplier == pytest.approx(found.applied_lr[20], rel=0.15)


def test_settings_are_logged_with_a_users_slicer_and_plain_keys():
    class Mine(Slicer):
        pass

    module = ResidualTranslator(4, [4], slicer=Mine(), keep={"age (years)": None})
    logs(module, CloudsDataModule(X, Y, contexts=[X[:, :1], X[:, :1]]), max_steps=1)
    with open("logs/hparams.yaml") as file:  # noqa: PTH123
        assert yaml.safe_load(file).items() >= {"slicer": "Mine", "keep": {"age _years_": None}}.items()


class Linear(pl.LightningModule):
    """It learns rows of 4 dimensions in 100. ``weight`` gives the loss's factor at a step, and None skips that."""

    def __init__(self, weight=lambda step: 1, optimizer=lambda weights: torch.optim.SGD(weights, 0.1)):
        super().__init__()
        self.network, self.weight, self.optimizer = torch.nn.Linear(8, 100), weight, optimizer
        self.rows, self.batches = embedded(1000, 4, 100), 0

    def distance(self, count=128):
        return sliced_wasserstein(self.network(torch.randn(count, 8)), self.rows[torch.randint(1000, (count,))])

    def training_step(self, batch):
        self.batches += 1
        return None if (weight := self.weight(self.batches)) is None else weight * self.distance()

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


@pytest.mark.parametrize("start", [2, 8, 30])
def test_a_term_that_starts_late_is_found(start, caplog):
    with caplog.at_level("INFO"):
        trainer(max_steps=70, callbacks=[essf := ESSFCallback()]).fit(
            Linear(lambda step: 1 if step >= start else None), range(70)
        )
    assert essf.multiplier == pytest.approx(25, rel=0.15)
    assert ("found no SW term" in caplog.text) == (start == 30)


def test_a_weight_that_warms_up_is_no_divergence(messages):
    module = Linear(lambda step: min(1, 1e-3 * step**2))
    trainer(max_steps=60, callbacks=[ESSFCallback()]).fit(module, range(60))
    assert [line for line in messages if "diverge" in line] == []


@pytest.mark.parametrize("seed", range(3))
def test_the_automatic_rate_is_stable_on_a_stream_of_unknown_length(seed):
    torch.manual_seed(seed)
    before = (module := Linear()).distance(1000)
    trainer(max_epochs=1, callbacks=[ESSFCallback(lr="auto")]).fit(module, iter(range(80)))
    assert module.distance(1000) < 0.2 * before


def after_a_wild_step():
    def sharded(weights):
        return ZeroRedundancyOptimizer(weights, torch.optim.SGD, lr=0.1)

    module = Linear(lambda step: 1e7 if step == 13 else 1, sharded)
    trainer(max_steps=40, callbacks=[ESSFCallback()]).fit(module, range(40))
    return module.state_dict()


def test_the_guard_restores_all_shards_of_a_sharded_optimiser():
    first, second = on_ranks(after_a_wild_step, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert max(value.abs().max() for value in first.values()) < 2


class Manual(Linear):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.other = False, torch.nn.Linear(1, 1)

    def training_step(self, batch):
        for optimizer, loss in zip(self.optimizers(), (self.distance(), self.other.weight.square().sum()), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        self.log("own", loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.network.parameters(), 0.1), torch.optim.Adam(self.other.parameters())


def test_with_two_optimisers_curves_share_an_axis_and_the_announced_factor_is_applied(caplog):
    with caplog.at_level("INFO"):
        found = logs(Manual(), range(20), essf := ESSFCallback(), DistanceMonitor(), max_steps=-1, max_epochs=1)
    assert [found[key].last_valid_index() for key in ("own", "sw2", "essf/multiplier")] == pytest.approx(
        [19] * 3, abs=1
    )
    assert f"multiplied by {essf.multiplier:.3g}" in caplog.text


def test_the_guard_names_the_rate_that_it_leaves(messages):
    trainer(max_steps=30).fit(ResidualTranslator(4, [8], lr=1e4), CloudsDataModule(X, Y))
    assert any("0.5 of the learning rate" in line for line in messages)
