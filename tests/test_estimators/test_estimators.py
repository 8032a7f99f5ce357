"""Translator, Synthesizer and Report."""

import logging
import os
import random
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from support import ROOT, command, recipe, refusal

from sw_lightning import Report, Slicer, Synthesizer, Translator, load
from sw_lightning.modules import TRANSLATOR_PRESETS
from sw_lightning.stages import Stage
from sw_lightning.trained import export

QUICK = {"steps": 20, "hidden": [8], "batch_size": 32, "accelerator": "cpu"}
FLAGS = ("--steps", 20, "--hidden", 8, "--batch-size", 32)


def lab(seed, count=150):
    values = (np.random.default_rng(seed).gamma(2 + seed, size=(count, 2)) * [1, 50]).round(3)
    return pd.DataFrame({"dose": values[:, 0], "sample": [f"s{i}" for i in range(count)], "<response>": values[:, 1]})


@pytest.fixture(scope="module")
def fitted():
    return Translator(**QUICK).fit(lab(0, 240), lab(1, 240)[["<response>", "dose"]])


def test_python_and_the_command_give_the_same_map_and_report(fitted, capsys):
    lab(0, 240).to_csv("a.csv", index=False)
    lab(1, 240).to_csv("b.csv", index=False)
    recipe("translate", "--source", "a.csv", "--target", "b.csv", *FLAGS)
    theirs = Translator.load("out")
    assert (
        theirs.transform(lab(2)).equals(fitted.transform(lab(2)))
        and theirs.report_.qualities == fitted.report_.qualities
    )
    assert str(theirs.report_) in capsys.readouterr().out and theirs.steps == 20


def test_rows_come_back_as_they_were_given(fitted):
    frame = lab(2).set_axis(range(300, 0, -2))[["<response>", "sample", "dose"]]
    moved, plain = fitted.transform(frame), frame[["dose", "<response>"]].to_numpy()
    assert moved.index.equals(frame.index) and list(moved) == list(frame) and moved["sample"].equals(frame["sample"])
    assert fitted.transform(lab(0)).dose.mean() == pytest.approx(lab(1).dose.mean(), rel=0.1)
    array, tensor = fitted.transform(plain), fitted.transform(torch.tensor(plain).float())
    assert (array.dtype, tensor.dtype) == (np.float64, torch.float32)
    assert np.array_equal(array, moved[["dose", "<response>"]]) and np.allclose(array, tensor, rtol=1e-6, atol=1e-5)
    assert np.array_equal(fitted.module_.predict(frame), tensor)
    with pytest.raises(ValueError, match="NaN"):
        fitted.transform(plain * np.nan)


def test_scikit_learns_conventions(fitted):
    fresh = clone(fitted)
    assert fresh.get_params() == fitted.get_params() and fitted.get_feature_names_out().tolist() == list(lab(0))
    with pytest.raises(NotFittedError):
        fresh.transform(lab(0))
    fresh.set_output(transform="pandas").fit(lab(0, 240), lab(1, 240))
    assert fresh.transform(lab(2)[["<response>", "sample", "dose"]]).equals(fitted.transform(lab(2)))


def test_a_saved_fit_is_a_run(fitted, capsys):
    fitted.save("out")
    lab(2).to_csv("new.csv", index=False)
    command("apply", "out", "--input", "new.csv", "--output", "moved.csv")
    pd.testing.assert_frame_equal(pd.read_csv("moved.csv"), fitted.transform(lab(2)))
    again = Translator.load("out")
    assert again.report_ == fitted.report_ and len(again.report_.plot().axes) == 5
    assert "<table" in again.report_._repr_html_()
    with pytest.raises(ValueError, match="already holds a run"):
        fitted.save("out")
    again.save("out", overwrite=True)
    assert torch.equal(load("out").predict(lab(2)), fitted.module_.predict(lab(2)))
    assert "fitted in Python" in refusal(capsys, "translate", "--resume")
    with pytest.raises(ValueError, match="is a run of translate"):
        Synthesizer.load("out")


@pytest.mark.parametrize("format", [1, 2])
def test_released_runs_open_and_can_be_saved_again(format):
    folder = ROOT / f"tests/fixtures/format-{format}"
    Translator.load(folder / "translate").save("out")
    translator = Translator.load("out")
    np.testing.assert_allclose(
        translator.transform(np.eye(2)), np.load(folder / "expected.npz")["translate"], atol=1e-5
    )
    assert translator.report_ is None if format == 1 else "untranslated" in str(translator.report_)


def state():
    logger = logging.getLogger("lightning.pytorch")
    streams = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    logs = logger.level, [list(handler.filters) for handler in logger.handlers], logging.getLogger("sw_lightning").level
    own = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return (
        streams,
        logs,
        torch.get_num_threads(),
        own,
        signal.getsignal(signal.SIGTERM),
        {*Path().iterdir()} - {Path("cache")},
    )


@pytest.mark.parametrize("devices", [1, 2])
def test_a_fit_leaves_the_caller_as_it_was_even_in_a_notebook(devices, fitted, monkeypatch, capfd):
    class Unimportable(Slicer):
        def scaling(self, ambient_dim, effective_dim, p):
            return effective_dim / ambient_dim

    monkeypatch.setattr("lightning.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True)
    before = state()
    own = Translator(**QUICK, slicer=Unimportable(), devices=devices, progress=False).fit(lab(0, 240), lab(1, 240))
    assert state() == before and not torch.distributed.is_initialized() and not capfd.readouterr().err
    pd.testing.assert_frame_equal(own.transform(lab(2)), fitted.transform(lab(2)), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("kind", [lambda frame: frame, np.asarray, lambda frame: torch.tensor(frame.to_numpy())])
def test_samples_are_of_the_kind_that_was_fitted(kind):
    rows = kind(lab(1)[["dose", "<response>"]])
    Synthesizer(**QUICK).fit(rows).save("out")
    maker = Synthesizer.load("out")
    first, second = maker.sample(500), maker.sample(500)
    assert type(first) is type(rows) and not np.array_equal(first, second)
    assert list(getattr(first, "columns", [])) == list(getattr(rows, "columns", []))
    assert np.array_equal(maker.sample(9, seed=1), maker.sample(9, seed=1))
    np.testing.assert_allclose(np.asarray(first).mean(0), np.asarray(rows).mean(0), rtol=0.15)


class Clip(Stage):
    name = "clipping"

    def __init__(self):
        super().__init__()
        self.register_buffer("bounds", torch.empty(0))

    def fit(self, training, validation):
        self.bounds = training.target.quantile(torch.tensor([0.02, 0.98]), dim=0)

    def forward(self, rows):
        return rows.clamp(self.bounds[0], self.bounds[1])


def test_a_method_of_ones_own_trains_saves_loads_and_exports():
    clipped, far = replace(TRANSLATOR_PRESETS["standard"], name="clipped", after=[Clip]), torch.full((3, 2), 1e4)
    Translator(preset=clipped, **QUICK).fit(lab(0), lab(1)).save("out")
    translator = Translator.load("out", clipped)
    assert 4 < translator.transform(far)[0, 0] < lab(1).dose.max()
    kept = ["Gaussian map", *["network"] * (translator.report_.kept_step > 0), "clipping"]
    assert [stage.name for stage in translator.report_.stages if stage.quality is not None] == kept
    export(translator.module_, "map.pt2")
    assert torch.equal(torch.export.load("map.pt2").module()(far), translator.transform(far))
    with pytest.raises(ValueError, match="your own preset"):
        load("out")


def test_validation_ends_training_unless_steps_are_given_and_a_resume_adds_none(capsys):
    np.save("a.npy", np.random.default_rng(0).normal(size=(100, 2)))
    flags = ("--source", "a.npy", "--target", "a.npy", "--hidden", 4, "--batch-size", 16, "--logger", "none")
    first, moved = recipe("translate", *flags), np.load("out/translated.npy")
    assert first["steps"] < 1000 and "Stopped at step" in capsys.readouterr().out
    assert recipe("translate", "--resume")["steps"] == first["steps"] and np.array_equal(
        np.load("out/translated.npy"), moved
    )
    assert recipe("translate", "--resume", "--steps", first["steps"] + 250)["steps"] == first["steps"] + 250


def test_the_report_hides_nothing():
    rng = np.random.default_rng(0)
    source, target = (pd.DataFrame(rng.poisson(mean, (700, 3)), columns=list("abc")) for mean in (6, 6.1))
    target.loc[5, "b"] = 10**6
    summary = Translator(preset="standard", kinds=["none"], **QUICK).fit(source, target).summary_
    assert summary["c2st"] == summary["c2st_columns"] > 0.7 and summary["c2st_components"] < summary["c2st"]
    said = str(Report.read(summary))
    assert "1,000,000 in column b" in said and "worse than the untranslated rows in C2ST" in said
    assert "No baseline" not in said and "start" in summary["worse_than"]
