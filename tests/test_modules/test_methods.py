"""Each part of each preset does something, and weights count in all of them."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from support import trainer
from torch.utils.data import DataLoader, TensorDataset

from sw_lightning import ResidualTranslator, SWGenerator
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.fitting import Learner, begin
from sw_lightning.maps import Translation
from sw_lightning.modules import TRANSLATOR_PRESETS, Stopping, Teaching
from sw_lightning.stages import Batch

PAPER, STANDARD = TRANSLATOR_PRESETS["paper"], TRANSLATOR_PRESETS["standard"]
X, Z = torch.randn(2, 400, 3, generator=torch.Generator().manual_seed(0))
Y = (Z + 1.5 * torch.tanh(3 * Z)) * torch.tensor([1, 2, 4]) + 3
WITHOUT = {
    "start": {"coordinates": PAPER.coordinates},
    "layer norm": {"network": STANDARD.with_features["network"]},
    "batch norm": {"network": STANDARD.network},
    "spread at the start": {"network": PAPER.network},
    "teaching": {"teaching": None},
    "smoothing": {"teaching": Teaching(smoothings=(0.0,))},
    "features": {"features": 0},
    "blur": {"teaching": Teaching(blur=0.0)},
    "penalty": {"penalty": None},
    "momentum": {"momentum": 0.0},
    "slices": {"num_slices": 50},
    "Adam": {"adam": None},
    "learned features": {"slicer": "sw", "with_features": {}, **STANDARD.with_features},
    "wide noise": {"noise_dim": PAPER.noise_dim},
    "validation": {"validation": 0.0},
    "settings for features": {"with_features": {}},
}
PARTS = [
    *(
        (ResidualTranslator, "chain", part)
        for part in ("teaching", "smoothing", "features", "blur", "momentum", "slices")
    ),
    *(
        (ResidualTranslator, "standard", part)
        for part in ("start", "layer norm", "penalty", "momentum", "slices", "validation")
    ),
    *((ResidualTranslator, "optimal", part) for part in ("penalty", "Adam", "slices", "validation")),
    *((ResidualTranslator, preset, part) for preset in ("small", "paper") for part in ("batch norm",)),
    *((SWGenerator, "standard", part) for part in ("start", "learned features", "settings for features", "wide noise")),
    *((SWGenerator, preset, part) for preset in ("small", "paper") for part in ("spread at the start",)),
]


@cache
def outputs(kind, preset, part=None):
    torch.manual_seed(0)
    x, y = X.repeat(1, 3) + torch.randn(400, 9), Y.repeat(1, 3) + torch.randn(400, 9)
    module = kind(9, [8, 8], preset=replace(kind.presets[preset], stand_in=(), **WITHOUT.get(part, {})), seed=0)
    inputs, made = torch.randn(5, getattr(module, "noise_dim", 9), generator=torch.Generator().manual_seed(0)), []
    watch = LambdaCallback(on_train_batch_end=lambda *_: made.append(module(inputs).detach()))
    data = CloudsDataModule(None if kind is SWGenerator else x, y, batch_size=32)
    trainer(max_steps=4, callbacks=[watch]).fit(module, data)
    return made[2]  # before validation may turn the weights down


@pytest.mark.parametrize(("kind", "preset", "part"), PARTS)
def test_taking_a_part_out_changes_the_trained_map(kind, preset, part):
    assert (outputs(kind, preset, part) - outputs(kind, preset)).abs().max() > 1e-5


def started(preset, hidden):
    """The loss's clouds as a function of a batch, and the learner, with nothing taught."""
    learner = Learner(replace(TRANSLATOR_PRESETS[preset], teaching=None), Translation(3), hidden)
    return begin(learner, Batch(X, Y), None).clouds, learner


def test_the_standard_objective_is_whitened_sw_and_displacement():
    clouds, learner = started("standard", [4])
    pair = clouds(Batch(X, Y))
    torch.testing.assert_close(pair.y.var(0), torch.ones(3), atol=0.02, rtol=0)
    unit = (Y - Y.mean(0)).square().mean()
    expected = 0.01 * ((learner.map.predict(X) - Y.mean(0)) - (X - X.mean(0))).square().mean() / unit
    assert pair.penalty.item() == pytest.approx(expected.item(), rel=1e-4)


def test_the_semi_dual_alone_moves_the_map_towards_the_optimal_one():
    (clouds, learner), best = started("optimal", [32, 32]), (X + 1.5 * torch.tanh(3 * X)) * torch.tensor([1, 2, 4]) + 3
    module = learner.map
    before, optimizer = (module(X) - best).square().mean().item(), torch.optim.Adam(module.parameters(), 1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        clouds(Batch(X, Y)).penalty.backward()
        optimizer.step()
    assert (module(X) - best).square().mean() < 0.75 * before


@pytest.mark.parametrize(("preset", "slicer", "kept"), [("standard", "sw", 0), ("standard", "learned", 1)])
def test_a_slightly_worse_score_wins_only_where_gains_may_be_unseen(preset, slicer, kept):
    module, scores = ResidualTranslator(3, [4], preset=preset, slicer=slicer), iter([1.0, 1.1])
    module.learner.method = replace(
        module.method, stopping=replace(module.method.stopping, measure=lambda *_: next(scores))
    )
    trainer(max_steps=1).fit(module, CloudsDataModule(X, Y))
    assert (
        module.learner.choices.kept_step == kept
        and (module.method.stopping == replace(Stopping(), measure=module.method.stopping.measure)) != kept
    )


@pytest.mark.parametrize("preset", TRANSLATOR_PRESETS)
def test_what_rows_of_weight_zero_hold_has_no_effect(preset):
    weights, results = (torch.arange(400) % 2).float(), []
    for filling in (4.0, -1e6):
        torch.manual_seed(0)
        x, y = (cloud.where(weights[:, None] > 0, filling) for cloud in (X, Y))
        loader = DataLoader(TensorDataset(x, y, weights, weights), 100, shuffle=True)
        trainer(max_steps=30).fit(module := ResidualTranslator(3, [8, 8], preset=preset, seed=0), loader)
        results.append(module.predict(X))
    torch.testing.assert_close(*results)


def test_the_semi_dual_counts_a_row_of_weight_two_twice():
    (clouds, learner), weights = started("optimal", [8]), 1 + (Y[:, 0] > 3).long()
    torch.nn.init.normal_(learner.body.network.readout, std=0.1)
    weighted, repeated = Batch(X, Y, target_weights=weights.float()), Batch(X, Y.repeat_interleave(weights, 0))
    torch.testing.assert_close(clouds(weighted).penalty, clouds(repeated).penalty)
    assert not torch.isclose(clouds(weighted).penalty, clouds(Batch(X, Y)).penalty, rtol=0.01)


def test_a_preset_gives_a_slicer_defaults_that_the_user_can_replace():
    def weight(**settings):
        return ResidualTranslator(3, slicer="Learned", **settings).loss.slicer.weight

    assert weight(preset="chain", slicer_options={"noise": 0.1}) == 0.001
    assert weight(preset="chain", slicer_options={"weight": 0.5}) == 0.5
    assert weight(preset="standard") == weight(preset="chain", network=torch.nn.Linear(3, 3)) == 0.05
