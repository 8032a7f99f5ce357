"""Classes and kept numbers reach the network, and rows are matched only with rows that are alike in them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from support import command, on_ranks, trainer
from torch.utils.data import DataLoader, TensorDataset

from sw_lightning import ResidualTranslator, SWGenerator, Translator
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.trained import export

PLACES, SPREADS = torch.tensor([[0.0, 0], [6, 0], [0, 6]]), torch.tensor([1.0, 0.4, 0.7])


def classes(turn, shares=(1.0, 1, 1), count=1500):
    """Each class takes the place and the spread of the one ``turn`` after it. One then also has two humps."""
    labels = torch.multinomial(torch.tensor(shares), count, replacement=True)
    noise = torch.randn(count, 2)
    if turn:
        noise[:, 0] = torch.where(labels == 2, 0.95 * noise[:, 0].sign() + 0.3 * torch.randn(count), noise[:, 0])
    return PLACES[(labels + turn) % 3] + SPREADS[(labels + turn) % 3, None] * noise, labels


def loaders(*sides):
    return [DataLoader(TensorDataset(*side), 100, shuffle=True) for side in sides]


def translated_by_class():
    network_alone = replace(ResidualTranslator.presets["chain"], stand_in=(), after=())
    module = ResidualTranslator(2, preset=network_alone, num_classes=3, seed=0)
    trainer(max_steps=50).fit(module, loaders(classes(0), classes(1, (3.0, 1, 2))))
    rows, labels = classes(0, count=3000)
    return module.predict(rows, labels), labels


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_class_goes_to_its_own_target(ranks):
    made, labels = translated_by_class() if ranks == 1 else on_ranks(translated_by_class, 2)[1]
    for label in range(3):
        torch.testing.assert_close(made[labels == label].mean(0), PLACES[(label + 1) % 3], atol=0.25, rtol=0)
        assert made[labels == label].std(0).tolist() == pytest.approx([SPREADS[(label + 1) % 3].item()] * 2, rel=0.25)
    between_the_humps = made[labels == 2, 0].abs() < 0.4
    assert between_the_humps.float().mean() < 0.2  # a Gaussian has 0.31 there


@pytest.mark.parametrize("preset", ["small", "standard", "optimal"])
def test_the_other_presets_take_classes_and_save_and_export(preset):
    (x, a), (y, b) = classes(0), classes(1)
    module, fitter = ResidualTranslator(2, [8], preset=preset, num_classes=3), trainer(max_steps=3)
    fitter.fit(module, CloudsDataModule(x, y, contexts=[a, b]))
    made = module.predict(x, a)
    torch.testing.assert_close(made[a == 0].mean(0), PLACES[1], atol=0.4, rtol=0)
    fitter.save_checkpoint("a.ckpt", weights_only=False)
    assert torch.equal(ResidualTranslator.load_from_checkpoint("a.ckpt").predict(x, a), made)
    export(module, "a.pt2")
    torch.testing.assert_close(torch.export.load("a.pt2").module()(x, a), made)


def test_the_chain_generates_by_class():
    trainer(max_steps=30).fit(module := SWGenerator(2, preset="chain", num_classes=3), *loaders(classes(1)))
    for label in range(3):
        torch.testing.assert_close(module.sample(500, labels=label).mean(0), PLACES[(label + 1) % 3], atol=0.35, rtol=0)


def test_a_missing_or_unknown_class_is_named():
    def fit(*sides):
        trainer(max_steps=1).fit(ResidualTranslator(2, [8], preset="chain", num_classes=3), loaders(*sides))

    with pytest.raises(ValueError, match="class 2, and the target has none"):
        fit(classes(0), classes(1, (1.0, 1, 0)))
    with pytest.raises(ValueError, match="class 7 is unknown"):
        fit(classes(0), (torch.randn(50, 2), torch.full((50,), 7)))
    with pytest.raises(ValueError, match="give each row's label"):
        ResidualTranslator(2, [8], num_classes=3).predict(torch.zeros(4, 2))
    with pytest.raises(ValueError, match="contexts 5"):
        CloudsDataModule(*torch.randn(2, 50, 2), contexts=[torch.zeros(5)] * 2).train_dataloader()


def test_labels_that_are_ignored_are_mentioned_once(messages):
    trainer(max_steps=3).fit(ResidualTranslator(2, [8]), loaders(classes(0), classes(1)))
    assert sum("labels are ignored" in line for line in messages) == 1


def test_a_target_that_bends_with_a_kept_number_is_matched_in_each_quarter():
    rng = np.random.default_rng(0)
    source, target = (
        pd.DataFrame(rng.normal(size=(2500, 2)), columns=["x", "y"]).assign(t=rng.random(2500)) for _ in "ab"
    )
    target["x"] += 3 * np.cos(3 * np.pi * target.t)
    target["y"] *= 0.3 + 6 * (target.t - 0.5) ** 2
    translator = Translator(keep=["t"], steps=80, progress=False).fit(source, target)
    moved = translator.transform(source)
    got, wanted = (rows.groupby((4 * rows.t).astype(int)).agg({"x": "mean", "y": "std"}) for rows in (moved, target))
    np.testing.assert_allclose(got, wanted, atol=0.25)

    translator.save("run")
    source.to_csv("new.csv", index=False)
    command("apply", "run", "--input", "new.csv", "--output", "moved.csv")
    np.testing.assert_allclose(pd.read_csv("moved.csv"), moved, atol=1e-4)
    command("export", "run", "--output", "run.pt2", "--with-context")
    exported = torch.export.load("run.pt2").module()(*torch.tensor(source.to_numpy()).float().split(2, dim=1))
    np.testing.assert_allclose(exported, moved[["x", "y"]], atol=1e-3)
