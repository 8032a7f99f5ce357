"""``begin`` and ``finish``, with no Trainer, and what an effort buys."""

import ast
import inspect
from dataclasses import replace

import pytest
import torch
from scipy.stats import wasserstein_distance
from support import trainer

from sw_lightning import GaussianMap, ResidualTranslator, SlicedWassersteinLoss, Translator
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.fitting import TRANSLATOR_PRESETS, Learner, Teaching, begin, finish
from sw_lightning.maps import Translation
from sw_lightning.stages import Batch, _subspace

CHAIN = TRANSLATOR_PRESETS["chain"]


def humps(count, dim=4):
    x, y = torch.randn(2, count, dim)
    y[:, 0] = 0.3 * y[:, 0] + 2 * y[:, 1].sign()
    return x, y


def test_a_hand_written_loop_between_begin_and_finish_fits_a_good_map():
    (x, y), (new, real) = humps(2000), humps(3000)
    # Teaching is so brief that the loop must do most of the work.
    learner = Learner(replace(CHAIN, teaching=Teaching(steps=60), stand_in=(), after=()), Translation(4))
    training, validation = Batch(x, y).split()
    begun = begin(learner, training, validation)
    taught = learner.map.predict(new)
    loss, optimizer = SlicedWassersteinLoss(), torch.optim.SGD(learner.body.parameters(), 0.01, momentum=0.9)
    for step in range(150):
        optimizer.zero_grad()
        loss(*begun.clouds(training.sample(256, str(step)), step)[:2]).backward()
        optimizer.step()
    made = finish(begun, 150).predict(new)
    linear, before, after = (
        wasserstein_distance(rows[:, 0], real[:, 0]) for rows in (GaussianMap(x, y)(new), taught, made)
    )
    assert after < 0.4 * linear
    assert after < 0.6 * before


@pytest.mark.parametrize("function", [begin, finish])
def test_the_fit_fits_on_a_screen(function):
    (definition,) = ast.parse(inspect.getsource(function)).body
    assert definition.end_lineno < 40


def test_a_default_run_finds_principal_axes_at_most_four_times(monkeypatch):
    calls, find = [], _subspace.principal_axes
    monkeypatch.setattr(_subspace, "principal_axes", lambda *given: calls.append(1) or find(*given))
    Translator(steps=3, progress=False).fit(*humps(600))
    assert 2 <= len(calls) <= 4


def test_few_rows_in_many_dimensions_are_smoothed_and_gain_by_it():
    x, y, new, real = torch.randn(4, 500, 24)
    gaps = []
    for smoothings in ((0.0,), (0.0, 0.8)):
        teaching = Teaching(steps=900, steps_per_row=9, smoothings=smoothings)
        learner = Learner(replace(CHAIN, before=(), teaching=teaching, stand_in=()), Translation(24), [96] * 3)
        begin(learner, *Batch(x, y).split(0.3))
        gaps.append(abs(learner.map.predict(new).var() - real.var()))
    assert learner.choices.smoothing == 0.8
    assert gaps[1] < gaps[0]


@pytest.mark.parametrize("effort", [2, 8, 27])
def test_an_effort_multiplies_the_arithmetic_by_about_itself_and_adds_no_step(effort):
    def work(method):
        layers = sum(width**2 for width in method.hidden_widths(512))
        return torch.tensor([layers * method.batch_size * method.passes, layers * method.teaching.batch_size])

    grown = CHAIN.with_effort(effort)
    assert (work(grown) / work(CHAIN)).tolist() == pytest.approx([effort ** (4 / 3), effort], rel=0.15)
    assert (grown.steps, grown.teaching.steps) == (CHAIN.steps, CHAIN.teaching.steps)


def test_the_effort_is_one_on_a_cpu_and_more_on_gpus_and_a_checkpoint_keeps_it():
    assert [CHAIN.default_effort(*where) for where in (("cpu", 4), ("cuda", 1), ("cuda", 4))] == [1, 8, 16]
    data = CloudsDataModule(*humps(200))
    (fitter := trainer(max_steps=1)).fit(module := ResidualTranslator(4, preset="chain", effort=64), data)
    fitter.save_checkpoint("wide.ckpt", weights_only=False)
    trainer(max_steps=2).fit(resumed := ResidualTranslator(4, preset="chain"), data, ckpt_path="wide.ckpt")
    assert module.network.first.out_features == resumed.network.first.out_features == 2 * CHAIN.hidden_widths(4)[0]
    assert resumed.hparams["effort"] == 64
    with pytest.raises(ValueError, match="effort must be a finite number above 0"):
        ResidualTranslator(4, preset="chain", effort=0)


def test_a_network_that_cannot_help_is_left_out_before_its_sw_steps(messages):
    method = replace(CHAIN, teaching=Teaching(steps=1), after=())
    translator = Translator(preset=method).fit(*humps(1500))
    assert translator.summary_["steps"] == 1
    assert "without the network" in " ".join(messages)
