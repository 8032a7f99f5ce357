"""The default method keeps Lightning's contract: the loader decides the rows, and every checkpoint is a model."""

from dataclasses import replace
from itertools import cycle

import lightning.pytorch
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from support import trainer
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from sw_lightning import ResidualTranslator, SWGenerator
from sw_lightning.callbacks import DistanceMonitor
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.modules import TRANSLATOR_PRESETS, _rows
from sw_lightning.stages import Stage

X, Y = torch.randn(2, 600, 3, generator=torch.Generator().manual_seed(0))
COUNTS = torch.cat([Y[:, :2], (2 * Y[:, 2:].exp()).round()], dim=1)


def chain(**settings):
    return ResidualTranslator(3, [8], **{"preset": "chain", "seed": 0} | settings)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return cycle(self.rows)


class Rescaled(CloudsDataModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0], batch[1] + 5


def plus_five(rows):
    return torch.stack(rows) + 5


@pytest.mark.parametrize("way", ["sampler", "collation", "hook", "stream", "workers"])
def test_the_map_is_fitted_to_the_rows_that_training_gets(way, monkeypatch, messages):
    monkeypatch.setattr(_rows, "_MOST_ROWS", 2000)
    target = {
        "sampler": lambda: DataLoader(torch.cat([Y + 5, Y - 5]), 50, sampler=SubsetRandomSampler(range(600))),
        "collation": lambda: DataLoader(Y, 50, shuffle=True, collate_fn=plus_five),
        "stream": lambda: DataLoader(Stream(Y + 5), 4),
        "workers": lambda: DataLoader(Y + 5, 50, shuffle=True, num_workers=1, persistent_workers=True),
    }
    data = Rescaled(X, Y) if way == "hook" else [DataLoader(X, 50, shuffle=True), target[way]()]
    (fitter := trainer(max_steps=3)).fit(module := chain(), data)
    made = module.predict(X)
    assert (fitter.global_step, fitter.current_epoch) <= (3, 1)
    assert made.mean(0).tolist() == pytest.approx([5] * 3, abs=0.2)
    assert made.std(0).tolist() == pytest.approx([1] * 3, abs=0.2)
    assert any("read only" in line for line in messages) == (way == "stream")


def test_a_loader_that_can_be_read_only_once_is_refused_by_name():
    with pytest.raises(ValueError, match="only once"):
        trainer(max_steps=3).fit(chain(), zip(X.split(50), Y.split(50), strict=True))


def test_validation_rows_and_far_rows_are_in_no_batch_of_a_plain_loader():
    x = X.clone()
    x[7] = 1e6
    module, seen = chain(), set()
    standard = module.learner.standard
    module.learner.standard = lambda batch: seen.update(batch.source[:, 0].tolist()) or standard(batch)
    trainer(max_epochs=3).fit(module, DataLoader(TensorDataset(x, Y), 100, shuffle=True))
    assert 1e6 not in seen
    assert len(seen) == 599 - round(0.15 * 599)


def stop_at_epoch_end():
    return LambdaCallback(
        on_train_epoch_end=lambda fitter, _: setattr(fitter, "should_stop", fitter.current_epoch == 1)
    )


@pytest.mark.parametrize("ending", ["steps", "epochs", "early stopping", "after the checkpoint", "time"])
def test_whatever_ends_a_run_its_last_checkpoint_is_the_modules_map(ending):
    saver = ModelCheckpoint("saved", **{"every_n_train_steps": 3} if ending == "after the checkpoint" else {})
    limits, callbacks = {
        "steps": ({"max_steps": 5}, []),
        "epochs": ({"max_epochs": 2}, []),
        "early stopping": ({"max_epochs": 9}, [EarlyStopping("val_loss", min_delta=1e9, patience=1)]),
        "after the checkpoint": ({"max_epochs": 9}, [stop_at_epoch_end()]),
        "time": ({"max_epochs": 2, "max_time": {"seconds": 1e-3}}, []),
    }[ending]
    fitter = trainer(callbacks=[*callbacks, saver], enable_checkpointing=True, limit_val_batches=1, **limits)
    fitter.fit(module := chain(), CloudsDataModule(X, COUNTS, steps_per_epoch=3))
    made = module.predict(X)
    assert (made[:, 2] % 1 == 0).all()
    assert torch.equal(ResidualTranslator.load_from_checkpoint(saver.best_model_path).predict(X), made)


def test_an_earlier_checkpoint_is_the_map_that_was_measured_at_its_step():
    measured = {}
    watch = LambdaCallback(
        on_validation_epoch_end=lambda one, module: measured.update({one.global_step: module.predict(X)})
    )
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1)
    fitter = trainer(max_epochs=3, callbacks=[watch, saver], enable_checkpointing=True, limit_val_batches=1)
    fitter.fit(chain(), CloudsDataModule(X, COUNTS, steps_per_epoch=3))
    for step in (3, 6, 9):
        assert torch.equal(
            ResidualTranslator.load_from_checkpoint(f"saved/step={step}.ckpt").predict(X), measured[step]
        )
    state = torch.load("saved/step=9.ckpt", weights_only=True)["state_dict"]
    assert sum(key.endswith("clock.weight") for key in state) == 2


def test_the_last_stages_wait_for_min_epochs():
    fits = []

    class Counted(Stage):
        def fit(self, training, validation):
            fits.append(1)
            return False

    module = chain(preset=replace(TRANSLATOR_PRESETS["standard"], name="counted", after=[Counted]))
    stopper = EarlyStopping("val_loss", min_delta=1e9, patience=1)
    trainer(min_epochs=6, max_epochs=50, callbacks=[stopper], limit_val_batches=1).fit(module, CloudsDataModule(X, Y))
    assert len(fits) == 1


def test_a_generator_passes_the_sanity_check_and_a_plain_trainer_is_told_what_was_kept(messages):
    trainer(max_steps=2, limit_val_batches=1).fit(
        module := SWGenerator(3, [8], preset="chain"), CloudsDataModule(target=Y)
    )
    (said,) = (line for line in messages if line.startswith("SWGenerator:"))
    assert "Gaussian mixture" in said
    assert ("without the network" in said) == module.learner.is_network_left_out


def test_the_monitors_start_is_from_before_any_fitting():
    (fitter := trainer(max_steps=2, callbacks=[DistanceMonitor()])).fit(chain(), CloudsDataModule(X, Y + 10))
    assert fitter.callback_metrics["w2_start"] == pytest.approx(10 * 3**0.5, rel=0.05)


def test_large_columns_stay_finite_under_float16():
    data = CloudsDataModule(1e5 * X, 1e5 * COUNTS)
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    (fitter := trainer(max_epochs=1, limit_val_batches=1, plugins=[plugin])).fit(module := chain(), data)
    assert fitter.callback_metrics["val_loss"].isfinite()
    assert fitter.predict(module, data)[0].isfinite().all()


def test_weight_averaging_follows_a_plain_network_and_is_refused_for_the_chain():
    averaging = getattr(lightning.pytorch.callbacks, "EMAWeightAveraging", None) or pytest.skip("Lightning is too old")
    trainer(max_steps=5, callbacks=[averaging()]).fit(module := chain(preset="standard"), CloudsDataModule(X, Y + 3))
    assert module.predict(X).mean() == pytest.approx(3, abs=0.2)
    with pytest.raises(ValueError, match="weight averaging cannot follow"):
        trainer(max_steps=5, callbacks=[averaging()]).fit(chain(), CloudsDataModule(X, Y))


def test_the_papers_preset_names_a_batch_that_is_not_the_papers(messages):
    trainer(max_steps=2).fit(chain(preset="paper"), CloudsDataModule(X, Y))
    assert sum("batches of 2,048 rows, and these have 256" in line for line in messages) == 1
