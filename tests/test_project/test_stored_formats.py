"""What earlier releases wrote keeps opening. The fixtures are never rewritten."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import ROOT, command, recipe, refusal

from sw_lightning import (
    DatasetFlow,
    Harmonizer,
    ParticleFlow,
    ResidualTranslator,
    SWGenerator,
    Synthesizer,
    Translator,
    load,
)

FIXTURES = ROOT / "tests" / "fixtures"
FORMATS = pytest.mark.parametrize("folder", [FIXTURES / f"format-{number}" for number in "123"], ids=list("123"))
MODULES = {"translate": ResidualTranslator, "generate": SWGenerator, "flow": ParticleFlow, "dataset-flow": DatasetFlow}


@FORMATS
@pytest.mark.parametrize("name", MODULES)
def test_a_checkpoint_gives_what_it_gave(name, folder):
    module = MODULES[name].load_from_checkpoint(folder / name / "checkpoints/last.ckpt", "cpu")
    with torch.no_grad():
        result = module.particles if "flow" in name else module.eval()(torch.eye(2))
    np.testing.assert_allclose(result.detach(), np.load(folder / "expected.npz")[name], rtol=1e-5, atol=1e-6)
    bare = MODULES[name](**module.hparams)
    bare.load_state_dict(torch.load(folder / name / "checkpoints/last.ckpt", weights_only=True)["state_dict"])
    torch.testing.assert_close(bare.state_dict(), module.state_dict())


@FORMATS
@pytest.mark.parametrize("name", MODULES)
def test_a_run_resumes_from_its_config(name, folder):
    shutil.copytree(folder / name, "out")
    shutil.copy(folder / "points.npz", ".")
    old, new = json.loads((folder / name / "summary.json").read_text()), recipe(name, "--resume", "--steps", 40)
    assert new["steps"] == 40 and new["sw2"] < new["sw2_start"] == old["sw2_start"]
    assert (
        set(old) - {"identities"} <= set(new) and (old["settings"] | {"steps": 40}).items() <= new["settings"].items()
    )


def test_a_later_format_is_refused_by_name():
    checkpoint = torch.load(FIXTURES / "format-2/flow/checkpoints/last.ckpt", weights_only=True)
    checkpoint["sw_lightning"]["format"] = 99
    torch.save(checkpoint, "later.ckpt")
    with pytest.raises(ValueError, match="format 99.*upgrade"):
        ParticleFlow.load_from_checkpoint("later.ckpt")


def test_the_rate_control_of_format_1_is_carried_over():
    path = FIXTURES / "format-1/translate/checkpoints/last.ckpt"
    old, module = torch.load(path, weights_only=True), ResidualTranslator.load_from_checkpoint(path, "cpu")
    new, progress = module.controller.state_dict(), old["sw_lightning"]["progress"]
    assert new["rule"]["network_curvature"] == progress["network_curvature"] and module.base_lr == progress["base_lr"]
    assert new["guard"]["rate_share"] == old["sw_lightning"]["guard"]["rate_share"]
    layer = old["state_dict"]["loss.slicer._extra_state"]["adam"]["layer"]
    assert torch.equal(module.loss.slicer._layer.weights.float(), layer.flatten())


def test_a_config_of_format_1_keeps_its_method():
    shutil.copy(FIXTURES / "format-1/points.npz", ".")
    assert recipe("flow", "--config", FIXTURES / "format-1/flow/config.yaml")["settings"]["raw_units"]
    old = json.loads((FIXTURES / "format-1/generate/summary.json").read_text())
    new = recipe("generate", "--config", FIXTURES / "format-1/generate/config.yaml", out="again")
    assert (new["kept_step"], new["settings"]["preset"]) == (None, old["settings"]["preset"])
    assert new["sw2_floor"] == pytest.approx(old["sw2_floor"], rel=1e-3)
    assert new["sw2"] < old["sw2"]  # so brief a run now gets a stable rate


def test_released_runs_on_tables_go_on_and_a_misread_is_named(capsys):
    shutil.copytree(FIXTURES / "format-1-tables", ".", dirs_exist_ok=True)
    assert recipe("translate", "--resume", "--steps", 4, out="plain")["columns"] == ["x", "y", "z"]
    arguments = ("gases", "--input", "gases_b.csv", "--output", "moved.csv")
    assert "choose with --columns" in refusal(capsys, "apply", *arguments)
    command("apply", *arguments, "--columns", "CO", "O3")
    assert (pd.read_csv("moved.csv") == pd.read_csv("gases_b.csv")).all().tolist() == [False, True, False]
    assert "--columns" in refusal(capsys, "translate", "--resume", "--steps", 4, out="gases")
    assert recipe("translate", "--resume", "--steps", 4, "--columns", "CO", "O3", out="gases")["steps"] == 4


def test_chains_and_harmonisers_of_format_3_give_what_they_gave():
    folder = FIXTURES / "format-3"
    expected = np.load(folder / "expected.npz")
    for estimator, name, table in ((Translator, "chain", "one.csv"), (Harmonizer, "harmonize", "two.csv")):
        moved = estimator.load(folder / name).transform(pd.read_csv(folder / table))
        np.testing.assert_allclose(moved[["x", "y"]][:20], expected[name], rtol=1e-4, atol=1e-5)
    made = load(folder / "chain-generator")(torch.eye(3)).detach()
    np.testing.assert_allclose(made, expected["chain-generator"], rtol=1e-4, atol=1e-5)


def test_a_generator_of_format_3_keeps_its_categories_and_its_gaps():
    folder = FIXTURES / "format-3"
    made = Synthesizer.load(folder / "mixed").sample(30, seed=0)
    pd.testing.assert_frame_equal(made, pd.read_csv(folder / "mixed_samples.csv"), check_dtype=False, atol=2e-3)
    assert made.x.isna().any() and set(made.kind) == {"a", "b"}


MORE = FIXTURES / "format-3-more"
TRANSLATORS = {"optimal": "blob", "free": "few", "learned": "blob", "wide": "wide"}


@pytest.mark.parametrize("name", TRANSLATORS)
def test_other_translators_of_format_3_give_what_they_gave(name):
    rows = torch.from_numpy(np.load(MORE / "points.npz")[TRANSLATORS[name]][:8]).float()
    module, expected = load(MORE / name), np.load(MORE / "expected.npz")
    np.testing.assert_allclose(module.predict(rows), expected[name], rtol=1e-4, atol=1e-4)
    bare = ResidualTranslator(**Translator.load(MORE / name).module_.hparams)
    bare.load_state_dict(torch.load(MORE / name / "checkpoints/last.ckpt", weights_only=True)["state_dict"])
    np.testing.assert_allclose(bare.predict(rows), expected[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["pictures", "color"])
def test_runs_on_pictures_of_format_3_give_what_they_gave(name):
    command("apply", MORE / name, "--input", MORE / "dark/1.png", "--output", "made.png")
    np.testing.assert_allclose(np.asarray(Image.open("made.png"), int), np.load(MORE / "expected.npz")[name], atol=1)


@pytest.mark.parametrize("name", [*TRANSLATORS, "pictures", "color"])
def test_other_runs_of_format_3_resume(name, capsys):
    shutil.copytree(MORE, ".", dirs_exist_ok=True)
    old = json.loads((MORE / name / "summary.json").read_text())
    new = recipe(old["recipe"], "--resume", "--steps", old["steps"] + 5, out=name)
    assert f"Resuming from step {old['steps']}" in capsys.readouterr().out
    assert new["sw2_start"] == pytest.approx(old["sw2_start"]) and new["sw2"] == pytest.approx(old["sw2"], rel=0.3)


def test_a_harmoniser_of_format_3_keeps_its_covariates_and_takes_a_new_batch():
    table, harmonizer = pd.read_csv(MORE / "labs.csv"), Harmonizer.load(MORE / "harmonize")
    moved = harmonizer.transform(table)[["x", "y", "visits"]].to_numpy(float)
    np.testing.assert_allclose(moved[::10], np.load(MORE / "expected.npz")["harmonize"], rtol=1e-4, atol=1e-4)
    assert harmonizer.report_.qualities["model"].explained < harmonizer.report_.qualities["start"].explained
    new = table[table.lab == "b"].assign(lab="d", y=lambda rows: rows.y + 2)
    assert harmonizer.partial_fit(new).transform(new).y.mean() == pytest.approx(np.nanmean(moved[:, 1]), abs=0.3)


def test_stored_stages_do_not_depend_on_the_preset(monkeypatch):
    module, rows = Translator.load(MORE / "learned").module_, torch.randn(5, 2)
    monkeypatch.setattr(ResidualTranslator, "presets", {"chain": replace(module.method, before=[], after=[])})
    (other := ResidualTranslator(**module.hparams)).load_state_dict(module.state_dict())
    assert torch.equal(other.predict(rows), module.predict(rows))
    assert len(other.map.operations) == 3


@pytest.mark.parametrize("name", ["taught", "sliced", "optimal", "harmonize", "generate"])
def test_runs_of_format_4_give_what_they_gave(name):
    folder = FIXTURES / "format-4"
    module = load(folder / name)
    if name == "generate":
        made = module(torch.eye(module.noise_dim)).detach()
    elif name == "taught":
        assert "network" in [operation.name for operation in module]
        made = module.predict(torch.eye(6))
    elif name == "harmonize":
        made = Harmonizer.load(folder / name).transform(pd.read_csv(folder / "labs.csv")[::20])[["x", "y", "z"]]
    else:
        made = Translator.load(folder / name).transform(pd.read_csv(folder / "one.csv"))
    np.testing.assert_allclose(made, np.load(folder / "expected.npz")[name], rtol=1e-3, atol=1e-3)


LATER = FIXTURES / "format-4-more"


@pytest.mark.parametrize("name", ["shift", "tail", "rounding", "ranks", "kept", "flow-generator", "classes"])
def test_each_further_operation_of_format_4_gives_what_it_gave(name):
    if name == "classes":
        module = SWGenerator(2, [8], noise_dim=2, num_classes=3, preset="small")
        module.load_state_dict(torch.load(LATER / "classes.pt", weights_only=True))
        made = module.eval()(torch.eye(3, 2), torch.arange(3)).detach()
    elif name == "flow-generator":
        made = load(LATER / name)(torch.linspace(-2, 2, 56).view(7, 8).T).detach()
    elif name == "kept":
        made = Translator.load(LATER / name).transform(pd.read_csv(LATER / "kept_source.csv")[:8])[["x", "y"]]
    else:
        made = load(LATER / name).predict(np.load(LATER / f"{name}_source.npy")[:8])
    np.testing.assert_allclose(made, np.load(LATER / "expected.npz")[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["tail", "flow-generator", "kept"])
def test_runs_of_format_4_resume_from_their_stored_network(name):
    shutil.copytree(LATER, ".", dirs_exist_ok=True)
    old = json.loads((LATER / name / "summary.json").read_text())
    stored = (Synthesizer if "generator" in name else Translator).load(name).module_.learner.body
    new = recipe(old["recipe"], "--resume", "--steps", old["steps"] + 2, out=name)
    resumed = (Synthesizer if "generator" in name else Translator).load(name).module_.learner.body
    assert new["steps"] == old["steps"] + 2
    assert (resumed.passes, resumed.order) == (4, 1)
    torch.testing.assert_close(resumed.network.first.weight, stored.network.first.weight, atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["kept", "standard", "generate", "harmonize"])
def test_runs_of_format_5_give_what_they_gave(name):
    folder = FIXTURES / "format-5"
    if name == "generate":
        made = (module := load(folder / name))(torch.eye(module.noise_dim)).detach()
        table = Synthesizer.load(folder / name).sample(200)
        assert (table.left > table.came).mean() > 0.95
    elif name == "harmonize":
        made = Harmonizer.load(folder / name).transform(pd.read_csv(folder / "labs.csv")[:12])[["dose", "size"]]
    else:
        made = Translator.load(folder / name).transform(pd.read_csv(folder / "source.csv")[:12])[["x", "y", "z"]]
    np.testing.assert_allclose(made, np.load(folder / "expected.npz")[name], rtol=1e-4, atol=1e-4)


def test_a_run_of_format_5_resumes():
    shutil.copytree(FIXTURES / "format-5", ".", dirs_exist_ok=True)
    assert recipe("translate", "--resume", "--steps", 22, out="standard")["steps"] == 22
